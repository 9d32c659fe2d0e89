"""The package's one import hook. It reaches the frameworks that have no entry point for plugins."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from .._util.patching import wrap
from . import huggingface, no_effect

# While the variable is on, each function is called with its module as soon as that has been imported. The framework's
# own import is still under way then, so a function only wraps a method, and the wrapper imports what it needs.
AFTER_IMPORT: dict[str, Callable[[ModuleType], None]] = {
    "transformers.trainer": huggingface.serve_trainer,
    "accelerate.accelerator": huggingface.serve_accelerator,
    "deepspeed.runtime.engine": no_effect.warn_in_engine,
    "torch.serialization": no_effect.warn_in_torch_save,
}


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in AFTER_IMPORT else None
        if spec:
            wrap(spec.loader, "exec_module", _execute)
        return spec


def _execute(original: Callable[[ModuleType], None], module: ModuleType) -> None:
    original(module)
    AFTER_IMPORT[module.__name__](module)


def install() -> None:
    """Also serves the modules that have been imported already."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
        for name in AFTER_IMPORT.keys() & sys.modules.keys():
            AFTER_IMPORT[name](sys.modules[name])

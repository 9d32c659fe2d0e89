"""While the variable is set, say once that a framework saves without this package."""

import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NamedTuple

from .._util.patching import wrap
from ..settings import VARIABLE


class _Framework(NamedTuple):
    title: str
    class_name: str | None
    function: str
    cure: str = "Use Lightning's Trainer or Fabric, or save with lightning_async_ckpt.Checkpointer."
    is_used_by_lightning: bool = False


_ATTACH = "Call lightning_async_ckpt.deepspeed.attach on the engine."
_BY_MODULE = {
    "transformers.trainer": _Framework("Hugging Face's Trainer", "Trainer", "train"),
    "accelerate.accelerator": _Framework("Accelerate", "Accelerator", "save_state"),
    "deepspeed.runtime.engine": _Framework(
        "a plain DeepSpeed engine", "DeepSpeedEngine", "save_checkpoint", _ATTACH, True
    ),
    # Which is where any other framework ends up.
    "torch.serialization": _Framework("torch.save", None, "save", is_used_by_lightning=True),
}
_SERVED = ("lightning_async_ckpt.core.saver", "lightning", "pytorch_lightning", "lightning_fabric")


class _Watcher:
    """An import hook that finds nothing of its own."""

    has_spoken = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _BY_MODULE else None
        if spec:
            wrap(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, original: Callable[[ModuleType], None], module: ModuleType) -> None:
        original(module)
        framework = _BY_MODULE[module.__name__]

        def say_and_call(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
            self._say(framework)
            return function(*arguments, **keywords)

        owner = getattr(module, framework.class_name, None) if framework.class_name else module
        if hasattr(owner, framework.function):
            wrap(owner, framework.function, say_and_call)

    def _say(self, framework: _Framework) -> None:
        if self.has_spoken or (framework.is_used_by_lightning and any(name in sys.modules for name in _SERVED)):
            return
        self.has_spoken = True
        from .._util.reporting import log

        if os.environ.get("RANK", "0") == "0":
            problem = f"it has no effect on {framework.title}, whose checkpoints are not uploaded"
            log.warning("%s is set, but %s. %s", VARIABLE, problem, framework.cure)


def watch_imports() -> None:
    if not any(isinstance(finder, _Watcher) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Watcher())

"""Say once that a script saves with something that the variable does not serve."""

import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._util.patching import wrap
from ..settings import VARIABLE

_USE_CHECKPOINTER = "Use Lightning's Trainer or Fabric, or save with lightning_async_ckpt.Checkpointer."
_USE_ATTACH = "Call lightning_async_ckpt.deepspeed.attach on the engine."
# These save through torch and DeepSpeed themselves.
_SERVED = ("lightning_async_ckpt.core.saver", "lightning", "pytorch_lightning", "lightning_fabric")
_has_warned = False


def warn_in_engine(module: ModuleType) -> None:
    _warn_in(module.DeepSpeedEngine, "save_checkpoint", "a plain DeepSpeed engine", _USE_ATTACH)


def warn_in_torch_save(module: ModuleType) -> None:
    _warn_in(module, "save", "torch.save", _USE_CHECKPOINTER)


def _warn_in(owner: Any, function: str, title: str, cure: str) -> None:
    def warn_and_call(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        from .._util.reporting import log

        global _has_warned
        if not (_has_warned or sys.modules.keys() & _SERVED) and os.environ.get("RANK", "0") == "0":
            _has_warned = True
            problem = f"it has no effect on {title}, whose checkpoints are not uploaded"
            log.warning("%s is set, but %s. %s", VARIABLE, problem, cure)
        return original(*arguments, **keywords)

    wrap(owner, function, warn_and_call)

"""Checkpoints for Lightning, DeepSpeed and Ray Train that upload while training goes on."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .errors import CheckpointError, CorruptCheckpointError
    from .lightning.plugin import AsyncS3CheckpointIO
    from .saver import Saver
    from .settings import Settings

__all__ = ["AsyncS3CheckpointIO", "CheckpointError", "CorruptCheckpointError", "Saver", "Settings"]

# Resolved on first use: the uploader, the command and the idle entry point must not import torch.
_HOMES = {
    "AsyncS3CheckpointIO": ".lightning.plugin",
    "CheckpointError": ".errors",
    "CorruptCheckpointError": ".errors",
    "Saver": ".saver",
    "Settings": ".settings",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)

"""Checkpoints for Lightning, DeepSpeed and Ray Train that upload while training goes on."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .core.operations import new_run_id
    from .core.saver import Saver
    from .core.ticket import Ticket
    from .errors import CheckpointError, CorruptCheckpointError
    from .format.manifest import Shard
    from .integrations.lightning.callbacks.continuous import ContinuousCheckpoint
    from .integrations.lightning.plugin import AsyncS3CheckpointIO
    from .integrations.torch.checkpointer import Checkpointer
    from .settings import Settings
    from .snapshot.capture import Capture
    from .snapshot.ownership import Ownership, Regions

__all__ = [
    "AsyncS3CheckpointIO",
    "Capture",
    "CheckpointError",
    "Checkpointer",
    "ContinuousCheckpoint",
    "CorruptCheckpointError",
    "Ownership",
    "Regions",
    "Saver",
    "Settings",
    "Shard",
    "Ticket",
    "new_run_id",
]

# Resolved on first use: the uploader, the command and the idle entry point must not import torch.
_HOMES = {
    "AsyncS3CheckpointIO": ".integrations.lightning.plugin",
    "Capture": ".snapshot.capture",
    "CheckpointError": ".errors",
    "Checkpointer": ".integrations.torch.checkpointer",
    "CorruptCheckpointError": ".errors",
    "ContinuousCheckpoint": ".integrations.lightning.callbacks.continuous",
    "Ownership": ".snapshot.ownership",
    "Regions": ".snapshot.ownership",
    "Saver": ".core.saver",
    "Settings": ".settings",
    "Shard": ".format.manifest",
    "Ticket": ".core.ticket",
    "new_run_id": ".core.operations",
}


if os.getpid() == 1:  # as early as we can, or a container's notice during the script's set-up would be dropped
    from ._util.signal_handlers import let_sigterm_end_pid_one

    let_sigterm_end_pid_one()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)

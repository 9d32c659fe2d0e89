"""Connect the plugin to a Trainer, at the start of `fit`, `validate`, `test` or `predict`."""

import sys
from typing import Any

from ..errors import CheckpointError, redact
from ..reporting import log, show_log
from ..settings import VARIABLE, read_toggle
from .companion import AsyncCheckpointCompanion
from .formats import is_a
from .plugin import AsyncS3CheckpointIO, plugin_of


def attach(trainer: Any) -> AsyncS3CheckpointIO | None:
    wanted_by = next((cb for cb in trainer.callbacks if is_a(cb, "RayAsyncReportCallback")), None)
    others = [callback for callback in trainer.callbacks if not isinstance(callback, AsyncCheckpointCompanion)]
    # Only the entry point adds a companion to a Trainer without the plugin.
    toggled = len(others) < len(trainer.callbacks) and bool(read_toggle())
    io, current = plugin_of(trainer), trainer.strategy.checkpoint_io
    if io is None and (wanted_by or toggled):
        if type(current).__name__ == "TorchCheckpointIO":
            io = trainer.strategy.checkpoint_io = wanted_by.make_plugin() if wanted_by else AsyncS3CheckpointIO()
            io.toggled = toggled
            if toggled:
                _announce(trainer, io, others)
        elif wanted_by:
            raise CheckpointError(
                f"RayAsyncReportCallback needs AsyncS3CheckpointIO, but this Trainer has {type(current).__name__}. "
                "Take that out of Trainer(plugins=...)."
            )
        else:
            show_log()
            log.warning("%s is set, but this Trainer has its own %s, which stays.", VARIABLE, type(current).__name__)
    trainer.callbacks = [AsyncCheckpointCompanion(), *others] if io else others
    return io


def _announce(trainer: Any, io: AsyncS3CheckpointIO, callbacks: list[Any]) -> None:
    changes = ["checkpoints are saved in the background"]
    if io.saver.settings.url:
        changes.append(f"ModelCheckpoint writes to {io.saver.settings.url}")
    if "ray.train" in sys.modules:
        from ..ray.toggle import adapt

        changes += adapt(io, callbacks)
    if trainer.is_global_zero:
        log.info("%s is on: %s.", VARIABLE, redact("; ".join(changes)))

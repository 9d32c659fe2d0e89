"""Callbacks that give their Trainer the plugin, if it has none."""

import os
from collections.abc import Callable
from typing import Any

from lightning.pytorch.callbacks import Callback

from lightning_async_ckpt._util.reporting import log, show_log
from lightning_async_ckpt.checkpointer.policies.policy import warn_of_idle_variables
from lightning_async_ckpt.errors import CheckpointError, redact
from lightning_async_ckpt.settings import CONTINUOUS, NEED_THE_VARIABLE, VARIABLE, read_continuous, read_toggle

from .. import patches
from ..checkpoint_io import plugin_of
from ..classes import also_for_pytorch_lightning
from ..plugin import AsyncS3CheckpointIO
from . import fits

Adapt = Callable[[AsyncS3CheckpointIO, list[Any]], list[str]]
"""Changes a Trainer's callbacks in place, for one framework. Returns what it has changed, in words."""


class Installer(Callback):
    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        patches.install()  # also when it is unpickled, in a spawned process
        fits.install()
        return super().__new__(also_for_pytorch_lightning(cls))

    def __reduce_ex__(self, protocol: Any) -> Any:
        kind = next(kind for kind in reversed(type(self).__mro__) if kind.__qualname__ == type(self).__qualname__)
        return kind.__new__, (kind,), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        return dict(vars(self))

    def _install_plugin(self, trainer: Any) -> None:
        switch = next((callback for callback in trainer.callbacks if isinstance(callback, Switch)), None)
        others = [callback for callback in trainer.callbacks if not isinstance(callback, Switch)]
        wanted_by = next((callback for callback in others if isinstance(callback, NeedsPlugin)), None)
        toggled, current = bool(switch and read_toggle()), type(trainer.strategy.checkpoint_io).__name__
        show_log()
        if plugin_of(trainer):
            pass
        elif not (wanted_by or toggled):
            idle = " and ".join(name for name in NEED_THE_VARIABLE if os.environ.get(name))
            log.warning("%s has no effect: this Trainer has no AsyncS3CheckpointIO. Set %s.", idle, VARIABLE)
        elif current == "TorchCheckpointIO":
            io = trainer.strategy.checkpoint_io = wanted_by.make_plugin() if wanted_by else AsyncS3CheckpointIO()
            io.toggled = toggled
            if switch and toggled:
                switch.announce(trainer, io, others)
        elif wanted_by:
            raise CheckpointError(
                f"{type(wanted_by).__name__} needs AsyncS3CheckpointIO, but this Trainer has {current}. "
                "Take that out of Trainer(plugins=...)."
            )
        else:
            log.warning("%s is set, but this Trainer has its own %s, which stays.", VARIABLE, current)
        if switch and plugin_of(trainer) and trainer.is_global_zero and not _has_run(others):
            warn_of_idle_variables(f"Add a ContinuousCheckpoint, or set {VARIABLE} and {CONTINUOUS}=1.")
        trainer.callbacks = others


def _has_run(callbacks: list[Any]) -> bool:
    return any(isinstance(callback, NeedsPlugin) for callback in callbacks)


class NeedsPlugin(Installer):
    def make_plugin(self) -> AsyncS3CheckpointIO:
        return AsyncS3CheckpointIO()


class Switch(Installer):
    """Added to every Trainer by the entry point, while the variable is set."""

    def __init__(self, adapters: list[Adapt]) -> None:
        self._adapters = adapters

    def announce(self, trainer: Any, io: AsyncS3CheckpointIO, callbacks: list[Any]) -> None:
        changes = ["checkpoints are saved in the background, except in the script's own local folders"]
        if io.saver.settings.url:
            changes.append(f"ModelCheckpoint writes to {io.saver.settings.url}")
        for adapt in self._adapters:
            changes += adapt(io, callbacks)
        if trainer.is_global_zero:
            log.info("%s is on: %s.", VARIABLE, redact("; ".join(changes)))


class FabricSwitch:
    """Added to every Fabric by the entry point, while the variable is set."""

    def __init__(self) -> None:
        patches.let_fabric_meet_its_callbacks()

    def _install_in_fabric(self, fabric: Any) -> None:
        show_log()
        if current := patches.checkpoint_io_of(fabric):
            if not plugin_of(fabric):
                log.warning("%s is set, but this Fabric has its own %s, which stays.", VARIABLE, type(current).__name__)
            return
        io = AsyncS3CheckpointIO()
        io.toggled, url = True, io.saver.settings.url
        patches.give_to_fabric(fabric, io)
        local = f"local saves are waited for, and then copied to {url}" if url else "local saves are waited for"
        if int(os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0"))) == 0:
            log.info("%s is on: Fabric saves to URLs in the background; %s.", VARIABLE, redact(local))
            if read_continuous():
                log.warning("%s has no effect on a loop of your own. Train on `io.continuous(...)`.", CONTINUOUS)
            warn_of_idle_variables("Train on `io.continuous(...)`.")

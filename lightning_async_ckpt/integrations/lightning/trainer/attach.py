"""Give one Trainer's own objects the plugin's behaviour, at the start of `fit`, `validate`, `test` or `predict`."""

import sys
from typing import Any

from lightning_async_ckpt._util import critical
from lightning_async_ckpt._util.patching import shadowed
from lightning_async_ckpt.distributed.ranks import Ranks

from ..checkpoint_io import plugin_of
from ..classes import Mixin, is_a, mix_in, unmix
from ..logs.kinds import note_unnamed
from ..strategies.dcp import FsdpMixin, ModelParallelMixin
from ..strategies.deepspeed import DeepSpeedMixin
from .checkpointer import progress_of
from .cli_config import SaveConfigMixin
from .hooks import AsyncCheckpointHooks
from .loops import EpochLoopMixin, FitLoopMixin
from .resume import ResumeMixin
from .signals import SignalMixin
from .validation import ValidationLoopMixin

# These never call a `CheckpointIO`.
_STRATEGIES: dict[str, type[Mixin]] = {
    "DeepSpeedStrategy": DeepSpeedMixin,
    "FSDPStrategy": FsdpMixin,
    "ModelParallelStrategy": ModelParallelMixin,
}


class TrainerMixin(Mixin):
    strategy: Any
    world_size: int
    state: Any
    callbacks: list[Any]

    @property
    def loggers(self) -> list[Any]:
        """Lightning opens them ahead of any hook. A run's callback does it instead, once it knows the run's logs."""
        is_opening = sys._getframe(1).f_code.co_name == "_call_setup_hook" and self.state.fn == "fit"
        if is_opening and any(hasattr(callback, "newest_checkpoints") for callback in self.callbacks):
            return []
        loggers: list[Any] = self.stock.loggers
        return loggers

    @loggers.setter
    def loggers(self, loggers: list[Any] | None) -> None:
        self.stock_class.loggers.fset(self, loggers)  # type: ignore[attr-defined]

    def save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        io, ranks = plugin_of(self), Ranks.current(self.world_size)
        with critical.section():
            if io is None or ranks.count == 1:
                self.stock.save_checkpoint(*arguments, **keywords)
                return
            # In place of Lightning's barrier, which would time out behind a slow save.
            with io.saving(barrier_follows=True), shadowed(self.strategy, barrier=lambda *_, **__: ranks.barrier()):
                self.stock.save_checkpoint(*arguments, **keywords)

    def _run_sanity_check(self) -> None:
        progress = progress_of(self)
        if not (progress and progress.position.loaded):  # the run's first job has made it
            self.stock._run_sanity_check()


def attach(trainer: Any) -> None:
    mix_in(trainer, TrainerMixin)
    note_unnamed(trainer.loggers)
    mix_in(trainer._checkpoint_connector, ResumeMixin)
    mix_in(trainer._signal_connector, SignalMixin)
    mix_in(trainer.fit_loop, FitLoopMixin)
    mix_in(trainer.fit_loop.epoch_loop, EpochLoopMixin)
    mix_in(trainer.fit_loop.epoch_loop.val_loop, ValidationLoopMixin)
    for name, mixin in _STRATEGIES.items():
        if is_a(trainer.strategy, name):
            mix_in(trainer.strategy, mixin)
    others = [callback for callback in trainer.callbacks if not isinstance(callback, AsyncCheckpointHooks)]
    for callback in others:  # Lightning compares their classes with those of the module's callbacks next
        unmix(callback)
        if is_a(callback, "SaveConfigCallback"):
            mix_in(callback, SaveConfigMixin)
    trainer.callbacks = [AsyncCheckpointHooks(), *others]

"""The checkpointer of one `fit`."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from lightning_async_ckpt._util.patching import shadowed
from lightning_async_ckpt.checkpointer.base import BaseCheckpointer
from lightning_async_ckpt.checkpointer.position.tracker import KEY
from lightning_async_ckpt.checkpointer.subject import Extras, Options, Subject
from lightning_async_ckpt.core.ticket import Ticket
from lightning_async_ckpt.distributed.votes import Vote

from ..checkpoint_io import PluginBase
from .loops import record_position
from .signals import termination


class TrainerCheckpointer(BaseCheckpointer):
    """The `parts` are those of the base class. What `notes` returns at a save comes back when that is loaded."""

    def __init__(
        self,
        trainer: Any,
        io: PluginBase,
        earlier_runs: Mapping[str, int],
        searched: frozenset[str],
        notes: Callable[[], Extras],
        **parts: Any,
    ) -> None:
        subject = Subject(
            self._save,
            lambda: [trainer.lightning_module],
            lambda: self.run.state.optimizers(),
            lambda: [config.scheduler for config in trainer.lr_scheduler_configs],
            earlier_runs,
            {**trainer.lightning_module.hparams, "data": dict(getattr(trainer.datamodule, "hparams", {}))},
            searched,
        )
        assert io.fit
        super().__init__(io.fit, subject, **parts)
        self._trainer, self._io, self._notes = trainer, io, notes
        self._step, self._is_between_epochs, self.is_over = 0, False, False
        self.extras: Extras = {}  # for the checkpoint that is being saved

    def begin(self, step: int) -> None:
        self._step = step
        super().begin(step)

    def after_train_batch(self, validation_follows: bool) -> None:
        trainer = self._trainer
        has_stepped, self._step = trainer.global_step != self._step, trainer.global_step
        if trainer.enable_validation:
            self.expect_validation(sum(trainer.num_val_batches))
        self.after_batch(self._step, self._is_between_steps(has_stepped), validation_follows)

    def _is_between_steps(self, has_stepped: bool) -> bool:
        """Whether no gradients are held, which a checkpoint would lose."""
        # DeepSpeed accumulates across epochs, so its steps need not be those that Lightning counts.
        if engine := getattr(self._trainer.strategy, "deepspeed_engine", None):
            return bool(engine.micro_steps % engine.gradient_accumulation_steps() == 0)
        return has_stepped

    def save_epoch(self) -> None:
        """At the end of an epoch, or else after the batch that completes a step which spans it."""
        self.intervals.is_due = True
        if self._is_between_steps(has_stepped=True):
            with shadowed(self, _is_between_epochs=True):
                self.save_step(self._trainer.global_step)

    def after_training(self) -> None:
        self.is_over = self._is_between_epochs = True
        self.end(self._trainer.global_step)

    @property
    def limits(self) -> list[int | None]:
        return [self._trainer.max_steps, self._trainer.max_epochs]

    def _save(self, url: str, extras: Extras, options: Options) -> Ticket | None:
        notes = self._notes() | ({"finished_with": self.limits} if self.is_over else {})
        extras = extras | {KEY: record_position(self._trainer, self._is_between_epochs, **notes)}
        if self.series.is_rotated:  # an exact resume needs the optimizer's shards
            options = options | {"consolidate": False}
        with shadowed(self, extras=extras), self._io.saving(**options) as tickets:
            self._trainer.save_checkpoint(url, weights_only=False)
        return tickets[-1] if tickets else None

    def _leave(self) -> NoReturn:
        if self._agreed & Vote.REQUEUE:  # the scheduler kills the job soon after
            for logger in self._trainer.loggers:
                logger.finalize("finished")
        try:
            super()._leave()
        except SystemExit as ending:
            raise termination(self._trainer, ending.code) from None

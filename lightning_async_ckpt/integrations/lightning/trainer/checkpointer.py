"""The checkpointer of one `fit`."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NoReturn, Protocol

from lightning_async_ckpt._util.patching import shadowed
from lightning_async_ckpt.checkpointer.base import BaseCheckpointer
from lightning_async_ckpt.checkpointer.position.tracker import Record
from lightning_async_ckpt.checkpointer.subject import Extras, Options, Subject
from lightning_async_ckpt.core.ticket import Ticket
from lightning_async_ckpt.distributed.votes import Vote

from ..checkpoint_io import PluginBase, checkpointers_of
from ..logs.run_logs import RunLogs
from .signals import termination
from .state.callbacks import limits
from .state.progress import HOOKS, Progress


class Ahead(Protocol):
    """The state ahead of a validation that is under way."""

    def has_same_weights(self) -> bool: ...

    def abandon(self) -> bool: ...

    def shown(self) -> AbstractContextManager[None]: ...


def progress_of(trainer: Any) -> Progress | None:
    return next((checkpointer.progress for checkpointer in checkpointers_of(trainer)), None)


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
        self._logs = RunLogs(trainer.loggers, self.attempt, self.run.ranks)
        self.progress = Progress(trainer, self.position, self._logs)  # of two checkpointers, the first's serves both
        self._step, self.is_over = 0, False
        self._owes_epoch = self._is_closed = False
        self._mark: Record | None = None  # where a save is not of the moment after a batch
        self.extras: Extras = {}  # for the checkpoint that is being saved

    @property
    def _progress(self) -> Progress:
        return progress_of(self._trainer) or self.progress

    def set_up(self) -> None:
        super().set_up()
        trainer, first = self._trainer, next(iter(self._trainer.loggers), None)
        has_profiler_there = first and trainer.profiler.dirpath == getattr(first, "log_dir", "")
        self._logs.open()
        if first and has_profiler_there:
            trainer.profiler.dirpath = first.log_dir

    def begin(self, step: int) -> None:
        self._step, progress = step, self._progress
        super().begin(step)
        # Lightning counts a logged step only after its validation, which is after our save.
        next_step = self._trainer.fit_loop.epoch_loop._batches_that_stepped + progress.is_resuming_in_epoch
        self._logs.go_back((progress.position.loaded or {}).get("logs"), next_step)

    def after_train_batch(self) -> None:
        trainer = self._trainer
        has_stepped, self._step = trainer.global_step != self._step, trainer.global_step
        self.after_batch(self._step, self._is_between_steps(has_stepped or trainer.fit_loop._skip_backward))
        if trainer.is_last_batch:
            self.watch.before("end of epoch")

    def _is_between_steps(self, has_stepped: bool) -> bool:
        """Whether no gradients are held, which a checkpoint would lose."""
        # DeepSpeed accumulates across epochs, so its steps need not be those that Lightning counts.
        if engine := getattr(self._trainer.strategy, "deepspeed_engine", None):
            return bool(engine.micro_steps % engine.gradient_accumulation_steps() == 0)
        return has_stepped

    def during_validation(self, own: Vote, ahead: Ahead) -> Vote:
        """One round of votes, with this rank's `own` place in the validation. On a notice it commits, and exits."""
        if own & Vote.IN_LOADER:
            self.watch.note_validation_batch()
        agreed = self._votes.result(self._vote(time.monotonic()) | own)
        self._agreed |= agreed & (Vote.STOP | Vote.REQUEUE)
        if agreed & Vote.IN_LOADER and self._progress.ahead_of_validation["gradients"] is not None:
            if self._agreed:
                # Only a run's own series can take a step twice.
                is_wanted = self._has_unsaved_work or (self.series.is_rotated and agreed & Vote.NOT_IN_STORE)
                step = self._step if is_wanted and ahead.abandon() else None
                with ahead.shown(), shadowed(self, _mark=self._progress.ahead_of_validation):
                    self._finish(step)
                self._leave()
            if self.notice.has_new_warning(self.run.ranks) and self._has_unsaved_work:
                self.intervals.is_due = True
                if ahead.has_same_weights():
                    with ahead.shown(), shadowed(self, _mark=self._progress.ahead_of_validation):
                        self._save_on_warning(self._step)
        self._votes.cast(self._vote(time.monotonic()) | own)
        return agreed

    def save_epoch(self) -> None:
        """Once all hooks of the epoch's end have run, or else after the batch that completes a step which spans it."""
        self.intervals.is_due = self._owes_epoch = True

    def after_epoch(self) -> None:
        owes_epoch, self._owes_epoch = self._owes_epoch, False
        if owes_epoch and self._is_between_steps(has_stepped=True):
            mark, epochs = self._progress.mark(is_between_epochs=True), self._trainer.fit_loop.epoch_progress
            with (
                shadowed(self, _mark=mark),
                # Stock Lightning, and whoever reads the file, expect the counts of `on_train_epoch_end`.
                shadowed(epochs.current, completed=epochs.current.completed - 1),
                shadowed(epochs.total, completed=epochs.total.completed - 1),
            ):
                self.save_step(self._trainer.global_step)

    def after_training(self) -> None:
        if not self._is_closed:
            self.is_over, self._mark = True, self._mark_of_end()
            self.end(self._trainer.global_step)

    def _mark_of_end(self) -> Record:
        return self._progress.mark(is_between_epochs=True) | {"finished_with": limits(self._trainer)}

    def train_nothing(self) -> None:
        """In place of `begin`. Raises SettingsError if the finished run is another experiment."""
        self.run.catch_up()
        self.run.drain()
        self.close()

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            super().close()

    def let_go(self) -> None:
        self.progress.gradients.close()
        super().let_go()

    @contextmanager
    def adding_position(self, saver: Any, outputs: Any) -> Iterator[None]:
        """To the saves of the block, which the callback `saver` makes inside a hook."""
        hook, mark = self._trainer.lightning_module._current_fx_name, None
        if hook in HOOKS:
            mark = self._progress.mark(False, hook, saver, outputs)
        elif hook == "on_train_end":
            mark = self._mark_of_end()
        with shadowed(self, extras=self._progress.extras(mark) if mark else {}):
            yield

    def _extras(self) -> Extras:
        return self._progress.extras((self._mark or self._progress.mark()) | self._notes())

    def _save(self, url: str, extras: Extras, options: Options) -> Ticket | None:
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

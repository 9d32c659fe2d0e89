"""The checkpointer of a loop that the script writes itself, as in plain PyTorch, Fabric and DeepSpeed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, repeat
from typing import Any

import torch

from ..settings import Place
from .base import BaseCheckpointer
from .notices.notice import Notice
from .policies.policy import Policy
from .position.tracker import KEY
from .record import folds
from .saving.run import TrainingRun
from .series import Series
from .subject import Extras, Save, Subject


class LoopBatches:
    """A plain loop's way through its loader, as `Position` drives it."""

    def __init__(
        self, *loaders: Any, follow: Callable[[Iterator[Any]], Iterator[Any]] = lambda batches: batches
    ) -> None:
        self.loaders: Sequence[Any] = loaders
        self._follow = follow
        self.iterator: Iterator[Any] = iter(())

    def set_epoch(self, epoch: int) -> None:
        for loader in self.loaders:
            for owner in (loader, getattr(loader, "batch_sampler", None)):
                if set_epoch := getattr(getattr(owner, "sampler", None), "set_epoch", None):
                    set_epoch(epoch)

    def stop_workers(self) -> None:
        """No iterator has been made yet."""

    def start_epoch(self) -> None:
        # `for` and `chain` call `iter` once more, at which a CombinedLoader or DeepSpeed's loader would start over.
        self.iterator = map(next, repeat(self._follow(iter(self.loaders[0]))))

    def fetch(self) -> None:
        next(self.iterator, None)

    def continue_from(self, record: Extras) -> None:
        self.iterator = chain(record.get("prefetched", ()), self.iterator)


class LoopCheckpointer(BaseCheckpointer):
    """It counts the steps, and keeps the place in the data. `load` returns the extras that `save` was given.

    `state` is the script's own dictionary of what is saved, if it has one.
    """

    def __init__(
        self,
        run: TrainingRun,
        save: Save,
        load: Callable[[str], Extras],
        series: Series,
        policy: Policy,
        notice: Notice,
        state: Mapping[str, Any] | None = None,
        start: Place | None = None,
    ) -> None:
        self.state, self._load_state, self._start = state or {}, load, start
        # One Fabric may have set up the models of earlier folds too.
        things = [*self.state.values()] or [*run.state.modules(), *run.state.optimizers(), *run.state.schedulers()]
        modules = [thing for thing in things if isinstance(thing, torch.nn.Module)]
        optimizers = [thing for thing in things if hasattr(thing, "param_groups") and thing not in modules]
        self._owners = [*modules, *optimizers]
        keys = [key for key, thing in self.state.items() if isinstance(thing, torch.nn.Module)]
        subject = Subject(save, modules.copy, optimizers.copy, things.copy, folds.numbers(self._owners), keys=keys)
        super().__init__(run, subject, series, policy, notice)
        self.data, self.batches_per_step = LoopBatches(), 1
        self.epoch = self.batches = 0  # in all epochs together
        self.in_epoch: int | None = None
        self.left_at: Extras | None = None  # the position of the last save, if the loop has since moved on
        self.is_over = False

    @property
    def step(self) -> int:
        """The optimizer steps so far, those before a restart included."""
        return self.batches // self.batches_per_step

    @property
    def is_between_steps(self) -> bool:
        return self.batches % self.batches_per_step == 0

    def save_and_stop(self) -> None:
        """Save at the end of the current step and exit with 143, as on SIGTERM. Call it from any thread of any rank."""
        self.notice.give()

    def mark(self, **more: Any) -> Extras:
        counts = {"epoch": self.epoch, "total": self.batches, "per_step": self.batches_per_step}
        return self.position.mark(self.data.loaders, self.in_epoch, **counts, **more)

    def _extras(self) -> Extras:
        return {KEY: self.position.record(self.data.loaders, **(self.left_at or self.mark())), "global_step": self.step}

    def resume_loop(self) -> None:
        self.attempt.note_optimizers()
        extras = self.resume(self._load_state, self._start)
        if record := self.position.load(extras.get(KEY) if extras else None):
            self.epoch, self.batches = record["epoch"], record["total"]
            # The accumulation may have changed, as it often does with the number of ranks.
            if (per_step := record.get("per_step", self.batches_per_step)) != self.batches_per_step:
                self.batches = self.batches // per_step * self.batches_per_step

    def after_loop_batch(self) -> None:
        """Once `batches` counts it."""
        self.after_batch(self.step, self.is_between_steps)

    def end_loop(self, has_trained: bool) -> None:
        self.is_over = True
        self.end(self.step if has_trained else None)
        self._has_begun &= has_trained
        self.close()
        folds.note_finished(self.series.folder, self._owners)

"""Continuous checkpoints for a loop of the script's own, which says when a step has ended."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch

from ..core.ticket import Ticket
from ..errors import SettingsError
from ..settings import Place
from .checkpointer import Continuous
from .notices.notice import Notice
from .policies.budget import Policy
from .position.tracker import KEY, Position
from .record import folds
from .record.attempt import Script
from .saving.run import TrainingRun

Extras = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Subject:
    """How an adapter saves and loads what is trained. Every rank calls both."""

    save: Callable[[str, Extras, dict[str, Any]], Ticket | None]  # a URL, more to store, and `SaveOptions`
    load: Callable[[str], Extras]  # returns what else was stored
    state: Mapping[str, Any] = field(default_factory=dict)  # the script's own dictionary, if it has one
    after_batch: Callable[[int], object] = lambda step: None


class Epoch:
    """One pass over a loop's loaders."""

    def __init__(self, *loaders: Any) -> None:
        self.loaders: Sequence[Any] = loaders
        self.iterator: Iterator[Any] = iter(())

    def set_epoch(self, epoch: int) -> None:
        for loader in self.loaders:
            for owner in (loader, getattr(loader, "batch_sampler", None)):
                if set_epoch := getattr(getattr(owner, "sampler", None), "set_epoch", None):
                    set_epoch(epoch)

    def stop_workers(self) -> None:
        """No iterator has been made yet."""

    def start_epoch(self) -> None:
        self.iterator = iter(self.loaders[0])

    def fetch(self) -> None:
        next(self.iterator, None)

    def go_on_after(self, record: Extras) -> None:
        self.iterator = chain(record.get("prefetched", ()), self.iterator)


class ContinuousSteps:
    """On every rank: `resume`, `begin` unless the run has finished, `after_batch` for each, and `end` or `abandon`."""

    def __init__(
        self, run: TrainingRun, subject: Subject, place: Place | None, policy: Policy, batches_per_step: int = 1
    ) -> None:
        is_from_variable = not place and folds.url_is_from_variable(run.saver.settings)
        if not (place := place or run.saver.settings.url):
            raise SettingsError("Continuous checkpoints need a directory. Give one, such as s3://bucket/run.")
        self._run, self._subject, self._batches_per_step = run, subject, batches_per_step
        # One Fabric may have set up the models of earlier folds too.
        things = [*subject.state.values()] or [*run.state.modules(), *run.state.optimizers(), *run.state.schedulers()]
        modules = [thing for thing in things if isinstance(thing, torch.nn.Module)]
        optimizers = [thing for thing in things if hasattr(thing, "param_groups") and thing not in modules]
        self._first_folder, self._owners = run.saver.access.locate(place), [*modules, *optimizers]
        folder, follows_another = folds.place(self._first_folder, folds.numbers(self._owners), is_from_variable)
        script = Script(lambda: modules, lambda: optimizers, lambda: things, follows_another=follows_another)
        self._continuous = Continuous(run, folder, policy, Notice(), self._save, script)
        self.data = Epoch()
        self.epoch = self.batches = 0  # in all epochs together
        self.in_epoch: int | None = None
        self.left_at: Extras | None = None  # the position of the last save, if the loop has since moved on
        self.is_over = False

    @property
    def position(self) -> Position:
        assert self._run.position
        return self._run.position

    @property
    def step(self) -> int:
        return self.batches // self._batches_per_step

    @property
    def is_between_steps(self) -> bool:
        return self.batches % self._batches_per_step == 0

    def save_and_stop(self) -> None:
        self._continuous.notice.give()

    def mark(self, **more: Any) -> Extras:
        return self.position.mark(self.data.loaders, self.in_epoch, epoch=self.epoch, total=self.batches, **more)

    def _save(self, url: str, options: dict[str, Any]) -> Ticket | None:
        records = self.position.record(self.data.loaders, **(self.left_at or self.mark()))
        return self._subject.save(url, {KEY: records, "global_step": self.step}, options)

    def resume(self, start: Place | None = None) -> None:
        self._continuous.attempt.note_optimizers()
        extras = self._continuous.resume(self._subject.load, start)
        if record := self.position.load(extras.get(KEY) if extras else None):
            self.epoch, self.batches = record["epoch"], record["total"]

    def begin(self) -> None:
        self._continuous.start()

    def after_batch(self) -> None:
        """Once `batches` counts it. On a notice it commits the step, and exits."""
        self._subject.after_batch(self.step)
        if agreed := self._continuous.after_batch(self.step, self.is_between_steps):
            self._continuous.notice.leave(agreed, self._run.ranks.rank)

    def end(self, has_trained: bool) -> None:
        self.is_over = True
        if agreed := self._continuous.end(self.step if has_trained else None):
            self._continuous.notice.leave(agreed, self._run.ranks.rank)
        self._continuous.close(has_trained)
        folds.note_finished(self._first_folder, self._owners)

    def abandon(self) -> None:
        self._continuous.abandon()

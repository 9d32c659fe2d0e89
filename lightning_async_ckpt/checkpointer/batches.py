"""Continuous checkpoints for a loop of the script's own, as one iterator over its batches."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from .._util import loop_exit
from ..errors import SettingsError
from .loop import LoopBatches, LoopCheckpointer
from .policies.policy import check_counts
from .position import wrappers
from .position.records import is_plain
from .step_watch import StepWatch
from .subject import Extras


class ContinuousBatches:
    """Iterate over it on every rank. It resumes, gives each batch that is left, and saves between steps.

    On SIGTERM or `save_and_stop`, it commits the current step and exits with 143. `break` and `return` commit the last
    step too, unless the body has done only a part of the next.
    """

    def __init__(
        self,
        checkpointer: LoopCheckpointer,
        loader: Any,
        epochs: int | None,
        steps: int | None = None,
        batches_per_step: int = 1,
        prepare: Callable[[Any], Any] = lambda batch: batch,
    ) -> None:
        check_counts(epochs=epochs, steps=steps, batches_per_step=batches_per_step or 0)
        self._loop, self._epochs, self._most_steps, self._prepare = checkpointer, epochs, steps or math.inf, prepare
        self._last_step_end: Extras | None = None  # the position for a `break` ahead of the next step's work
        checkpointer.data, checkpointer.batches_per_step = (
            LoopBatches(loader, follow=checkpointer.position.follow),
            batches_per_step,
        )
        checkpointer.set_up()

    @property
    def epoch(self) -> int:
        """The current epoch, counted from 0."""
        return self._loop.epoch

    @property
    def batches(self) -> int:
        """In all epochs together."""
        return self._loop.batches

    @property
    def step(self) -> int:
        """The optimizer steps so far, including those before a restart."""
        return self._loop.step

    @property
    def figures(self) -> dict[str, float]:
        """On rank 0, for your logger: `goodput`, `steps_at_risk` and `work_at_risk_s`."""
        return self._loop.figures

    def save_and_stop(self) -> None:
        """Save at the end of the current step and exit with 143, as on SIGTERM. Call it from any thread of any rank."""
        self._loop.save_and_stop()

    def __iter__(self) -> Iterator[Any]:
        loop = self._loop
        if loop.is_over:
            raise SettingsError("These batches have ended. Loop over them once, and say how often with `epochs`.")
        asked_at, watch = loop_exit.sites(loop_exit.caller_frames()), StepWatch(loop.run.state, loop.state)
        try:
            loop.resume_loop()
            if loop.epoch < (self._epochs or math.inf) and loop.step < self._most_steps:
                loop.begin(loop.step)
                yield from self._batches_left(watch)
            else:
                loop.end_loop(has_trained=False)
        except GeneratorExit:
            frames = loop_exit.caller_frames()
            try:
                self._end_early(loop_exit.find_exit(asked_at, frames), watch)
            except BaseException as error:
                loop.abandon()
                if not frames:
                    raise
                loop_exit.raise_in(frames[-1], error)
        except BaseException:
            loop.abandon()
            raise
        finally:
            watch.close()
            loop.data.iterator = iter(())  # left to the cycle collector, each of its workers takes 5 s to end

    def _batches_left(self, watch: StepWatch) -> Iterator[Any]:
        loop, first_batch = self._loop, self.batches
        for epoch in itertools.count(loop.epoch) if self._epochs is None else range(loop.epoch, self._epochs):
            loop.epoch = epoch
            yield from self._batches_of_epoch(watch)
            if loop.step >= self._most_steps:
                break
            if loop.in_epoch == 0:
                loop.in_epoch = None
                if loop.batches > first_batch:
                    loop.end_loop(has_trained=True)
                raise SettingsError(
                    f"The loader has no batch in epoch {epoch}. It is empty, or can be read only once, as a "
                    "generator can. Pass a DataLoader or another iterable that starts over, or epochs=1."
                )
        else:
            loop.epoch, loop.in_epoch = loop.epoch + 1, None
        loop.end_loop(has_trained=True)

    def _batches_of_epoch(self, watch: StepWatch) -> Iterator[Any]:
        loop, data, position = self._loop, self._loop.data, self._loop.position
        data.set_epoch(loop.epoch)
        loop.in_epoch = position.restore(data)["batches"] if position.loaded else None
        if loop.in_epoch is None:
            position.before_iterator(data.loaders, is_first=loop.epoch == 0)
            data.start_epoch()
            position.before_first_batch()
            loop.in_epoch = 0
        is_stateful = wrappers.has_any_state(data.loaders)
        for batch in data.iterator:
            if is_stateful:  # which is past this batch now, and may be too dear to ask at each step
                self._last_step_end = loop.mark(prefetched=[batch]) if loop.is_between_steps else None
            watch.before_batch()
            yield self._prepare(batch)
            self._count_batch()
            watch.after_batch(loop.is_between_steps)
            loop.after_loop_batch()
            if loop.step >= self._most_steps:
                return
            if loop.is_between_steps:
                self._last_step_end = loop.mark()

    def _count_batch(self) -> None:
        self._loop.in_epoch, self._loop.batches = (self._loop.in_epoch or 0) + 1, self.batches + 1

    def _end_early(self, way: loop_exit.Exit | None, watch: StepWatch) -> None:
        """Only a `break` is known to happen on every rank, so nothing else may lead to a collective."""
        loop, ranks = self._loop, self._loop.run.ranks
        if way == "break" or (way and ranks.count == 1):
            mark = self._whole_state(watch)
            totals = ranks.gather(mark and mark["total"])
            if mark and len(set(totals)) == 1:
                loop.left_at, loop.epoch, loop.batches = mark, mark["epoch"], mark["total"]
                loop.end_loop(has_trained=True)
                return
        loop.watch.end("interrupted" if way else "error")
        loop.abandon()

    def _whole_state(self, watch: StepWatch) -> Extras | None:
        """The position that the state belongs to, now that the loop has been left inside a batch."""
        if (self.batches + 1) % self._loop.batches_per_step == 0 and watch.is_step_done():
            self._count_batch()
            return self._loop.mark()
        mark = self._last_step_end
        return mark if mark and watch.is_untouched() and is_plain(mark.get("prefetched")) else None

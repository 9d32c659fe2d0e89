"""Time training around saves."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import mean
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback

_WARM_UP_SECONDS = 12.0
_QUIET_STEPS = 6
_AFTERMATH_STEPS = 1


class Step(NamedTuple):
    seconds: float
    cpu: float  # of the training thread


def _now() -> Step:
    return Step(time.perf_counter(), time.thread_time())


@dataclass(slots=True)
class Window:
    """From a save call until one step after the checkpointer has finished."""

    call: float
    fence: float = 0.0
    steps: list[Step] = field(default_factory=list)
    until_stored: float = 0.0


class Meter(Callback):
    """Alternates quiet steps with saves. The time lost is a window's length less that of as many quiet steps."""

    def __init__(
        self,
        saves: int,
        save: Callable[[Any, int], object],
        is_busy: Callable[[], bool],
        pause_after_call: Callable[[], float] = lambda: 0.0,
        warm_up: float = _WARM_UP_SECONDS,
        first_at_step: int | None = None,
    ) -> None:
        self._saves, self._save, self._is_busy, self._pause_after_call = saves, save, is_busy, pause_after_call
        self._warm_up, self._first_at_step = warm_up, first_at_step
        self.windows: list[Window] = []
        self.quiet: list[list[Step]] = [[]]  # before each window, and after the last
        self._aftermath = 0
        self._mark, self._saved_at, self._warm_at = _now(), 0.0, 0.0

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._warm_at = time.perf_counter() + self._warm_up

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *arguments: Any) -> None:
        if pl_module.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        now = _now()
        step, self._mark = Step(now.seconds - self._mark.seconds, now.cpu - self._mark.cpu), now
        is_busy = trainer.strategy.reduce_boolean_decision(now.seconds < self._warm_at or self._is_busy(), all=False)
        if len(self.quiet) == len(self.windows):
            self._in_window(step, is_busy)
        elif trainer.global_step == self._first_at_step:
            self._open_window(trainer)
        elif not is_busy and trainer.global_step > 2:
            self.quiet[-1].append(step)
            if len(self.quiet[-1]) == _QUIET_STEPS:
                self._open_window(trainer)

    def _open_window(self, trainer: Any) -> None:
        if len(self.windows) == self._saves:
            trainer.should_stop = True
            return
        self._saved_at = time.perf_counter()
        self._save(trainer, len(self.windows))
        self._mark = _now()
        self.windows.append(Window(self._mark.seconds - self._saved_at))
        self._aftermath = _AFTERMATH_STEPS

    def _in_window(self, step: Step, is_busy: bool) -> None:
        window = self.windows[-1]
        window.steps.append(step)
        if is_busy:
            return
        if not window.until_stored:
            window.until_stored = self._mark.seconds - self._saved_at if len(window.steps) > 1 else window.call
        self._aftermath -= 1
        if self._aftermath < 0:
            window.fence = self._pause_after_call()
            self.quiet.append([])

    def _excess(self, measure: Callable[[Step], float]) -> list[float]:
        # The quiet steps on both sides of a window cancel a drift in the machine's speed.
        return [
            sum(map(measure, window.steps)) - len(window.steps) * mean(map(measure, before + after))
            for window, before, after in zip(self.windows, self.quiet, self.quiet[1:], strict=False)
        ]

    def figures(self) -> dict[str, Any]:
        """`busier` is the part of the time lost that the training thread spent working, outside the save call."""
        longer = self._excess(lambda step: step.seconds)
        return {
            "step": mean(step.seconds for steps in self.quiet for step in steps),
            "pauses": [window.call + window.fence for window in self.windows],
            "lost": [window.call + seconds for window, seconds in zip(self.windows, longer, strict=True)],
            "busier": self._excess(lambda step: step.cpu),
            "until_stored": [window.until_stored for window in self.windows],
        }

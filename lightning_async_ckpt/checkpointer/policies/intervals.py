"""Save at the steps or times that the script has chosen, whatever that costs."""

from dataclasses import dataclass


@dataclass(slots=True)
class Intervals:
    """A save that has fallen due stays so until it is made, which may have to wait for the end of a step."""

    steps: int | None = None
    seconds: float | None = None
    is_due: bool = False
    _step: int = 0
    _saved_at: float = 0.0

    def note_batch(self, step: int) -> None:
        self.is_due |= step != self._step and self.steps is not None and step % self.steps == 0
        self._step = step

    def has_elapsed(self, now: float) -> bool:
        return self.seconds is not None and now - self._saved_at >= self.seconds

    def start_over(self, step: int, now: float) -> None:
        self.is_due, self._step, self._saved_at = False, step, now

"""Where an attempt's time has gone. The training thread writes it, and any thread may read it."""

from typing import NamedTuple, TypeVar

T = TypeVar("T")
_MOST_POINTS = 200


class Point(NamedTuple):
    time: float  # since the set-up began
    step: int
    in_steps: float  # seconds


def _thinned(points: list[T]) -> list[T]:
    return [*points[:-1:2], points[-1]] if len(points) > _MOST_POINTS else points


class Tally:
    """It stays small however long the attempt lasts, by keeping ever fewer of the points."""

    def __init__(self, time: float, step: int) -> None:
        self.last = self.stored = Point(time, step, 0.0)
        self.saves: list[tuple[float, int]] = []
        self._points, self._spacing = [self.last], 0.1
        self._batches, self._in_steps = 0, 0.0
        self._commits, self._stride = 0, 1

    def note_batch(self, time: float, step: int, seconds: float) -> None:
        self._batches += 1
        if self._batches == 2:  # the first has also compiled, and found the place in the data
            self._in_steps = min(self._in_steps, seconds)
        self._in_steps += seconds
        self.last = Point(time, step, self._in_steps)
        if time >= self._points[-1].time + self._spacing:
            if len(self._points) == _MOST_POINTS:
                self._spacing = 2 * (time - self._points[0].time) / _MOST_POINTS
            self._points = _thinned([*self._points, self.last])

    def note_stall(self, seconds: float) -> None:
        """A step has waited for a save's copy."""
        self._in_steps = max(0.0, self._in_steps - seconds)

    def note_commit(self, saved: Point) -> None:
        self.stored = max(self.stored, saved)
        earlier = self.saves[:-1] if self._commits % self._stride else self.saves  # the newest always shows
        self._commits += 1
        self._stride *= 1 + (len(earlier) == _MOST_POINTS)
        self.saves = _thinned([*earlier, (round(saved.time, 3), saved.step)])

    def track(self) -> list[tuple[float, int, float]]:
        points = self._points
        return [(round(time, 3), step, round(seconds, 3)) for time, step, seconds in [*points, self.last]]

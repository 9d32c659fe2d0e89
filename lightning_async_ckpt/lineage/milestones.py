"""Which checkpoints `keep_every` keeps: by steps, and by the run's own time."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple, TypeVar

from .._util.units import MeaninglessError, parse_duration

T = TypeVar("T")
_ADVERBS = {"hourly": "1h", "daily": "1d", "weekly": "1w", "monthly": "1mo"}


class Period(NamedTuple):
    """One checkpoint for every so many `seconds`. Only the newest `most` of them stay, or all if that is 0."""

    seconds: float
    most: int = 0

    def choose(self, timed: Iterable[tuple[T, float]]) -> list[T]:
        """The first in each period. `timed` comes in the run's order, so a clock that jumps adds one, and no more."""
        firsts, previous = [], 0.0
        for item, time in timed:
            if time // self.seconds != previous:
                firsts.append(item)
            previous = time // self.seconds
        return firsts[-self.most :]


@dataclass(frozen=True, slots=True)
class KeepEvery:
    steps: int | None = None
    periods: tuple[Period, ...] = ()

    @classmethod
    def parse(cls, value: int | str | timedelta) -> "KeepEvery":
        """Read `1000`, `"6h"` or `"1h for 1d, 1d for 30d"`. Raises ValueError."""
        text = f"{value.total_seconds():f}s" if isinstance(value, timedelta) else str(value).lower()
        steps, periods = [], set()
        for rule in re.split(r"[,;]|\band\b", re.sub(r",\s*and\b", ",", text)):
            if count := re.fullmatch(r"\s*([1-9][\d_]*)\s*(?:steps?)?\s*", rule):
                steps.append(int(count[1]))
                continue
            every, has_limit, span = rule.partition(" for ")
            seconds = _duration(every)
            if has_limit and _duration(span) < seconds:
                raise MeaninglessError(f"{span.strip()} is shorter than {every.strip()}")
            periods.add(Period(seconds, math.ceil(round(_duration(span) / seconds, 6)) if has_limit else 0))
        if len(steps) > 1:
            raise MeaninglessError("it has two numbers of steps")
        return cls(next(iter(steps), None), tuple(sorted(periods)))


def _duration(text: str) -> float:
    text = re.sub(r"^an? ", "1", _ADVERBS.get(text.strip(), text.strip()))
    seconds = parse_duration(text)
    if not text[-1].isalpha():
        raise MeaninglessError(f"{text} has no unit of time")
    return seconds

"""A run's attempts on one clock, and which of their steps were kept."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from ..storage import urls
from ..storage.base import Entry, Store
from . import pulse as pulses
from .pulse import Pulse

_PULSE = re.compile(r"(\d+)-\w*\.pulse")
_DATE_ERROR = 2.0  # seconds: some stores round their dates, and a write takes a moment


@dataclass(frozen=True, slots=True)
class Stretch:
    """An attempt that has a heartbeat."""

    attempt: int
    pulse: Pulse
    file: Entry
    started: float

    @property
    def first_step(self) -> int:
        return self.pulse.track[0][1]

    @property
    def last_step(self) -> int:
        return self.pulse.track[-1][1]

    @property
    def last_seen(self) -> float:
        return self.started + self.pulse.seconds

    def seconds_in_steps(self, until: int) -> float:
        """A killed job has gone on after its last heartbeat, presumably at the same pace."""
        total = self.pulse.track[-1][2]
        if until >= self.last_step > self.first_step:
            return total * (until - self.first_step) / (self.last_step - self.first_step)
        for (_, step, seconds), (_, next_step, next_seconds) in pairwise(self.pulse.track):
            if step <= until < next_step:
                return min(total, seconds + (next_seconds - seconds) * (until - step) / (next_step - step))
        return 0.0


def read(store: Store, files: list[Entry], mapper: Callable[..., Iterable[Any]] = map) -> dict[int, Stretch]:
    """By attempt, oldest first. `files` are those in the folder of the run's records."""
    dates = {urls.name(file.url): file.modified for file in files}
    named = ((_PULSE.fullmatch(urls.name(file.url)), file) for file in sorted(files, key=lambda file: file.modified))
    own = dict(sorted({int(name[1]): file for name, file in named if name}.items()))
    found = zip(own.items(), mapper(lambda file: pulses.read(store, file.url), own.values()), strict=True)
    beats = [(attempt, pulse, file) for (attempt, file), pulse in found if pulse and pulse.track]
    # The store's dates put hosts with different clocks on one, unless they are those of a copy of the run.
    has_own_dates = all(
        file.modified - dates.get(f"{attempt}.json", 0) > (pulse.seconds - pulse.track[0][0]) / 2 - _DATE_ERROR
        for attempt, pulse, file in beats
    )

    def started(pulse: Pulse, file: Entry) -> float:
        is_off = has_own_dates and file.modified and abs(file.modified - pulse.written) > _DATE_ERROR
        return (file.modified if is_off else pulse.written) - pulse.seconds

    return {attempt: Stretch(attempt, pulse, file, started(pulse, file)) for attempt, pulse, file in beats}


def kept_until(stretches: dict[int, Stretch], attempt: int, step: int) -> dict[int, int]:
    """For each attempt that has led to this `step` of this `attempt`, the last of its steps that counts."""
    kept: dict[int, int] = {}
    while attempt in stretches and attempt not in kept:
        kept[attempt] = step
        attempt, step = stretches[attempt].pulse.parent, stretches[attempt].first_step
    return kept


def seconds_kept(stretches: dict[int, Stretch], kept: dict[int, int]) -> float:
    return sum(stretches[attempt].seconds_in_steps(step) for attempt, step in kept.items())


def share(kept: float, elapsed: float) -> float:
    return max(0.0, min(1.0, kept / elapsed)) if elapsed > 0 else 0.0

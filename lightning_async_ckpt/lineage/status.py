"""How a run is doing, from its store alone."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, count, takewhile
from typing import Literal

from ..storage import urls
from ..storage.base import Entry, Store
from . import attempts, newest_stored, timeline
from . import pulse as pulses
from .newest_stored import Stored
from .pulse import Pulse
from .record import Record
from .timeline import Stretch

State = Literal["running", "stopped", "finished", "diverged", "hung", "silent"]
_AT_ONCE, _DEPTH = 16, 3


@dataclass(frozen=True, slots=True)
class Status:
    folder: str
    now: float  # by the store's clock
    record: Record  # the newest
    without_heartbeat: list[Record]  # the attempts of an earlier release, rollbacks and forks
    stretches: dict[int, Stretch]
    stored: Stored | None
    starting: Pulse | None  # of a job that is in its set-up or restore
    is_marked_finished: bool

    @property
    def current(self) -> Stretch | None:
        return self.stretches.get(self.record.attempt)

    @property
    def is_beating(self) -> bool:
        return bool(self.current and pulses.is_beating(self.current.pulse, self.current.file, self.now))

    @property
    def state(self) -> State:
        pulse = self.current.pulse if self.current else Pulse()
        if self.starting and not self.is_beating:
            return "running"
        if self.is_marked_finished:
            return "finished"
        if pulse.is_diverged:
            return "diverged"
        if pulse.ending:
            return "finished" if pulse.ending == "finished" else "stopped"
        if self.is_beating:
            return "hung" if pulse.hung_for else "running"
        return "stopped" if self.record.is_rollback else "silent"

    @property
    def step(self) -> int | None:
        """A killed job may have stored a step after its last heartbeat."""
        return max((*([self.current.last_step] if self.current else ()), *self._stored_step()), default=None)

    def _stored_step(self) -> list[int]:
        return [self.stored.step] if self.stored else []

    @property
    def kept(self) -> dict[int, int]:
        """By attempt, the last step that counts. Once a job is gone, only what it has stored does."""
        if self.current and self.state in ("running", "hung", "finished") and (self.is_beating or not self.starting):
            return timeline.kept_until(self.stretches, self.record.attempt, self.step or 0)
        return timeline.kept_until(self.stretches, self.stored.attempt, self.stored.step) if self.stored else {}

    @property
    def started(self) -> float | None:
        return min((stretch.started for stretch in self.stretches.values()), default=None)

    @property
    def goodput(self) -> float | None:
        """Up to the last heartbeat, so the wait for a restart counts once that has come."""
        if self.started is None:
            return None
        elapsed = max(stretch.last_seen for stretch in self.stretches.values()) - self.started
        return timeline.share(timeline.seconds_kept(self.stretches, self.kept), elapsed)


def find(store: Store, folder: str, now: float, depth: int = _DEPTH) -> list[Status]:
    """The run in `folder` and then its further folds, or else the runs below it."""
    if files := store.children(urls.join(folder, attempts.FOLDER)):
        return [_read(store, folder, files, now), *_folds(store, folder, now)]
    entries = store.children(folder)
    if stored := newest_stored.among(store, folder, Record(), entries):  # from before runs had records
        return [Status(folder, now, Record(), [], {}, stored, None, False), *_folds(store, folder, now)]
    below = [entry.url for entry in entries if entry.is_folder and depth and _may_hold_runs(entry)]
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(chain.from_iterable(pool.map(lambda url: find(store, url, now, depth - 1), sorted(below))))


def _may_hold_runs(entry: Entry) -> bool:
    return not (urls.name(entry.url).startswith(urls.BOOKKEEPING) or entry.url.endswith(".ckpt"))


def _folds(store: Store, folder: str, now: float) -> Iterator[Status]:
    found = (find(store, urls.join(folder, f"fit-{number}"), now, depth=0) for number in count(2))
    return chain.from_iterable(takewhile(bool, found))


def _read(store: Store, folder: str, files: list[Entry], now: float) -> Status:
    named = {urls.name(file.url): file for file in files}
    numbers = attempts.numbers_of(files)
    record = (attempts.read(store, folder, numbers[-1]) if numbers else None) or Record()
    others = f"{record.attempt}-"  # a job that began while the store was down may have taken the same number
    own = [file for name, file in named.items() if name == pulses.name_of(record) or not name.startswith(others)]
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        stretches = timeline.read(store, own, pool.map)
        silent = pool.map(lambda n: attempts.read(store, folder, n), (n for n in numbers if n not in stretches))
    if current := stretches.get(record.attempt):
        stored = newest_stored.by_heartbeat(store, folder, record, current.pulse)
    else:
        stored = None if record.is_rollback else newest_stored.among(store, folder, record, store.children(folder))
    file = named.get(pulses.STARTING)
    starting = pulses.read(store, file.url) if file else None
    return Status(
        *(folder, now, record, list(filter(None, silent)), stretches),
        stored or newest_stored.at_start(store, folder, record),
        starting if file and starting and pulses.is_beating(starting, file, now) else None,
        pulses.finished_name(record) in named,
    )

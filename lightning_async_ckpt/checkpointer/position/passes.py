"""One pass over a torch DataLoader: note what it takes to go on with it in another job, and do that.

Whatever the earlier job had done already is done again in the RNG state that it had then, and leaves the generators
alone. So it does not matter when a wrapper makes its iterator, or how far it reads ahead.
"""

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset

from . import shares, torch_loaders, wrappers
from .draws import DrawLog
from .generators import (
    GLOBAL,
    Generators,
    as_bytes,
    as_tensor,
    get_states,
    join,
    of_torch,
    preserved,
    set_states,
    split,
)
from .indexes import Indexes, late_generators
from .records import Record, say_inexact, say_replay
from .worker_states import WorkerStates

_KEPT_FETCHES = 2
_LONGEST_VALIDATION = 1000  # in batches; a longer pass over a stream is not read again for its workers' sake


def generators_of(loader: Any) -> Generators:
    """The global ones, and each of the loader's own once."""
    named = list(wrappers.own_generators(loader))
    if wrappers.is_torchdatas(loader):  # whose state sets those of its samplers
        named = [(name, generator) for name, generator in named if name == "generator"]
    own = {id(generator): (name, generator) for name, generator in reversed(named)}
    return {**GLOBAL, **{name: of_torch(generator) for name, generator in own.values()}}


class Pass:
    """Unless it `is_seekable`, it notes only what persistent workers carry over to their next pass."""

    def __init__(self, loader: Any, is_seekable: bool = False, is_read_ahead: bool = False) -> None:
        self.count = 0  # the batches that it has given, in earlier jobs too
        self.seed: int | None = None
        self.has_run_out = False
        self._is_seekable, self._is_read_ahead = is_seekable, is_read_ahead
        self._is_iterable = isinstance(loader.dataset, IterableDataset)
        self._is_persistent, self._worker_count = wrappers.is_persistent(loader), loader.num_workers
        self._is_stateful = is_seekable and wrappers.finds_own_place(loader)
        self._generators = generators_of(loader) if is_seekable else {}
        self._draws = DrawLog(self._generators)
        self._share: Record | None = None
        self._indexes: Indexes | None = None
        self._given_indexes: Iterator[Any] | None = None  # in place of the sampler's
        self._fetch_states: dict[int, bytes] = {}  # by the batch: the RNG state in which this process has loaded it
        self._workers: WorkerStates | None = None
        self._given_states: list[bytes] = []
        self._has_new_workers, self._next_task = True, 0
        self._end: tuple[int, Record] | None = None

    def start(self, loader: Any, make: Callable[[], Any], count: int = 0) -> Any:
        """Returns the iterator that `make` does. Of a map-style dataset, it leaves out the first `count` batches."""
        self.count = count
        if self._is_seekable and not (self._is_iterable or self._share):
            self._share = shares.describe(loader)
        with torch_loaders.starting(loader, self):
            iterator = make() if self._worker_count else self._draws.call(make)
        self._iterator, self.seed = weakref.ref(iterator), torch_loaders.seed_of(iterator)
        if self._is_iterable and self._is_stateful:
            self._is_stateful = torch_loaders.has_dataset_state(iterator.state_dict())
        if not self._worker_count:
            self._follow_indexes(iterator, loader)
            if self._is_iterable and not self._is_stateful:
                torch_loaders.wrap_fetch(iterator, self._draws.call)
            elif self._is_read_ahead:
                torch_loaders.wrap_fetch(iterator, self._fetch)
        torch_loaders.listen(iterator, self)
        return iterator

    def reset_workers(self, iterator: Any, loader: Any, reset: Callable[[], None], are_new: bool) -> None:
        self._draws.call(reset)
        self._workers = torch_loaders.begin_recording(iterator, loader, are_new, self._given_states)
        self._has_new_workers = are_new
        self._follow_indexes(iterator, loader)

    def _follow_indexes(self, iterator: Any, loader: Any) -> None:
        given = self._given_indexes
        if given is not None or not (self._is_iterable or self._is_stateful):
            self._indexes = Indexes(
                torch_loaders.indexes_of(iterator) if given is None else given,
                self._draws if given is None else DrawLog({}),
                late_generators(loader, self._generators) if given is None else {},
                first=self.count,
                is_past=given is not None,
                kept=torch_loaders.most_tasks_ahead(loader),
                before_first=partial(torch_loaders.pass_over_workers, weakref.proxy(iterator), self.count),
            )
            torch_loaders.set_indexes(iterator, self._indexes)

    def skip_now(self) -> None:
        """Without workers, a pass otherwise skips when its first batch is fetched."""
        if self._indexes:
            self._indexes.skip()

    def _fetch(self, load: Callable[[], Any]) -> Any:
        if state := self._fetch_states.get(self.count):
            with preserved():
                set_states(split(state))
                return load()
        self._fetch_states[self.count] = join(get_states())
        self._fetch_states.pop(self.count - _KEPT_FETCHES, None)
        return load()

    def after_batch(self, next_task: int) -> None:
        self.count += 1
        self._next_task = next_task

    def mark(self, unused: int = 0) -> Record:
        """The place ahead of the last batches, which are `unused`."""
        count, states = self.count - unused, None
        if self._workers and (self._is_stateful or not self._is_iterable):
            states = self._workers.before(max(0, self._next_task - unused))
        elif self._workers and not self._has_new_workers:
            states = self._workers.before(0)
        fetches = {number: as_tensor(state) for number, state in self._fetch_states.items() if number >= count}
        own = {"count": count, "draws": self._draws.record(), "share": self._share, "fetches": fetches}
        return self._workers_record(states) | own

    def mark_start(self) -> Record | None:
        """The persistent workers as this pass has found them."""
        if self._has_new_workers or not self._workers:
            return None
        return self._workers_record(self._workers.before(0)) | {"count": 0, "tasks": []}

    def mark_end(self) -> Record:
        """What outlasts the pass if it ends here. Persistent workers still do the tasks that they have been given."""
        iterator = self._iterator()
        if self._is_stateful:
            return self.mark()
        if not (self._is_persistent and self._workers and torch_loaders.has_workers(iterator)):
            return {"is_stateful": False}
        if not (self._end and self._end[0] == self.count):
            if self._indexes and not self._is_iterable:
                states, tasks = self._workers.before(self._next_task), self._indexes.since(self.count)
            elif torch_loaders.are_workers_idle(iterator):
                states, tasks = self._workers.before(), []
            elif self._is_seekable or self.count <= _LONGEST_VALIDATION:
                return self.mark()
            else:
                return self._workers_record(self._workers.before()) | {"count": 0, "tasks": []}
            self._end = self.count, self._workers_record(states) | {"count": self.count, "tasks": tasks}
        return self._end[1]

    def _workers_record(self, states: bytes | None) -> Record:
        workers = {"seed": self.seed, "worker_count": self._worker_count, "workers": states and as_tensor(states)}
        return workers | {"is_stateful": self._is_stateful}

    def resume(self, loader: Any, record: Record) -> Any:
        """Returns an iterator at the place of one of the three marks."""
        self.seed, self._is_stateful = record["seed"], self._is_stateful and record["is_stateful"]
        self._fetch_states = {number: as_bytes(state) for number, state in record.get("fetches", {}).items()}
        self._draws, self._share = DrawLog(self._generators, record.get("draws")), record.get("share")
        if record["worker_count"] == self._worker_count:
            self._given_states = split(as_bytes(record["workers"]))
        elif record["seed"] is not None:
            change = f"from {record['worker_count']} to {self._worker_count}"
            say_inexact(f"num_workers has changed {change}, so random transforms in loader workers draw other numbers")
        if self._worker_count and not loader.in_order:
            say_inexact("a loader has in_order=False, so some batches may be left out or come twice")
        if self._is_stateful and self._worker_count and loader.snapshot_every_n_steps != 1:
            say_inexact("random transforms in loader workers draw other numbers unless snapshot_every_n_steps is 1")
        with preserved(generators_of(loader)):
            iterator = self._seek(loader, record)
        return iter(()) if torch_loaders.has_finished(iterator) else iterator

    def _seek(self, loader: Any, record: Record) -> Any:
        count = record["count"]
        make = partial(torch_loaders.new_iterator, loader, self._is_persistent or wrappers.is_torchdatas(loader))
        if "tasks" in record:
            self._given_indexes = iter(record["tasks"])
        elif rest := shares.rest_of_epoch(loader, record, self._draws):
            self._given_indexes, count, self._share = rest
        elif self._is_iterable and not self._is_stateful:
            return self._replay(loader, make, count)
        return self.start(loader, make, count)

    def _replay(self, loader: Any, make: Callable[[], Any], count: int) -> Any:
        if self._given_states:  # they must be in place before the workers call the dataset's `__iter__`
            idle = Pass(loader)
            idle.seed, idle._given_indexes = self.seed, iter(())
            make = partial(torch_loaders.reset, idle.start(loader, make), loader)
        iterator = self.start(loader, make)
        say_replay(count)
        with self._draws.repeating():
            for _ in range(count):
                next(iterator, None)
        return iterator

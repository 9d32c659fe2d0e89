"""Where a rank stands: its random state, and its place in the data.

An epoch's order is drawn when its iterator is made and when its first batch is fetched. So the random state at those
two moments is enough to draw it again, and then to skip what was used.
"""

from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_async_ckpt._util.patching import shadowed
from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt.distributed.ranks import Ranks

from . import randomness

KEY = "async_ckpt_position"  # in a checkpoint

Record = dict[str, Any]


class Batches(Protocol):
    """A framework's way through its loaders."""

    @property
    def loaders(self) -> Sequence[Any]: ...

    def stop_workers(self) -> None: ...

    def start_epoch(self) -> None:
        """Make the loaders' iterators, and fetch nothing."""

    def fetch(self) -> None: ...

    def go_on_after(self, record: Record) -> None:
        """The iterators are at the batch that follows the `record`."""


class Position:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._epoch: Record = {}
        self.loaded: Record | None = None  # until it is restored

    def before_iterator(self, loaders: Sequence[Any], is_first: bool) -> None:
        """`is_first` for these loaders: persistent workers draw their seed only then."""
        state = randomness.capture()
        self._epoch = {"random": state, "first_fetch": state, "generators": _generator_states(loaders)}
        self._epoch["is_first"] = is_first

    def before_first_batch(self) -> None:
        self._epoch["first_fetch"] = randomness.capture()

    def mark(self, loaders: Sequence[Any], batches: int | None, **more: Any) -> Record:
        """The keywords with which `record` describes this moment later on, but for the loaders' own states."""
        own = {"random": randomness.capture(), "generators": _generator_states(loaders)}
        return own | {"epoch_start": self._epoch, "batches": batches} | more

    def record(self, loaders: Sequence[Any], batches: int | None, **more: Any) -> list[Record] | None:
        """On every rank, after `batches` of an epoch, or between epochs. Rank 0 gets what belongs in the checkpoint."""
        states = [loader.state_dict() if has_state(loader) else None for loader in loaders]
        return self._ranks.collect(self.mark(loaders, batches, **more) | {"loaders": states})

    def load(self, records: list[Record] | None) -> Record | None:
        """On every rank, with what rank 0 has found in the checkpoint."""
        records = self._ranks.gather(records if self._ranks.rank == 0 else None)[0]
        if records and len(records) == self._ranks.count:
            self.loaded = records[self._ranks.rank]
        elif records:
            self._say(f"it was saved by {len(records)} ranks, so each rank now gets other data and random numbers")
            self.loaded = records[0] | {"random": randomness.capture(), "loaders": None, "prefetched": []}
        return self.loaded

    def restore(self, batches: Batches) -> None:
        """Inside an epoch, this leaves its iterators at the next batch."""
        record, self.loaded, loaders = self.loaded, None, batches.loaders
        assert record
        states = record["loaders"] if len(record["loaders"] or ()) == len(loaders) else [None] * len(loaders)
        if any(
            getattr(loader, "num_workers", 0) and state is None for loader, state in zip(loaders, states, strict=True)
        ):
            self._say("random transforms in loader workers draw other numbers", "the order of the data is the same")
        if record["batches"] is not None:
            self._epoch = record["epoch_start"]
            self._seek(batches, states, record["batches"])
            batches.go_on_after(record)
        else:
            if _load_states(loaders, states):
                batches.start_epoch()  # which takes the states in
            _set_generator_states(loaders, record["generators"])
        randomness.restore(record["random"])

    def _seek(self, batches: Batches, states: list[Any], count: int) -> None:
        loaders, start = batches.loaders, self._epoch
        stateless = [loader for loader, state in zip(loaders, states, strict=True) if state is None]
        replays = not all(_has_indexes(loader, count) for loader in stateless)
        if replays:
            self._say(f"{count} batches are read again to find its place", "give the loader a state_dict to spare that")
        batches.stop_workers()
        with ExitStack() as stack:
            skippers = [] if replays else [_skipping(loader, stack) for loader in stateless]
            if not start["is_first"] and any(getattr(loader, "persistent_workers", False) for loader in loaders):
                batches.start_epoch()
            for skipper in skippers:
                skipper.count = count
            if not replays:
                _load_states(loaders, states)
            _set_generator_states(loaders, start["generators"])
            randomness.restore(start["random"])
            batches.start_epoch()
        randomness.restore(start["first_fetch"])
        for skipper in skippers:
            skipper.skip()
        for _ in range(count if replays else 0):
            batches.fetch()

    def _say(self, problem: str, remark: str = "") -> None:
        if self._ranks.rank == 0:
            log.warning(
                "The resumed run may differ from an unbroken one: %s.", "; ".join(filter(None, (problem, remark)))
            )


def is_plain(value: Any) -> bool:
    """Whether `torch.load(weights_only=True)` would read it."""
    if type(value) in (dict, OrderedDict):
        return all(map(is_plain, value.items()))
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int, float, str, torch.Tensor)


def has_state(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def _load_states(loaders: Sequence[Any], states: list[Any]) -> bool:
    pairs = [(loader, state) for loader, state in zip(loaders, states, strict=True) if state is not None]
    for loader, state in pairs:
        loader.load_state_dict(state)
    return bool(pairs)


def _has_indexes(loader: Any, count: int) -> bool:
    """A shorter loader among several has started over, at a moment that only a replay finds."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    return not hasattr(getattr(loader, _sampler_name(loader)), "__len__") or count <= len(loader)


def _generators(loaders: Sequence[Any]) -> Iterator[torch.Generator]:
    for loader in loaders:
        batch_sampler, sampler = getattr(loader, "batch_sampler", None), getattr(loader, "sampler", None)
        for owner in (loader, sampler, batch_sampler, getattr(batch_sampler, "sampler", None)):
            if isinstance(generator := getattr(owner, "generator", None), torch.Generator) and not has_state(loader):
                yield generator


def _generator_states(loaders: Sequence[Any]) -> list[torch.Tensor]:
    return [generator.get_state() for generator in _generators(loaders)]


def _set_generator_states(loaders: Sequence[Any], states: list[torch.Tensor]) -> None:
    for generator, state in zip(_generators(loaders), states, strict=False):
        generator.set_state(state)


class _Skipping:
    """A sampler whose next pass leaves out its first `count` items. Persistent workers keep it for later epochs."""

    def __init__(self, sampler: Any) -> None:
        self._sampler, self.count = sampler, 0

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> "_Skipping":
        self._items = iter(self._sampler)
        return self

    def __next__(self) -> Any:
        self.skip()
        return next(self._items)

    def skip(self) -> None:
        if self.count:
            deque(islice(self._items, self.count), maxlen=0)
            self.count = 0


def _skipping(loader: DataLoader[Any], stack: ExitStack) -> _Skipping:
    name = _sampler_name(loader)
    stack.enter_context(shadowed(loader, **{name: (skipper := _Skipping(getattr(loader, name)))}))
    return skipper


def _sampler_name(loader: DataLoader[Any]) -> str:
    return "sampler" if loader.batch_sampler is None else "batch_sampler"

"""Where a rank stands: its RNG state, its place in the data, and how DDP groups its gradients."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch

from lightning_async_ckpt.distributed.ranks import Ranks

from . import randomness, wrappers
from .buckets import GradientBuckets
from .loaders import Loaders
from .records import Record, is_plain, say_other_ranks
from .seeking import Seeker
from .wrappers import has_state

__all__ = ["KEY", "Batches", "Position", "Record", "for_other_ranks", "has_state", "is_plain"]

KEY = "async_ckpt_position"  # in a checkpoint


class Batches(Protocol):
    """A framework's way through its loaders."""

    @property
    def loaders(self) -> Sequence[Any]: ...

    def stop_workers(self) -> None: ...

    def start_epoch(self) -> None:
        """Make the loaders' iterators, and fetch nothing."""

    def fetch(self) -> None: ...

    def continue_from(self, record: Record) -> None:
        """The iterators are at the batch that follows the `record`."""


class Position:
    """An adapter tells it when an epoch begins, stores what `record` gives, and after `load` has it `restore` that.

    position.before_iterator([loader], is_first)
    iterator = position.follow(iter(loader))
    position.before_first_batch()
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._loaders, self._buckets = ranks, Loaders(), GradientBuckets()
        self._epoch: Record = {}
        self.loaded: Record | None = None  # until it is restored
        self.loaders_suit_any_rank = False  # with the states of rank 0's, they find their place on any number of ranks

    def follow_all_loaders(self) -> None:
        """Until `close`, it also keeps what the script's other DataLoaders carry from one pass to the next."""
        self._loaders.follows_others = True
        self._loaders.open()

    @property
    def replays_epoch(self) -> bool:
        """Whether a resume finds its place by fetching all of the epoch's batches again."""
        return self._loaders.is_replayed

    def close(self) -> None:
        self._loaders.close()
        self._buckets = GradientBuckets()

    def before_first_step(self, modules: Sequence[torch.nn.Module]) -> None:
        """On every rank, once DDP has wrapped the `modules`."""
        self._buckets.find(modules)
        if self.loaded:
            self._buckets.restore(self.loaded.get("buckets", ()))

    def before_iterator(self, loaders: Sequence[Any], is_first: bool) -> None:
        """`is_first` for these loaders: persistent workers draw their seed only then."""
        self._loaders.follow(loaders)
        self._loaders.expect_epoch()
        for follower in filter(None, self._loaders.followers):
            follower.expect_epoch()
        self._epoch = self._states(loaders) | {"is_first": is_first} | self._lengths()
        self._epoch["first_fetch"] = self._epoch["random"]

    def follow(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """Fetch the epoch's batches from the result. It notes the draws of a loader that is not torch's."""
        return self._loaders.watch_fetches(iterator)

    def before_first_batch(self) -> None:
        self._loaders.is_fetching = False
        self._epoch["first_fetch"] = randomness.capture()

    def _lengths(self) -> Record:
        return {"lengths": [wrappers.length(member) for member in self._loaders.members]}

    @staticmethod
    def _states(loaders: Sequence[Any]) -> Record:
        members = wrappers.members(loaders)
        own = {"generators": wrappers.generator_states(members), "pass_counts": wrappers.pass_counts(members)}
        return own | {"random": randomness.capture()}

    def mark(self, loaders: Sequence[Any], batches: int | None, **more: Any) -> Record:
        """The keywords with which `record` describes this moment later on, but for the loaders' own states.

        `prefetched` are batches that the loaders have given beyond those, and that the checkpoint holds.
        """
        used = None if batches is None else batches + len(more.get("prefetched", ()))
        place = self._loaders.mark(used) | {"epoch_start": self._epoch, "batches": batches}
        return self._states(loaders) | place | more

    def record(self, loaders: Sequence[Any], batches: int | None, **more: Any) -> list[Record] | None:
        """On every rank, after `batches` of an epoch, or between epochs. Rank 0 gets what belongs in the checkpoint."""
        mark = more | {"batches": batches} if "passes" in more else self.mark(loaders, batches, **more)
        holders = map(wrappers.state_holder, wrappers.members(loaders))
        states = [None if holder is None else holder.state_dict() for holder in holders]
        return self._ranks.collect(mark | {"loaders": states, "buckets": self._buckets.capture()})

    def load(self, records: list[Record] | None) -> Record | None:
        """On every rank, with what rank 0 has found in the checkpoint."""
        records = self._ranks.gather(records if self._ranks.rank == 0 else None)[0]
        if records and len(records) == self._ranks.count:
            self.loaded = records[self._ranks.rank]
        elif records:
            say_other_ranks(len(records))
            if self.loaders_suit_any_rank:
                self.loaded = for_other_ranks(records[0]) | {"loaders": records[0]["loaders"]}
            else:
                self.loaded = for_other_ranks(records[0], len(records) / self._ranks.count)
        return self.loaded

    def restore(self, batches: Batches) -> Record:
        """Inside an epoch, this leaves its iterators at the next batch.

        Returns the record. On another number of ranks, its count of batches is that of the new ones.
        """
        record, self.loaded = self.loaded, None
        assert record
        self._loaders.follow(batches.loaders, are_new=True)
        seeker = Seeker(self._loaders, batches, record)
        if record["batches"] is None:
            seeker.go_to_end_of_epoch()
        else:
            self._epoch, record = record["epoch_start"] | self._lengths(), seeker.go_to_next_batch()
            batches.continue_from(record)
        wrappers.set_generator_states(self._loaders.members, record["generators"])
        randomness.restore(record["random"])
        return record


def for_other_ranks(record: Record, growth: float = 1.0) -> Record:
    """What any of them can use of rank 0's record: the order of the data, but not its random numbers.

    `growth` is the number of the earlier ranks over that of the new ones, by which a rank's share of a stream grows.
    """
    own: Record = {"seed": None, "workers": None, "fetches": {}, "is_stateful": False}
    passes = [each and each | own for each in record.get("passes", ()) if record["batches"] is not None]
    dropped: Record = {"loaders": None, "prefetched": [], "others": [], "buckets": []}
    return record | dropped | {"random": randomness.capture(), "passes": passes, "growth": growth, "draws": None}

"""Bring the loaders to a record's place, each in the cheapest way that is exact."""

from fractions import Fraction
from typing import Any

from torch.utils.data import IterableDataset

from . import randomness, shares, wrappers
from .loaders import Loaders
from .records import Record, say_inexact, say_replay


class Seeker:
    def __init__(self, loaders: Loaders, batches: Any, record: Record) -> None:
        self._loaders, self._batches, self._record = loaders, batches, record
        self._members, self._followers = loaders.members, loaders.followers
        passes, states = (self._for_each_loader(record.get(key)) for key in ("passes", "loaders"))
        self._passes = [each if follower else None for each, follower in zip(passes, self._followers, strict=True)]
        # A pass that the loader's own state does not describe is found as if there were none.
        self._states = [
            state if wrappers.state_holder(member) is not None and (not each or each["is_stateful"]) else None
            for member, state, each in zip(self._members, states, self._passes, strict=True)
        ]

    def _for_each_loader(self, values: list[Any] | None) -> list[Any]:
        return values if values and len(values) == len(self._members) else [None] * len(self._members)

    def _load_state(self, at: int) -> None:
        if self._states[at] is not None:
            wrappers.state_holder(self._members[at]).load_state_dict(self._states[at])

    def go_to_end_of_epoch(self) -> None:
        unfollowed = [at for at, each in enumerate(self._passes) if not each and self._states[at] is not None]
        for at in unfollowed:
            self._load_state(at)
        if unfollowed:
            self._batches.start_epoch()  # which takes the states in
        for at, (follower, each) in enumerate(zip(self._followers, self._passes, strict=True)):
            if follower and each:
                follower.load(each, goes_on=False)
                if self._states[at] is not None:
                    self._load_state(at)
                # Persistent workers start now, or they would see what the next epoch's start sets on the dataset.
                loader = wrappers.torch_loader(self._members[at])
                if self._states[at] is not None or wrappers.is_persistent(loader):
                    follower.revive(loader)
        self._loaders.others.restore(self._record.get("others", []))
        wrappers.set_pass_counts(self._members, self._record.get("pass_counts", ()))

    def go_to_next_batch(self) -> Record:
        """Returns the record, as it applies to these loaders and ranks."""
        if "growth" in self._record:
            self._scale_counts()
        record, loaders, batches = self._record, self._loaders, self._batches
        start, count = record["epoch_start"], record["batches"]
        # Those of which the record has only the count of batches, as with an earlier release's.
        bare = [m for m, *known in zip(self._members, self._passes, self._states, strict=True) if known == [None, None]]
        is_replayed = loaders.is_replayed or not all(_has_indexes(member, count) for member in bare)
        self._warn_of_unknown_workers()
        batches.stop_workers()
        knows_workers = any(self._passes) or start["is_first"] or record.get("others")
        if not knows_workers and any(map(wrappers.is_persistent, self._members)):
            batches.start_epoch()  # so that they have drawn their seed
        loaders.others.restore(record.get("others", []))
        loaders.expect_epoch(record.get("draws"))
        for at, (follower, each) in enumerate(zip(self._followers, self._passes, strict=True)):
            if not is_replayed:
                self._load_state(at)
            if follower and each and not is_replayed:
                follower.load(each, goes_on=True)
            elif follower:
                follower.expect_epoch(skip=0 if is_replayed else count)
        wrappers.set_pass_counts(self._members, start.get("pass_counts", ()))
        wrappers.set_generator_states(self._members, start["generators"])
        randomness.restore(start["random"])
        batches.start_epoch()
        randomness.restore(start["first_fetch"])
        record = self._replay(count) if is_replayed else record | {"batches": self._skip(count)}
        loaders.is_fetching = False
        return record

    def _scale_counts(self) -> None:
        """Where nothing tells which samples the earlier ranks had, the same part of the epoch counts as done."""
        record, lengths = self._record, self._for_each_loader(self._record["epoch_start"].get("lengths"))
        growths = [_growth(member, old, record) for member, old in zip(self._members, lengths, strict=True)]
        for at, (each, growth) in enumerate(zip(self._passes, growths, strict=True)):
            if each and not each["share"]:
                earlier = each["earlier"] and int(each["earlier"] * growth)
                self._passes[at] = each | {"count": int(each["count"] * growth), "earlier": earlier, "draws": None}
        if not any(each and each["share"] for each in self._passes):
            self._record = record | {"batches": int(record["batches"] * min(growths, default=1))}

    def _replay(self, count: int) -> Record:
        say_replay(count)
        with self._loaders.draws.repeating():
            for _ in range(count):
                self._batches.fetch()
        return self._record | {"prefetched": []}

    def _skip(self, count: int) -> int:
        for follower in filter(None, self._followers):
            follower.skip_now()
        count = self._count_on_new_ranks(count)
        have_started_over = [bool(follower and follower.has_started_over) for follower in self._followers]
        given = count + len(self._record.get("prefetched", ()))
        wrappers.set_combined_place(self._batches.loaders, given, have_started_over)
        return count

    def _count_on_new_ranks(self, count: int) -> int:
        """The count of the loader that ends the epoch."""
        changed = []
        for member, follower, each in zip(self._members, self._followers, self._passes, strict=True):
            loader = wrappers.torch_loader(member)
            if (
                follower
                and each
                and loader is not None
                and (own := shares.count_on_new_ranks(loader, each)) is not None
            ):
                changed.append((len(loader), own, follower))
        if changed:
            ending = min if wrappers.combined_mode(self._batches.loaders) == "min_size" else max
            count = ending(changed, key=lambda entry: entry[0])[1]
        for _, own, follower in changed:
            follower.set_earlier_batches(count - own)
        return count

    def _warn_of_unknown_workers(self) -> None:
        for member, state, each in zip(self._members, self._states, self._passes, strict=True):
            is_skipped = state is not None or not self._loaders.is_replayed
            if getattr(member, "num_workers", 0) and is_skipped and not each:
                say_inexact("random transforms in loader workers draw other numbers, since their state is not known")
                return


def _growth(loader: Any, old_length: int | None, record: Record) -> Fraction:
    length = wrappers.length(loader)
    return Fraction(length, old_length) if length and old_length else Fraction(record["growth"]).limit_denominator()


def batches_done(loader: Any, record: Record) -> int:
    """Of a single loader: the count at which a seek to a record of other ranks will arrive."""
    [each], [old_length], count = record["passes"] or [None], record["epoch_start"]["lengths"], int(record["batches"])
    if not (each and each["share"]):
        return int(count * _growth(loader, old_length, record))
    shared = shares.count_on_new_ranks(wrappers.torch_loader(loader), each)
    return count if shared is None else shared


def _has_indexes(loader: Any, count: int) -> bool:
    """A shorter loader among several has started over, at a moment that only a replay finds."""
    if not wrappers.is_torchs(loader) or isinstance(loader.dataset, IterableDataset):
        return False
    return count <= (wrappers.length(loader) or count)

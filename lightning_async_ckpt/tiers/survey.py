"""What the tiers of all nodes hold together, and what the store says about it."""

import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache

from ..commit.receipts import ranks_handed_in
from ..format import catalog
from ..storage import urls
from ..storage.base import Features, Store
from .entry import Origin, Spilled

RUN_MARKER = f"{urls.BOOKKEEPING}.run"


@dataclass(frozen=True, slots=True)
class Held:
    entry: Spilled
    node: int  # the first of the ranks that see it
    is_uploaded: bool
    is_in_use: bool  # by an uploader that has outlived its job


class Verdict(Enum):
    STORED = auto()  # the store has this very save
    AHEAD = auto()  # of what the store has at its path
    OLD = auto()  # it was stored once, and stays as a cache
    REPLACED = auto()
    FOREIGN = auto()  # its run has been deleted
    PARTLY_STORED = auto()  # the parts that the tiers lack are in the store
    INCOMPLETE = auto()


@dataclass(slots=True)
class TierSave:
    """Each part has its copies, the original first."""

    first: Spilled
    parts: dict[int, list[Held]] = field(default_factory=dict)
    verdict: Verdict = Verdict.AHEAD

    @property
    def copies(self) -> list[Held]:
        return [held for copies in self.parts.values() for held in copies]

    @property
    def missing(self) -> list[int]:
        """The ranks whose parts no tier has."""
        return [
            rank for rank in range(self.first.shard.world_size if self.first.shard else 1) if not self.parts.get(rank)
        ]

    @property
    def is_usable(self) -> bool:
        return self.verdict in (Verdict.STORED, Verdict.AHEAD) and not self.missing


def group(found: Iterable[Held]) -> list[TierSave]:
    """Oldest first. A part from another step or path is of another save, whatever its id."""
    saves: dict[str, TierSave] = {}
    for held in sorted(found, key=lambda held: (held.entry.rank, held.entry.is_copy, held.node)):
        entry = held.entry
        save = saves.setdefault(entry.stamp.save_id, TierSave(entry))
        if (entry.url, entry.stamp.step) == (save.first.url, save.first.stamp.step):
            save.parts.setdefault(entry.rank, []).append(held)
    return sorted(saves.values(), key=lambda save: save.first.stamp.order)


class StoredRuns:
    """A marker in a run's folder ties the tiers to it. It goes when the folder is deleted."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.marker, self.has_files = cache(self._marker), cache(self._has_files)

    def _marker(self, folder: str) -> str:
        return (self._store.get(urls.join(folder, RUN_MARKER)) or b"").decode(errors="replace")

    def _has_files(self, folder: str) -> bool:
        return any(not urls.name(entry.url).startswith(urls.BOOKKEEPING) for entry in self._store.children(folder))

    def is_deleted(self, origin: Origin) -> bool:
        return self.marker(origin.folder) != origin.run or (origin.follows_commit and not self.has_files(origin.folder))

    def mark(self, folder: str, features: Features, anew: bool) -> str:
        url, run = urls.join(folder, RUN_MARKER), uuid.uuid4().hex.encode()
        if anew or not self.marker(folder):
            (self._store.create if features.exclusive_create and not anew else self._store.put)(url, run)
        return self._marker(folder)

    def judge_all(self, saves: list[TierSave]) -> list[Verdict]:
        """The `saves` come oldest first."""
        return [self._judge(save, save.first.stamp.step == saves[-1].first.stamp.step) for save in saves]

    def _judge(self, save: TierSave, is_newest: bool) -> Verdict:
        first, was_uploaded = save.first, any(held.is_uploaded for held in save.copies)
        if first.origin and self.is_deleted(first.origin):
            return Verdict.FOREIGN
        if was_uploaded and not is_newest:
            return Verdict.OLD
        stored = catalog.order_at(self._store, first.url, unless=first.stamp.save_id)
        if stored == catalog.SAME_SAVE:
            return Verdict.STORED
        if was_uploaded or stored >= first.stamp.order:
            return Verdict.REPLACED
        if not save.missing:
            return Verdict.AHEAD
        handed_in = () if first.is_rolling else ranks_handed_in(self._store, first.url, first.stamp.save_id)
        return Verdict.PARTLY_STORED if set(save.missing) <= set(handed_in) else Verdict.INCOMPLETE

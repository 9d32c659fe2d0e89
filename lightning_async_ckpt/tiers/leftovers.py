"""Find what a tier holds for no purpose."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress

from ..commit.garbage import LEAST_AGE, Leftover
from ..errors import CheckpointError
from ..format import catalog
from ..storage import urls
from ..storage.base import Store
from .entry import Spilled, held
from .local import LocalTier, reserved
from .survey import StoredRuns


def find(tier: LocalTier, store_of: Callable[[str], Store], age: float, now: float) -> Iterator[Leftover]:
    """A snapshot stays unless its store answers, and shows that it is not needed."""
    cutoff = now - max(age, LEAST_AGE)
    for folder in tier.scrap():
        with held(folder, alone=True) as is_free:
            if is_free and os.path.getmtime(folder) <= cutoff:
                yield Leftover(folder, "unfinished snapshot", reserved(folder))
    for entry in tier.entries():
        with suppress(CheckpointError):
            if entry.stamp.taken <= cutoff and not entry.is_in_use() and (reason := _why_unneeded(entry, store_of)):
                yield Leftover(entry.folder, reason, entry.size)


def _why_unneeded(entry: Spilled, store_of: Callable[[str], Store]) -> str | None:
    if entry.is_uploaded():
        return "copy of a stored checkpoint"
    store = store_of(entry.url)
    if entry.origin and StoredRuns(store).is_deleted(entry.origin):
        return "snapshot of a deleted run"
    rivals = [entry.url]
    if entry.is_rolling:
        stored = catalog.newest_first(store, urls.parent(entry.url), ".ckpt")
        rivals += [found.url for found in stored if catalog.CONTINUOUS.fullmatch(urls.name(found.url))][:4]
    is_behind = any(catalog.order_at(store, url, unless=entry.stamp.save_id) >= entry.stamp.order for url in rivals)
    return "snapshot that the store has overtaken" if is_behind else None

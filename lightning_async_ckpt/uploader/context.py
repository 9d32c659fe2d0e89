"""What the jobs of one uploader have in common."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..commit.rendezvous import Rendezvous
from ..storage.base import Features
from ..storage.registry import StoreSpec
from ..tiers.local import LocalTier
from .messages import Event
from .transfer import Shared


class PathOrder:
    """A hurried save overtakes older work, which must then leave its path alone."""

    def __init__(self) -> None:
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._hurried: set[int] = set()
        self._holders: dict[str, int] = {}

    def hurry(self, ops: tuple[int, ...]) -> None:
        self._hurried.update(ops)

    @contextmanager
    def turn(self, op: int, url: str) -> Iterator[bool]:
        """Hold it while changing `url`. It gives False if a later op has committed there."""
        with self._locks[url]:
            is_newest = self._holders.get(url, 0) <= op
            yield is_newest
            if is_newest and op in self._hurried:
                self._holders[url] = op


@dataclass(slots=True)
class JobContext:
    shared: Shared
    arena: memoryview
    emit: Callable[[Event], None]
    give_way: Callable[[int], None]  # blocks while an op must leave the link to a hurried one
    tier: LocalTier | None
    order: PathOrder = field(default_factory=PathOrder)
    features: dict[tuple[StoreSpec, str], Features] = field(default_factory=dict)
    to_erase: list[Rendezvous] = field(default_factory=list)  # once the trainer has gone
    slot_locks: dict[str, int | None] = field(default_factory=dict)  # by folder, which thus outlives the trainer
    bytes_moved: int = 0
    trainer_is_impatient: bool = False
    job_has_failed: bool = False
    orphaned: bool = False
    has_skipped_snapshots: bool = False

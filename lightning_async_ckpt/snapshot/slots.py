"""Shared memory that lies in a tier on tmpfs, so that a snapshot in it need not be copied there.

An entry adopts a slot by a hard link, and gives it back by being deleted. The pages stay warm and pinned throughout.
The slots' own names are in a folder without an `entry.json`, which is scrap as soon as its job has died.
"""

import os
import shutil
import threading
import uuid
from contextlib import suppress

from ..errors import CheckpointError
from ..tiers.entry import unlock
from ..tiers.local import LocalTier
from .arena import CHUNK, Arena, Lease
from .devices import Device

_SLOTS = 2  # for the newest snapshot, and the next
_FREE_NEEDED = 4  # snapshots: the slots, one that is being uploaded, and a peer's


class Slot(Arena):
    """It holds one snapshot at a time."""

    def __init__(self, path: str, capacity: int) -> None:
        super().__init__(capacity, yields=True, path=path)
        os.ftruncate(self.descriptor, 0)  # it grows as it is allocated, so it is never sparse
        self.allocated, self._allocating = 0, threading.Lock()

    def allocate(self, end: int) -> bool:
        """On a full tmpfs, the first touch of any other page would be a SIGBUS."""
        with self._allocating, suppress(OSError):
            if end > self.allocated:
                rounded = end + -end % CHUNK  # which is pinned as a whole
                os.posix_fallocate(self.descriptor, self.allocated, rounded - self.allocated)
                self.allocated = rounded
        return end <= self.allocated

    def is_adopted_or_gone(self) -> bool:
        return os.fstat(self.descriptor).st_nlink != 1

    def is_ready_for(self, size: int) -> bool:
        # In this order: the uploader links a slot before its lease ends.
        return not (self._leases or self.is_adopted_or_gone()) and self.claim(size) and self.allocate(size)

    def try_lease(self, size: int, limit: int) -> Lease | None:
        lease = super().try_lease(size, limit)
        if lease and (self.is_adopted_or_gone() or not self.allocate(lease.offset + size)):
            self.release(lease)
            return None
        return lease


class Slots:
    """They are made at the first `warm` for which the tier has the space. No save ever waits for one."""

    def __init__(self, tier: LocalTier, capacity: int, sharers: int) -> None:
        self._tier, self._capacity, self._sharers = tier, capacity // _SLOTS, sharers
        self._folder: tuple[str, int] | None = None  # and its lock
        self.all: list[Slot] = []

    def warm(self, size: int, device: Device | None) -> bool:
        """Whether they will serve snapshots of that size."""
        with suppress(OSError, CheckpointError):
            if not (self._tier.is_in_memory() and size <= self._capacity and self._has_space(size)):
                return False
            self._folder = self._folder or self._tier.reserve(f"slots-{uuid.uuid4().hex[:12]}", 0)
            while self._folder and len(self.all) < _SLOTS:
                self.all.append(Slot(f"{self._folder[0]}/{len(self.all)}", self._capacity))
            if self.all and all(slot.claim(size) for slot in self.all):
                for slot in self.all:
                    slot.warm(size, device)
                return True
        return False

    def _has_space(self, size: int) -> bool:
        allocated = [slot.allocated for slot in self.all]
        if allocated and size <= min(allocated):
            return True
        self._tier.make()
        self._tier.sweep()
        return shutil.disk_usage(self._tier.directory).free >= (_FREE_NEEDED * size - sum(allocated)) * self._sharers

    def ready_for(self, size: int) -> Slot | None:
        return next((slot for slot in self.all if slot.is_ready_for(size)), None)

    def close(self) -> None:
        for slot in self.all:
            slot.close()
        if self._folder:
            unlock(self._folder[1])
            self._tier.evict(self._folder[0])  # unless the uploader still holds it, and then sweeps it up

    def disown(self) -> None:
        """In a forked child."""
        for slot in self.all:
            slot.disown()
        if self._folder:
            os.close(self._folder[1])

"""Which save holds which part of the arena."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from .._util.memory import available_memory, mappable_size
from .._util.units import MIB
from ..settings import Settings
from ..snapshot.arena import Arena, Lease
from ..snapshot.devices import Device
from ..snapshot.slots import Slot, Slots
from ..snapshot.staging import Placement, Snapshot, space_needed
from ..tiers.local import LocalTier
from ..uploader.messages import Consumed, Event, Outcome, Released

_SLACK = 32 * MIB  # checkpoints of one run differ a little in size


@dataclass(slots=True)
class SharedCopy:
    """A snapshot that the next save may share, because no tensor changes in between."""

    placement: Placement | None = None
    snapshot: Snapshot | None = None


@dataclass(slots=True)
class Holding:
    leases: list[Lease] = field(default_factory=list)
    consumed: int = 0  # of a streamed save's bytes
    ended: bool = False


class Leases:
    def __init__(self, settings: Settings, sharers: int) -> None:
        """`sharers` is the number of this job's processes on this node that hold an arena each."""
        self._budget = settings.memory_budget
        capacity = self._budget or max(available_memory() // 2 // sharers, 16 * MIB)
        self.arena = Arena(min(capacity, mappable_size()), yields=not self._budget)
        tier = LocalTier(settings.spill_dir, settings.spill_limit) if settings.spill_dir else None
        self.slots = Slots(tier, self.arena.capacity, sharers) if tier and not self._budget else None
        self._uses_slots = False
        self._largest = 0
        self._holdings: dict[int, Holding] = {}

    def warm(self, size: int, device: Device | None, for_tier: bool = True) -> None:
        """For two saves, since one may come while the other uploads."""
        self._uses_slots = bool(for_tier and self.slots and self.slots.warm(size, device))
        if not self._uses_slots:
            self.arena.warm(size, device, spare=size)

    def slot_for(self, size: int) -> Slot | None:
        return self.slots.ready_for(size) if self.slots and self._uses_slots else None

    def open(self, op: int, size: int) -> Holding:
        self._largest = max(self._largest, size)
        return self._holdings.setdefault(op, Holding())

    def _limit(self, saves: int = 2) -> int:
        return self._budget or saves * self._largest + _SLACK

    def attempt(self, size: int, urgent: bool = False, in_slot: bool = True) -> Callable[[], Lease | None]:
        limit = self.arena.capacity if urgent else self._limit(saves=1 if self._uses_slots else 2)

        def attempt() -> Lease | None:
            slot = self.slot_for(size) if in_slot else None
            return (slot and slot.try_lease(size, slot.capacity)) or self.arena.try_lease(size, limit)

        return attempt

    def share(
        self, holding: Holding, shared: SharedCopy | None, storages: list[torch.UntypedStorage]
    ) -> dict[int, int]:
        """The offsets of the storages that are in the arena already. If there are any, the rest has a lease."""
        if not (shared and shared.placement and (arena := shared.placement.lease.arena).share(shared.placement.lease)):
            return {}
        holding.leases.append(shared.placement.lease)
        # No waiting here: the memory to wait for might be the lease just shared.
        size = space_needed(shared.placement.missing(storages))
        if own := arena.try_lease(size, self._limit()):
            holding.leases.append(own)
            return shared.placement.index()
        self._release(holding)
        return {}

    def note(self, event: Event) -> None:
        with self.arena.changed:
            if isinstance(event, Released | Outcome):
                self.close(event.op)
                self.arena.changed.notify_all()  # it may have freed a slot
            elif isinstance(event, Consumed) and (holding := self._holdings.get(event.op)):
                holding.consumed = event.total
                self.arena.changed.notify_all()

    def close(self, op: int) -> None:
        if holding := self._holdings.pop(op, None):
            holding.ended = True
            self._release(holding)

    def _release(self, holding: Holding) -> None:
        while holding.leases:
            lease = holding.leases.pop()
            lease.arena.release(lease)

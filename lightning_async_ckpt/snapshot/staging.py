"""Place the storages of one save in the arena."""

from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from .._util.memory import without_collections
from .._util.torch_internals import storage_identity
from ..errors import CheckpointError
from . import devices
from .arena import Arena, Lease
from .copiers import Copy, Work, start_work
from .devices import Device
from .moves import Move
from .ownership import Regions
from .write_watch import WriteWatch

_ALIGNMENT = 64
_WORTH_DEFERRING = 16 << 10


def space_needed(storages: list[torch.UntypedStorage]) -> int:
    return sum((size := storage.nbytes()) + -size % _ALIGNMENT for storage in storages)


@dataclass(slots=True)
class Placement:
    """Where storages lie in a lease. It keeps them alive, so no other storage can take on their identities."""

    lease: Lease
    storages: list[torch.UntypedStorage]
    offsets: "array[int]"
    _index: dict[int, int] = field(default_factory=dict)

    def index(self) -> dict[int, int]:
        if not self._index:
            self._index = dict(zip(map(storage_identity, self.storages), self.offsets, strict=True))
        return self._index

    def missing(self, storages: list[torch.UntypedStorage]) -> list[torch.UntypedStorage]:
        index = self.index()
        return [storage for storage in storages if storage_identity(storage) not in index]


class Snapshot:
    @without_collections()
    def __init__(
        self,
        arena: Arena,
        lease: Lease,
        storages: list[torch.UntypedStorage],
        placed: dict[int, int],
        deferrable: Regions,
        may_clone: bool,
    ) -> None:
        """Start copying. `placed` gives the offsets of storages that an earlier snapshot holds unchanged."""
        self.offsets = array("q", bytes(8 * len(storages)))
        sizes, device_of = [storage.nbytes() for storage in storages], devices.platform.device_of
        groups: dict[tuple[bool, Device | None], list[int]] = defaultdict(list)
        for index, storage in enumerate(storages):
            if placed and (offset := placed.get(storage_identity(storage))) is not None:
                self.offsets[index] = offset
            else:
                is_deferred = sizes[index] >= _WORTH_DEFERRING and deferrable.covers(storage)
                groups[is_deferred, device_of(storage)].append(index)
        work: Work = defaultdict(lambda: ([], []))
        cursor, defers = lease.offset, False
        # What is copied in the call lies first, where the arena is warmed first.
        for is_deferred, device in sorted(groups, key=lambda group: (group[0], id(group[1]))):
            for index in groups[is_deferred, device]:
                self.offsets[index], size = cursor, sizes[index]
                if size:
                    work[device][is_deferred].append(Move(storages[index], 0, size, cursor))
                cursor += size + -size % _ALIGNMENT
            defers |= is_deferred
        self._copies: list[Copy] = start_work(arena, work, may_clone)
        self.in_background = defers or len(self._copies) > 1
        self._watch = WriteWatch(deferrable.tensors if defers else [])
        self._error: Exception | None = None

    def fence(self, on_host: bool = False) -> None:
        for copy in self._copies:
            copy.fence(on_host)
        self._watch.end()

    def finish(self) -> float:
        """Return once the arena holds the state as it was at the save call. Raises if that is not certain.

        The result is the seconds for which training's streams were held up.
        """
        stalled = 0.0
        for copy in self._copies:
            try:
                stalled += copy.finish()
            except Exception as error:
                self._error = error
        self._copies = []
        self._watch.end_after_current_call()
        if self._error:
            raise self._error
        if self._watch.saw_write:
            raise CheckpointError(
                "a tensor was changed in place, outside the optimizer step, before it had been copied. "
                "Set defer='none', or call the plugin's fence() before such a change."
            )
        return stalled


def fill_ring(storages: list[torch.UntypedStorage], ring: Lease, slot: int) -> Iterator[list[Move]]:
    """The moves that fill each slot of `ring` in turn, round and round, with the storages end to end."""
    moves: list[Move] = []
    position = 0
    for storage in storages:
        start, size = 0, storage.nbytes()
        while start < size:
            count = min(size - start, slot - position % slot)
            moves.append(Move(storage, start, count, ring.offset + position % ring.size))
            start, position = start + count, position + count
            if position % slot == 0:
                yield moves
                moves = []
    if moves:
        yield moves

"""Place the storages of one save in the arena."""

import threading
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from ..errors import CheckpointError
from ..torch_internals import storage_identity, write_count
from .arena import Arena, Lease
from .copiers import Copy, Move, start_copies
from .ownership import Regions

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
    def __init__(
        self,
        arena: Arena,
        lease: Lease,
        storages: list[torch.UntypedStorage],
        placed: dict[int, int],
        deferrable: Regions,
    ) -> None:
        """Start copying. `placed` gives the offsets of storages that an earlier snapshot holds unchanged."""
        self.offsets = array("q")
        now, later, cursor = [], [], lease.offset
        for storage in storages:
            if placed and (offset := placed.get(storage_identity(storage))) is not None:
                self.offsets.append(offset)
                continue
            self.offsets.append(cursor)
            size = storage.nbytes()
            if size >= _WORTH_DEFERRING and deferrable.covers(storage):
                later.append(Move(storage, 0, size, cursor))
            elif size:
                now.append(Move(storage, 0, size, cursor))
            cursor += size + -size % _ALIGNMENT
        self._copies: list[Copy] = start_copies(arena, now, later)
        self.in_background = bool(later) or len(self._copies) > 1
        self._watched = [(tensor, write_count(tensor)) for tensor in deferrable.tensors] if later else []
        self._lock = threading.Lock()
        self._error: Exception | None = None

    def fence(self) -> None:
        for copy in self._copies:
            copy.fence()
        self._check_untouched()

    def finish(self) -> None:
        """Return once the arena holds the state as it was at the save call. Raises if that is not certain."""
        try:
            for copy in self._copies:
                copy.finish()
        except Exception as error:
            self._error = error
        self._copies = []
        self._check_untouched()
        if self._error:
            raise self._error

    def _check_untouched(self) -> None:
        # Once only: after the fence, the tensors are free to change.
        with self._lock:
            if any(write_count(tensor) != count for tensor, count in self._watched):
                self._error = CheckpointError(
                    "a tensor was changed in place, outside the optimizer step, before it had been copied. "
                    "Set defer='none', or call the plugin's fence() before such a change."
                )
            self._watched = []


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

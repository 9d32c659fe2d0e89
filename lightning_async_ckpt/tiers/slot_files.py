"""An entry's file whose tensors stay where the training process has put them: in a slot, a file in the same tier.

In place of `NAME`, the entry holds `NAME.slot`, a hard link to the slot, and `NAME.map`. The map has the file's few
other bytes, and says where each piece lies. A slot with a second link is never written to (`snapshot/slots.py`).
"""

import os
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path

from zlib_ng.zlib_ng import crc32

from ..errors import CorruptCheckpointError, NotFoundError
from ..storage.base import Features, Pace, Part, Reader, Upload
from ..storage.local import LocalStore

SLOT, _MAP = ".slot", ".map"


class TierStore(LocalStore):
    """Opens an entry's files, of either kind."""

    def open(self, url: str) -> Reader:
        return SlotReader(url) if is_in_slot(url) else super().open(url)


def is_in_slot(path: str) -> bool:
    return not os.path.exists(path) and os.path.exists(path + _MAP)


class SlotReader(Reader):
    is_local = True

    def __init__(self, path: str) -> None:
        try:
            data = memoryview(Path(path + _MAP).read_bytes())
        except FileNotFoundError:
            raise NotFoundError(f"Checkpoint file not found: {path}") from None
        if len(data) < 16 or crc32(data[8:]) != int.from_bytes(data[:8], "little"):
            raise CorruptCheckpointError(f"{path}{_MAP} is corrupt: it does not match its checksum.")
        count = data[8:16].cast("q")[0]
        table, self._own = data[16 : 16 + 16 * count].cast("q"), data[16 + 16 * count :]
        self._sizes, self._places = table[::2], table[1::2]  # a negative place is the complement of one in the map
        self._ends = list(accumulate(self._sizes))
        self.url, self.size, self._slot = path, sum(self._sizes), LocalStore().open(path + SLOT)
        if any(
            place + size > self._slot.size for size, place in zip(self._sizes, self._places, strict=True) if place >= 0
        ):
            self.close()
            raise CorruptCheckpointError(f"{path}{SLOT} is truncated.")

    def pieces(self, offset: int, size: int) -> Iterator[memoryview | range]:
        """Of a range of the file: its bytes, or where they lie in the slot."""
        if offset + size > self.size:
            raise CorruptCheckpointError(f"{self.url} is truncated.")
        index = bisect_right(self._ends, offset)
        while size:
            place, left = self._places[index], self._ends[index] - offset
            start, count = max(place, ~place) + self._sizes[index] - left, min(size, left)
            yield self._own[start : start + count] if place < 0 else range(start, start + count)
            index, offset, size = index + 1, offset + count, size - count

    def read_into(self, offset: int, views: Sequence[memoryview]) -> None:
        for view in views:
            for piece in self.pieces(offset, len(view)):
                target, view, offset = view[: len(piece)], view[len(piece) :], offset + len(piece)
                if isinstance(piece, range):
                    self._slot.read_into(piece.start, [target])
                else:
                    target[:] = piece

    def close(self) -> None:
        self._slot.close()


class SlotStore(LocalStore):
    """Writes files whose parts are views of `memory`, the mapping of `slot`, without copying them."""

    def __init__(self, slot: str, memory: memoryview) -> None:
        super().__init__()
        self._slot, self._memory = slot, memory

    def begin(self, url: str, parts: int, features: Features, copying: bool = False) -> Upload:
        return _Adoption(url, self._slot, self._memory)


class _Adoption(Upload):
    def __init__(self, path: str, slot: str, memory: memoryview) -> None:
        self._path, self._slot, self._memory = path, slot, memory
        self._parts: dict[int, list[memoryview | range]] = {}

    def write(self, part: Part, pace: Pace) -> None:
        import numpy  # which can tell a view's address

        def address(view: memoryview) -> int:
            return numpy.frombuffer(view, "u1").ctypes.data

        first, mapping = address(self._memory), self._memory.obj
        self._parts[part.number] = [
            range(start := address(view) - first, start + len(view)) if view.obj is mapping else view
            for view in filter(None, part.views)
        ]
        pace(part.size)

    def commit(self) -> None:
        table, own = array("q"), bytearray()
        for piece in (piece for number in sorted(self._parts) for piece in self._parts[number]):
            table.extend((len(piece), piece.start if isinstance(piece, range) else ~len(own)))
            own += b"" if isinstance(piece, range) else piece
        body = array("q", [len(table) // 2]).tobytes() + table.tobytes() + own
        LocalStore().put(self._path + _MAP, crc32(body).to_bytes(8, "little") + body)
        os.link(self._slot, self._path + SLOT)

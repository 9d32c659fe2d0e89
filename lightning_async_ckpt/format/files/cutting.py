"""Cut files into parts, without putting them together first."""

from collections.abc import Callable, Iterable, Iterator

from zlib_ng.zlib_ng import crc32, crc32_combine

from ...storage.base import Part
from .layout import Layout

ReadRecord = Callable[[int, int, int], memoryview]
"""Given a record's index, an offset in it and a limit, return at least one and at most that many of its bytes."""


def cut(layouts: Iterable[Layout], read: ReadRecord, part_size: int) -> Iterator[Part]:
    """The parts of `layouts`, end to end. Data is read once, for the record's CRC and the part's alike."""
    # R2 rejects uneven parts, so only the last one may be short.
    cutter = _Cutter(part_size)
    record = 0
    for layout in layouts:
        walker = layout.walk()
        for item in walker:
            if isinstance(item, int):
                crc = done = 0
                while done < item:
                    view = read(record, done, min(item - done, cutter.room))
                    view_crc = crc32(view)
                    crc, done = crc32_combine(crc, view_crc, len(view)), done + len(view)
                    yield from cutter.add(view, view_crc)
                record += 1
                item = walker.send(crc)
            assert isinstance(item, bytes)
            structure = memoryview(item)
            while structure:
                view, structure = structure[: cutter.room], structure[cutter.room :]
                yield from cutter.add(view, crc32(view))
    if cutter.views or not cutter.count:  # an empty file has one part
        yield cutter.cut()


class _Cutter:
    def __init__(self, part_size: int) -> None:
        self._part_size = self.room = part_size
        self.count = self._crc = 0
        self.views: list[memoryview] = []

    def add(self, view: memoryview, crc: int) -> tuple[Part, ...]:
        self.views.append(view)
        self._crc = crc32_combine(self._crc, crc, len(view))
        self.room -= len(view)
        return () if self.room else (self.cut(),)

    def cut(self) -> Part:
        part = Part(self.count + 1, self.count * self._part_size, self._part_size - self.room, self._crc, self.views)
        self.count, self._crc, self.room, self.views = part.number, 0, self._part_size, []
        return part

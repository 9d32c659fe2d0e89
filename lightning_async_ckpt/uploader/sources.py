"""Where the uploader finds the bytes of a save."""

import mmap
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

from ..errors import CheckpointError
from ..format.files.cutting import ReadRecord, cut
from ..format.files.layout import PlainBytes
from ..storage.base import Part
from ..storage.retry import Retry
from ..tiers.slot_files import SLOT, SlotReader, is_in_slot
from .finite import checking
from .messages import Feed, File


@dataclass(frozen=True, slots=True)
class Content:
    """One file to send."""

    name: str
    size: int
    cut: Callable[[int, Retry], Iterator[Part]]  # given a part size
    ring: "Ring | None" = None  # if set, the bytes can be read only once


def in_arena(files: Sequence[File], arena: memoryview, offsets: Sequence[int]) -> list[Content]:
    def content(file: File, first_record: int) -> Content:
        def read(record: int, offset: int, limit: int) -> memoryview:
            start = offsets[first_record + record] + offset
            return arena[start : start + limit]

        return Content(file.name, _size(file), lambda part_size, retry: _cut(file, read, part_size))

    contents, records = [], 0
    for file in files:
        contents.append(content(file, records))
        records += sum(len(layout.records) for layout in file.layouts)
    return contents


def in_ring(files: Sequence[File], ring: "Ring") -> list[Content]:
    def content(file: File) -> Content:
        return Content(file.name, _size(file), lambda part_size, retry: _cut(file, ring.reader(retry), part_size), ring)

    return [content(file) for file in files]


def _cut(file: File, read: ReadRecord, part_size: int) -> Iterator[Part]:
    return cut(file.layouts, checking(read, file.finite), part_size)


def mapped(path: str) -> memoryview:
    with open(path, "rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) if os.path.getsize(path) else b"")


def on_disk(name: str, path: str) -> Content:
    if not is_in_slot(path):
        return in_memory(name, mapped(path))
    with closing(SlotReader(path)) as reader:
        slot = mapped(path + SLOT)
        views = [slot[p.start : p.stop] if isinstance(p, range) else p for p in reader.pieces(0, reader.size)]

    def read(record: int, offset: int, limit: int) -> memoryview:
        return views[record][offset : offset + limit]

    layout = PlainBytes(tuple(map(len, views)))
    return Content(name, reader.size, lambda part_size, retry: cut([layout], read, part_size))


def in_memory(name: str, data: memoryview) -> Content:
    return in_arena([File(name, (PlainBytes((len(data),)),))], data, [0])[0]


def _size(file: File) -> int:
    return sum(layout.size() for layout in file.layouts)


class Ring:
    """The bytes of a save that is larger than the arena, in order, as the trainer feeds them."""

    def __init__(self, arena: memoryview, size: int, release: Callable[[int], None]) -> None:
        self.size = size
        self.position = 0
        self._release = release
        self._ends: deque[tuple[int, int]] = deque()  # of the parts that hold memory, by number
        self._sent: set[int] = set()
        self._lock = threading.Lock()
        self._arena = arena
        self._feeds: queue.SimpleQueue[Feed | None] = queue.SimpleQueue()
        self._current = arena[:0]

    def feed(self, feed: Feed | None) -> None:
        """None says that the trainer has gone."""
        self._feeds.put(feed)

    def tracking(self, parts: Iterator[Part]) -> Iterator[Part]:
        for part in parts:
            self._ends.append((part.number, self.position))
            yield part

    def part_is_sent(self, number: int) -> None:
        with self._lock:
            self._sent.add(number)
            while self._ends and self._ends[0][0] in self._sent:
                sent, end = self._ends.popleft()
                self._sent.remove(sent)  # the next file counts its parts from 1 again
                self._release(end)

    def reader(self, retry: Retry) -> ReadRecord:
        def read(record: int, offset: int, limit: int) -> memoryview:
            while not self._current:
                retry.check()
                try:
                    feed = self._feeds.get(timeout=0.1)
                except queue.Empty:
                    continue
                if feed is None:
                    raise CheckpointError("the training process ended in the middle of the save.")
                self._current = self._arena[feed.offset : feed.offset + feed.size]
            view, self._current = self._current[:limit], self._current[limit:]
            self.position += len(view)
            return view

        return read

"""A file that is in memory already."""

from collections.abc import Sequence

from .base import Reader


class MemoryReader(Reader):
    is_local = True

    def __init__(self, url: str, data: memoryview) -> None:
        self.url, self.size, self._data = url, len(data), data

    def read_into(self, offset: int, views: Sequence[memoryview]) -> None:
        for view in views:
            view[:] = self._data[offset : offset + len(view)]
            offset += len(view)

"""A range of a file, read as a file."""

from collections.abc import Sequence

from ..errors import CorruptCheckpointError
from .base import Reader


class Window(Reader):
    def __init__(self, file: Reader, offset: int, size: int) -> None:
        if not 0 <= offset <= offset + size <= file.size:
            raise CorruptCheckpointError(f"{file.url} is truncated: its metadata points past its end.")
        self.url, self.size, self._file, self._offset = file.url, size, file, offset

    def read_into(self, offset: int, views: Sequence[memoryview]) -> None:
        self._file.read_into(self._offset + offset, views)

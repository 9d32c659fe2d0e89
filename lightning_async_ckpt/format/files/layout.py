"""The interface of a file layout, and the simplest one."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sized
from dataclasses import dataclass

Walk = Generator[bytes | int, int | None, None]


class Layout(ABC):
    """Lays a file over `records`, runs of bytes that live elsewhere, such as tensors in shared memory."""

    records: Sized

    @abstractmethod
    def walk(self) -> Walk:
        """Yield the file in order: its own structure as bytes, and each record as its size.

        After a size, send back the CRC32 of that record. The answer is the structure that follows it, if only `b""`.
        """

    def stamped(self, comment: bytes) -> "Layout":
        """With a comment that stock readers ignore, if the format has a place for one."""
        return self

    def size(self) -> int:
        walker = self.walk()
        total = 0
        for item in walker:
            if isinstance(item, int):
                total += item + len(walker.send(0))  # type: ignore[arg-type]
            else:
                total += len(item)
        return total


@dataclass(frozen=True, slots=True)
class PlainBytes(Layout):
    records: tuple[int, ...]  # their sizes

    def walk(self) -> Walk:
        for size in self.records:
            yield size
            yield b""

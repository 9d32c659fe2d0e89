"""Request bodies that are read straight from memory views."""

import base64
import hashlib
import io
import time
from collections import deque
from collections.abc import Callable, Iterable

from .base import Pace, Part, Upload

_LARGEST_SEND = 2 << 20
_QUICK_SEND = 0.25  # seconds; a socket's timeout covers one whole send


def md5(views: Iterable[memoryview | bytes]) -> bytes:
    digest = hashlib.md5(usedforsecurity=False)
    for view in views:
        digest.update(view)
    return digest.digest()


def md5_text(views: Iterable[memoryview | bytes]) -> str:
    return base64.b64encode(md5(views)).decode()


class Body:
    """A file-like view of a part. `read` hands out slices of the arena, so only the kernel copies."""

    def __init__(self, part: Part, pace: Pace) -> None:
        self._part, self._pace = part, pace
        self.seek(0)

    def __len__(self) -> int:
        return self._part.size

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> None:
        if (offset, whence) != (0, io.SEEK_SET):
            raise io.UnsupportedOperation("a part can only be rewound")
        self._views, self._position = deque(filter(None, self._part.views)), 0
        self._stride, self._read_at = 0, -_QUICK_SEND

    def read(self, size: int = -1) -> memoryview | bytes:
        """Its callers only send what they get, so on a fast link it returns far more than the `size` asked for."""
        now = time.monotonic()
        self._stride = min(2 * self._stride, _LARGEST_SEND) if now - self._read_at < _QUICK_SEND else max(size, 1)
        self._read_at = now
        pieces: list[memoryview] = []
        gathered = 0
        # Small records are joined, since a packet for each would be far slower. Large ones go as they are.
        while self._views and (size < 0 or not pieces or gathered + len(self._views[0]) <= size):
            view = self._views.popleft()
            if size >= 0 and len(view) > self._stride:
                self._views.appendleft(view[self._stride :])
                view = view[: self._stride]
            pieces.append(view)
            gathered += len(view)
        chunk = pieces[0] if len(pieces) == 1 else b"".join(pieces)
        self._position += len(chunk)
        if chunk:  # a cancellation after the last byte would let the abort overtake a part that the store is writing
            self._pace(len(chunk))
        return chunk


class SingleUpload(Upload):
    """A file of one part, which `send` stores in one request at the commit."""

    def __init__(self, send: Callable[[Part, Pace], object]) -> None:
        self._send = send

    def write(self, part: Part, pace: Pace) -> None:
        # A copy, since a streaming save reuses the memory once this returns.
        self._part = Part(1, 0, part.size, part.crc, [memoryview(b"".join(part.views))])
        self._pace = pace

    def commit(self) -> None:
        self._send(self._part, self._pace)

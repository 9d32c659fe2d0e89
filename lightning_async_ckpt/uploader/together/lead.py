"""Rank 0's side: ask the other nodes for parts of a file, and send the rest."""

import queue
import socket
import threading
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

from ...format.files.layout import Layout
from ...storage.base import Part, Upload
from ...storage.retry import Retry
from ..messages import Helpers
from . import wire
from .shares import OWN, Shares

_TICK, _LATE_TICK = 0.05, 1.0


class _File:
    """The bytes of a file that has been cut, and where its records lie in the parts."""

    def __init__(self, parts: Sequence[Part], layouts: Iterable[Layout]) -> None:
        self._views = [view for part in parts for view in part.views]
        self._starts = [0, *accumulate(map(len, self._views))]
        self._spans: dict[int, list[tuple[str, int, int, int]]] = defaultdict(list)  # name, offset in it, start, end
        for start, size in _records(layouts):
            name = wire.name_of(size, lambda offset, count: self.read(start + offset, count))  # noqa: B023
            for part in parts[start // parts[0].size : (start + size - 1) // parts[0].size + 1]:
                first = max(start, part.offset)
                self._spans[part.number].append(
                    (name, first - start, first, min(start + size, part.offset + part.size))
                )

    def read(self, start: int, size: int) -> Iterator[memoryview]:
        index, end = bisect_right(self._starts, start) - 1, start + size
        while (at := self._starts[index]) < end:
            yield self._views[index][max(0, start - at) : end - at]
            index += 1

    def pieces(self, part: Part, held: set[str]) -> list[tuple[str | None, int, int]]:
        """As (record, offset, size). Those with no record must go with the request; their offset is in the file."""
        pieces: list[tuple[str | None, int, int]] = []
        position = part.offset
        for name, offset, start, end in self._spans.get(part.number, ()):
            if name in held:
                pieces += [(None, position, start - position), (name, offset, end - start)]
                position = end
        return [*pieces, (None, position, part.offset + part.size - position)]

    def is_worth_lending(self, part: Part, held: set[str]) -> bool:
        return sum(size for name, _, size in self.pieces(part, held) if name is None) <= part.size // 4


def _records(layouts: Iterable[Layout]) -> Iterator[tuple[int, int]]:
    position = 0
    for layout in layouts:
        walker = layout.walk()
        for item in walker:
            if isinstance(item, int):
                if item >= wire.SMALLEST_RECORD:
                    yield position, item
                position, item = position + item, walker.send(0)
            assert isinstance(item, bytes)
            position += len(item)


@dataclass(frozen=True, slots=True)
class Sender:
    """How this node works on an upload."""

    send: Callable[[Part], None]
    start: Callable[[Callable[[], None]], None]  # a thread
    on_progress: Callable[[int], None]  # with the bytes that helpers have sent; it blocks while a hurried save runs
    retry: Retry
    concurrency: int


class Lead:
    """Only the thread that calls `send` touches the shares and accepts parts. The others hand it their results."""

    def __init__(
        self, helpers: Helpers, layouts: Iterable[Layout], parts: Sequence[Part], digests: Mapping[int, bytes]
    ) -> None:
        self._helpers, self._parts, self._digests, self._file = helpers, parts, digests, _File(parts, layouts)
        self._results: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._held: dict[int, set[str]] = {}
        self._connections: dict[int, socket.socket] = {}  # by the part that each has asked for
        self._is_over = threading.Event()

    def send(self, numbers: Iterable[int], upload: Upload, sender: Sender) -> list[Part]:
        """Store these parts. Returns those that this node has sent after a helper had been asked to."""
        self._upload, self._sender = upload, sender
        self._shares = shares = Shares(numbers, len(self._helpers.nodes), sender.concurrency)
        own_threads: list[threading.Event] = []
        try:
            for helper in range(1, len(self._helpers.nodes) + 1):
                sender.start(partial(self._ask_for_offer, helper))
            while not shares.is_complete:
                sender.on_progress(0)
                sender.retry.check()
                for node, number in shares.start(time.monotonic()):
                    if node == OWN:
                        self._hang_up(number)
                        sender.start(partial(self._send_own, self._parts[number - 1], ended := threading.Event()))
                        own_threads.append(ended)
                    else:
                        sender.start(partial(self._ask_for_part, node, self._parts[number - 1]))
                with suppress(queue.Empty):
                    self._results.get(timeout=_TICK)()
        except Exception:
            sender.retry.cancel()
            raise
        finally:
            self._is_over.set()
            for number in list(self._connections):
                self._hang_up(number)
            for ended in own_threads:
                ended.wait()
        return [self._parts[number - 1] for number in sorted(shares.contested)]

    def _send_own(self, part: Part, ended: threading.Event) -> None:
        try:
            self._sender.send(part)
            self._results.put(partial(self._shares.finish, OWN, part.number, time.monotonic()))
        except Exception as error:
            self._results.put(partial(_throw, error))
        finally:
            ended.set()

    @contextmanager
    def _request(self, helper: int, **note: Any) -> Iterator[socket.socket]:
        node = self._helpers.nodes[helper - 1]
        with socket.create_connection((node.address, node.port), wire.PATIENCE_SECONDS) as connection:
            connection.settimeout(None if "part" in note else 2 * wire.PATIENCE_SECONDS)
            connection.sendall(node.key)
            wire.send(connection, note | {"snapshot": self._helpers.snapshot})
            yield connection

    def _ask_for_offer(self, helper: int) -> None:
        """A helper that is late is not waited for, but may still join a long upload."""
        deadline = time.monotonic() + wire.PATIENCE_SECONDS
        while (held := self._records_of(helper)) is None:
            if is_late := time.monotonic() > deadline:
                self._results.put(partial(self._shares.offer, helper, ()))
            if self._is_over.wait(_LATE_TICK if is_late else _TICK):
                return
        self._held[helper] = held
        numbers = [part.number for part in self._parts if self._file.is_worth_lending(part, held)]
        self._results.put(partial(self._shares.offer, helper, numbers))

    def _records_of(self, helper: int) -> set[str] | None:
        """None until it has the snapshot. It listens only once it has its first."""
        with suppress(OSError, ValueError), self._request(helper) as connection:
            return None if (names := wire.receive(connection)) is None else set(names)
        return None

    def _ask_for_part(self, helper: int, part: Part) -> None:
        pieces, receipt = self._file.pieces(part, self._held[helper]), None
        note = {"part": part.number, "offset": part.offset, "digest": self._digests[part.number].hex()}
        try:
            with self._request(helper, upload=self._upload.invitation(), pieces=pieces, **note) as connection:
                self._connections[part.number] = connection
                for name, offset, size in pieces:
                    for view in self._file.read(offset, size) if name is None else ():
                        connection.sendall(view)
                receipt = wire.receive(connection)
        except (OSError, ValueError):
            self._results.put(partial(self._shares.offer, helper, ()))
        self._connections.pop(part.number, None)
        self._results.put(partial(self._settle, helper, part, receipt))

    def _settle(self, helper: int, part: Part, receipt: str | None) -> None:
        if receipt is None:
            self._shares.give_back(helper, part.number)
        elif self._shares.finish(helper, part.number, time.monotonic()):
            self._upload.accept(part, receipt)
            self._sender.on_progress(part.size)

    def _hang_up(self, number: int) -> None:
        """At which the helper breaks off its request to the store."""
        if connection := self._connections.pop(number, None):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


def _throw(error: Exception) -> None:
    raise error

"""Another node's side: put parts of rank 0's file together from this node's tensors, and send those that match."""

import secrets
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from zlib_ng.zlib_ng import crc32

from ...errors import CancelledError, CheckpointError
from ...storage.base import Part
from ...storage.parts import digest
from ...storage.retry import Retry
from ..messages import SNAPSHOTS_LENT, Lend, Node
from . import wire

_SILENCE_SECONDS = 60.0


class Helper:
    """Nothing waits for it, and it reports no failure: rank 0 sends what it does not."""

    def __init__(
        self, arena: memoryview, start: Callable[[Callable[[], None]], None], delay: Callable[[int], float]
    ) -> None:
        self._arena, self._start, self._delay = arena, start, delay
        self._snapshots: dict[int, tuple[Lend, dict[str, memoryview]]] = {}
        self._changed = threading.Condition()
        self._node: Node | None = None
        self._listener: socket.socket | None = None

    def lend(self, lend: Lend) -> None:
        records = [self._arena[offset : offset + size] for offset, size in zip(lend.offsets, lend.sizes, strict=True)]
        named = {wire.name_of(len(record), partial(_read, record)): record for record in records}
        with self._changed:
            if lend.node != self._node:
                self._snapshots = {}
                with suppress(OSError):
                    self._listen(lend.node)
            self._snapshots[lend.snapshot] = (lend, named)
            self._snapshots = dict(sorted(self._snapshots.items())[-SNAPSHOTS_LENT:])
            self._changed.notify_all()

    def _listen(self, node: Node) -> None:
        if self._listener:  # an earlier run's
            with suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)
        self._listener = listener = node.bind()
        listener.listen(socket.SOMAXCONN)
        self._node = node

        def accept() -> None:
            with listener, suppress(OSError, RuntimeError):
                while True:
                    self._start(partial(self._answer, listener.accept()[0], node.key))

        threading.Thread(target=accept, daemon=True).start()

    def _answer(self, connection: socket.socket, key: bytes) -> None:
        with connection, suppress(OSError, CheckpointError):
            connection.settimeout(_SILENCE_SECONDS)
            if not secrets.compare_digest(wire.receive_bytes(connection, len(key)), key):
                return
            note = wire.receive(connection)
            with self._changed:
                has_come = self._changed.wait_for(
                    lambda: max(self._snapshots, default=0) >= note["snapshot"], wire.PATIENCE_SECONDS
                )
                lend, records = self._snapshots.get(note["snapshot"], (None, {}))
            if "part" not in note:
                wire.send(connection, list(records) if has_come else None)
            elif lend:
                wire.send(connection, self._send_part(connection, note, lend, records))

    def _send_part(
        self, connection: socket.socket, note: Any, lend: Lend, records: dict[str, memoryview]
    ) -> str | None:
        # A copy, so that what is sent is what was checked, even if the arena is given to another snapshot meanwhile.
        data = b"".join(
            records[name][offset : offset + size] if name else wire.receive_bytes(connection, size)
            for name, offset, size in note["pieces"]
        )
        part = Part(note["part"], note["offset"], len(data), crc32(data), [memoryview(data)])
        if digest(part).hex() != note["digest"]:
            return None
        hang_up = select.poll()
        hang_up.register(connection, select.POLLIN)

        def pace(size: int) -> None:
            time.sleep(max(0.0, self._delay(size)))
            if hang_up.poll(0):
                raise CancelledError("rank 0 no longer wants the part.")

        return lend.spec.open().with_retry(Retry(wire.PATIENCE_SECONDS)).write_invited(note["upload"], part, pace)


def _read(record: memoryview, offset: int, size: int) -> list[memoryview]:
    return [record[offset : offset + size]]

"""Requests between the ranks' background threads, which training never waits for.

Each has a TCP connection of its own, so one that stalls or breaks costs no other. In a gloo group, one timeout closes
every connection for good.
"""

import json
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

from .._util.network import reachable_address
from .._util.threads import be_nice
from ..errors import CheckpointError

Note = dict[str, Any]
PATIENCE_SECONDS = 60.0  # without a single byte
_CONNECT_SECONDS = 10.0
_NOTE_SIZE = 4096
_KEY_SIZE = 32


class PeerLostError(CheckpointError):
    """Another rank has died, or does not answer."""


class Link:
    """Make it on every rank. `serve` gets each request in a thread of low priority, and sends the reply."""

    def __init__(self, serve: Callable[[Note, socket.socket], None]) -> None:
        self.rank, self.is_closed, self._serve = dist.get_rank(), False, serve
        self._key = secrets.token_bytes(_KEY_SIZE)  # only the job's ranks learn it, and only they are served
        self._connections: set[socket.socket] = set()
        self._threads: set[threading.Thread] = set()
        address, port = reachable_address(), 0
        self._listener: socket.socket | None = None
        with suppress(OSError):  # the others will say that they cannot reach this rank, and training goes on
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            self._listener = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
            port = self._listener.getsockname()[1]
        self._ranks: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(self._ranks, (address, port, self._key))
        if self._listener:
            self._start(self._accept, self._listener)

    @contextmanager
    def request(self, rank: int, **note: Any) -> Iterator[socket.socket]:
        """Gives the connection to read the reply from. Raises PeerLostError."""
        address, port, key = self._ranks[rank]
        try:
            with self._using(socket.create_connection((address, port), _CONNECT_SECONDS)) as connection:
                connection.sendall(key + json.dumps(note | {"from": self.rank}).encode().ljust(_NOTE_SIZE))
                yield connection
        except OSError as error:
            raise PeerLostError(
                f"rank {rank} does not answer at {address}, port {port} ({error}). If that is the wrong network, "
                "name the right interface in GLOO_SOCKET_IFNAME."
            ) from None

    @contextmanager
    def _using(self, connection: socket.socket) -> Iterator[socket.socket]:
        self._connections.add(connection)
        try:
            if self.is_closed:
                raise ConnectionAbortedError("this rank is ending")
            connection.settimeout(PATIENCE_SECONDS)
            yield connection
        finally:
            self._connections.discard(connection)
            _hang_up(connection)
            connection.close()

    def _start(self, work: Callable[[socket.socket], None], connection: socket.socket) -> None:
        thread = threading.Thread(target=work, args=(connection,), daemon=True, name="async-ckpt-peers")
        thread.start()
        self._threads = {thread, *filter(threading.Thread.is_alive, self._threads)}

    def _accept(self, listener: socket.socket) -> None:
        be_nice()  # not idle-class: such a thread could keep the GIL for long while it waits for a core
        with listener:
            listener.settimeout(1.0)  # only on Linux does `close` wake this thread
            while not self.is_closed:
                try:
                    self._start(self._answer, listener.accept()[0])
                except (OSError, RuntimeError):  # also for lack of descriptors or threads, which passes
                    time.sleep(0.01)

    def _answer(self, connection: socket.socket) -> None:
        with suppress(OSError), self._using(connection):
            if secrets.compare_digest(receive(connection, _KEY_SIZE), self._key):
                self._serve(json.loads(receive(connection, _NOTE_SIZE)), connection)

    def close(self) -> None:
        """It needs no other rank."""
        self.is_closed = True
        for connection in filter(None, (self._listener, *self._connections)):
            _hang_up(connection)
        deadline = time.monotonic() + 2  # one may be stuck on its disk
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))


def receive_into(connection: socket.socket, view: memoryview) -> None:
    while len(view):
        if not (count := connection.recv_into(view)):
            raise ConnectionResetError("its reply broke off")
        view = view[count:]


def receive(connection: socket.socket, size: int) -> bytes:
    receive_into(connection, view := memoryview(bytearray(size)))
    return bytes(view)


def _hang_up(connection: socket.socket) -> None:
    """Unlike `close`, this wakes a thread that waits on it, and holds for the copies that forked workers have."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)

"""What rank 0's uploader and a helper's say to each other, on one TCP connection for each request."""

import json
import socket
from collections.abc import Callable, Iterable
from typing import Any

from xxhash import xxh3_64

SMALLEST_RECORD = 16 << 10  # a smaller one travels with the request
PATIENCE_SECONDS = 5.0  # for a helper's snapshot, and for its store
_SAMPLE = 64


def name_of(size: int, read: Callable[[int, int], Iterable[memoryview]]) -> str:
    """Finds a tensor on another node by samples of its bytes. Only a part's digest proves that they are the same."""
    hasher = xxh3_64(seed=size)
    for start in range(0, size - _SAMPLE, max(size // 256, min(size // 4, 64 << 10))):
        for view in read(start, _SAMPLE):
            hasher.update(view)
    return hasher.hexdigest()


def send(connection: socket.socket, note: Any) -> None:
    text = json.dumps(note).encode()
    connection.sendall(len(text).to_bytes(4, "big") + text)


def receive(connection: socket.socket) -> Any:
    return json.loads(receive_bytes(connection, int.from_bytes(receive_bytes(connection, 4), "big")))


def receive_bytes(connection: socket.socket, size: int) -> bytearray:
    rest = memoryview(data := bytearray(size))
    while rest:
        if not (count := connection.recv_into(rest)):
            raise ConnectionResetError("the other node has hung up")
        rest = rest[count:]
    return data

"""A TCP relay that caps each connection, and all of them together. It runs as a process of its own."""

import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

from . import ROOT
from .servers import Server

_CHUNK = 256 << 10


class _Cap:
    def __init__(self, rate):
        self._rate, self._free_at, self._lock = rate, 0.0, threading.Lock()

    def delay(self, size):
        if not self._rate:
            return 0.0
        with self._lock:
            now = time.monotonic()
            self._free_at = max(self._free_at, now - 0.02) + size / self._rate
            return self._free_at - now


def _pump(source, target, caps):
    buffer = memoryview(bytearray(_CHUNK))
    with suppress(OSError):
        while size := source.recv_into(buffer):
            time.sleep(max(0.0, *(cap.delay(size) for cap in caps)))
            target.sendall(buffer[:size])
    for end in (source, target):
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


def _relay(port, per_connection, total):
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    print(listener.getsockname()[1], flush=True)
    up, down = _Cap(total), _Cap(total)
    while True:
        client, _ = listener.accept()
        server = socket.create_connection(("127.0.0.1", port))
        for source, target, shared in ((client, server, up), (server, client, down)):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=_pump, args=(source, target, (shared, _Cap(per_connection))), daemon=True).start()


@contextmanager
def slow_link(server, per_connection=0, total=0):
    """Rates are bytes a second; 0 is no cap. Yields the server as seen through the link."""
    port = urlsplit(server.endpoint).port
    command = [sys.executable, "-m", __name__, str(port), str(per_connection), str(total)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as process:
        try:
            yield Server(f"http://127.0.0.1:{int(process.stdout.readline())}", process.pid)
        finally:
            process.kill()


if __name__ == "__main__":
    _relay(int(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3]))

"""A small process that ends its rank at `grace` when C code holds the GIL, so that no thread of the rank can.

Descriptor 0 brings lines of JSON from the rank. Descriptor 1 is the socket that the rank's signals are written to: one
that lies there unread has found the rank stuck. It runs as a script, with the standard library only.
"""

import json
import math
import os
import select
import signal
import socket
import time
from contextlib import suppress
from typing import Any

_HEAD_START_SECONDS = 2.0  # for the rank's own thread


def _say(text: str) -> None:
    with suppress(OSError):
        os.write(2, f"{text}\n".encode())


def _unread(signals: socket.socket, wanted: list[int]) -> list[int]:
    with suppress(BlockingIOError):
        return [number for number in signals.recv(4096, socket.MSG_PEEK | socket.MSG_DONTWAIT) if number in wanted]
    return []


def main() -> None:
    rank, signals = os.getppid(), socket.socket(fileno=1)
    facts: dict[str, Any] = {"signals": [], "grace": math.inf, "deadline": math.inf}
    received, unread_since = b"", math.inf
    reported: list[int] = []
    while os.getppid() == rank:
        if select.select([0], [], [], 0.25)[0]:
            if not (more := os.read(0, 1 << 16)):
                return
            *lines, received = (received + more).split(b"\n")
            facts = json.loads(lines[-1]) if lines else facts
        now, unread = time.monotonic(), _unread(signals, facts["signals"])
        unread_since, reported = (min(unread_since, now), reported) if unread else (math.inf, [])
        if not reported and now > unread_since + _HEAD_START_SECONDS:
            reported = unread
            _say(f"Received {signal.Signals(unread[0]).name}, but C code holds the GIL. The step is saved if it ends.")
        is_second_ctrl_c = 0 < reported.count(signal.SIGINT) < unread.count(signal.SIGINT)
        if is_second_ctrl_c or now > min(facts["deadline"], unread_since + facts["grace"]) + _HEAD_START_SECONDS:
            _say(f"Killing process {rank}, which is stuck after a notice. {facts['outlook']}")
            os.kill(rank, signal.SIGKILL)
            return


if __name__ == "__main__":
    main()

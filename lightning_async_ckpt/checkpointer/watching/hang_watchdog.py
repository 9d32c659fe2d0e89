"""A small process that acts on a hang in which C code holds the GIL, so that no thread of the rank can.

Each line on descriptor 0 shows that the rank's threads run. It gives the seconds without another line after which the
rank is to print its stacks, and those after which it is killed. It runs as a script, with the standard library only.
"""

import math
import os
import select
import signal
import sys
import time
from contextlib import suppress

SHOW_STACKS = signal.SIGURG  # which a process ignores once it has no handler for it
_TICK_SECONDS = 0.5


def _say(text: str) -> None:
    with suppress(OSError):
        os.write(2, f"{text}\n".encode())


def main(process: int, rank: str) -> None:
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # C libraries leave their sockets open for a child
    silence, show_after, kill_after = 0.0, math.inf, math.inf  # in ticks, so that a suspended job has not hung
    while os.getppid() == process:
        if select.select([0], [], [], _TICK_SECONDS)[0]:
            if not (lines := os.read(0, 1 << 16).splitlines()):
                return
            silence, (show_after, kill_after) = 0.0, map(float, lines[-1].split())
            continue
        silence += _TICK_SECONDS
        if silence >= min(show_after, kill_after):
            show_after = math.inf
            _say(f"Rank {rank} seems to hang in C code that holds the GIL. Its threads stand here:")
            os.kill(process, SHOW_STACKS)
            time.sleep(_TICK_SECONDS)
        if silence >= kill_after and os.getppid() == process:
            _say(f"Killing rank {rank}, since hang_timeout has passed. Its uploader still stores what it was given.")
            os.kill(process, signal.SIGKILL)
            return


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])

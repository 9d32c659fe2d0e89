import os
import sys
from contextlib import suppress


def be_nice() -> None:
    """Lower this thread's priority for good. The threads that it starts inherit it."""
    if sys.platform == "linux":  # elsewhere it would be the whole process's
        with suppress(OSError):
            os.nice(10)
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # its waking interrupts no other thread

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@contextmanager
def helped_by(count: int, work: Callable[[], object]) -> Iterator[None]:
    """Up to `count` threads do `work` beside the block. None outlasts it, whatever ends it."""
    helpers = []
    try:
        with suppress(RuntimeError):  # Python is exiting
            for _ in range(count):
                (helper := threading.Thread(target=work, daemon=True)).start()
                helpers.append(helper)
        yield
    finally:
        for helper in helpers:
            helper.join()


def be_nice() -> None:
    """Lower this thread's priority for good. The threads that it starts inherit it."""
    if sys.platform == "linux":  # elsewhere it would be the whole process's
        with suppress(OSError):
            os.nice(10)
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # its waking interrupts no other thread

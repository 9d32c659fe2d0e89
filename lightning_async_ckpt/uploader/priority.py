"""Yield the CPU to training, but only while training runs.

Without privilege, a thread that has lowered its priority cannot raise it again. So each part is sent by a new thread,
which takes on the priority of that moment.
"""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from .._util.threads import be_nice


def _set_idle(thread_id: int, is_idle: bool) -> None:
    """Unlike a nice thread, an idle one gives up its core the moment that training wakes."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.sched_setscheduler(thread_id, os.SCHED_IDLE if is_idle else os.SCHED_OTHER, os.sched_param(0))


class Priority:
    def __init__(self, yields: bool = False) -> None:
        """Inside the training process it must not yield: it would keep the GIL while it waits for a core."""
        self._yields, self._training_runs = yields, True
        self._workers: set[int] = set()

    def set_training(self, runs: bool) -> None:
        self._training_runs = runs
        for worker in self._workers.copy():
            _set_idle(worker, runs)

    def start(self, work: Callable[[], None]) -> None:
        def run() -> None:
            if not self._yields:
                return work()
            self._workers.add(own := threading.get_native_id())
            try:
                _set_idle(own, self._training_runs)
                work()
            finally:
                self._workers.discard(own)

        threading.Thread(target=run, daemon=True).start()

    def lower_for_good(self) -> None:
        """For a thread that only keeps watch. New threads would inherit it."""
        if self._yields:
            be_nice()

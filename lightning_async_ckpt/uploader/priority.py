"""Yield the CPU to training, but only while training runs.

Without privilege, a thread's niceness can never be lowered again. So each part is sent by a new thread,
which takes on the priority of that moment.
"""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

NICENESS = 19


def step_aside() -> None:
    """Lower the calling thread's priority, for good."""
    if sys.platform == "linux":  # elsewhere it would be the whole process's
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), NICENESS)


class Priority:
    def __init__(self, training_runs: bool = False, owns_session: bool = False) -> None:
        self.training_runs = training_runs
        self._owns_session = owns_session
        self._session_yields = False

    def start(self, work: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            if self.training_runs:
                step_aside()
            work()

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        return thread

    def update_session(self) -> None:
        """Where Linux schedules by session, only that niceness counts. It refuses quick changes, so call it again."""
        if self._owns_session and (wanted := self.training_runs) != self._session_yields:
            with suppress(OSError):
                with open("/proc/self/autogroup", "w") as autogroup:
                    autogroup.write(str(NICENESS if wanted else 0))
                self._session_yields = wanted

"""Write a job's heartbeat from a thread, so that neither training nor an exit depends on the store."""

import threading
import time
from collections.abc import Callable

from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt.errors import redact
from lightning_async_ckpt.lineage import pulse
from lightning_async_ckpt.storage.base import Store

_LEAST_GAP_SECONDS = 2.0
LAST_WRITE_SECONDS = 3.0
_FAILURES_TO_MENTION = 3


class Heartbeat:
    """Until it is given a `name`, it says that a job is starting, and only if that takes long.

    Its thread calls `describe` for each write, and `after_write` after each one under that name but the last.
    """

    def __init__(
        self, store: Store, folder: str, describe: Callable[[], pulse.Pulse], after_write: Callable[[], None]
    ) -> None:
        self._store, self._folder, self._describe, self._after_write = store, folder, describe, after_write
        self.name = pulse.STARTING
        self._is_due, self._is_over = threading.Event(), threading.Event()
        self._has_said_starting = False
        self._failures = 0  # in a row
        self._asked_at: float | None = None
        self._thread = threading.Thread(target=self._run, daemon=True, name="async-ckpt-heartbeat")
        self._thread.start()

    def beat_soon(self) -> None:
        self._is_due.set()

    def stop(self, may_wait: bool) -> None:
        """It waits a moment for the last write, unless the store is known to be in trouble."""
        self._is_over.set()
        self._is_due.set()
        waited = time.monotonic() - (self._asked_at or time.monotonic())
        if may_wait and self._failures < 2 and self._thread is not threading.current_thread():
            self._thread.join(max(0.0, LAST_WRITE_SECONDS - waited))

    def _run(self) -> None:
        is_last = False
        while not is_last:
            self._is_due.wait(pulse.PERIOD / (4 if self._failures else 1))
            self._is_due.clear()
            is_last, self._asked_at = self._is_over.is_set(), time.monotonic()
            try:
                self._write(is_last)
                self._failures = 0
            except Exception as error:
                self._failures += 1
                if self._failures == _FAILURES_TO_MENTION:
                    log.warning(
                        "Cannot write the run's heartbeat, so `status` will call it silent: %s", redact(str(error))
                    )
            self._asked_at = None
            if self._is_over.wait(_LEAST_GAP_SECONDS):
                self._is_due.set()

    def _write(self, is_last: bool) -> None:
        name = self.name
        is_starting = name == pulse.STARTING
        if not (is_starting and is_last):
            self._has_said_starting |= is_starting
            self._store.put(pulse.url_of(self._folder, name), self._describe().encode())
        if self._has_said_starting and (is_last or not is_starting):
            self._store.delete([pulse.url_of(self._folder, pulse.STARTING)])
            self._has_said_starting = False
        if not (is_starting or is_last):
            self._after_write()

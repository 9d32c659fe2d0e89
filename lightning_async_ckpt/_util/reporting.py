"""The package's log, and the lines that keep a long wait from being silent."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ..errors import redact

log = logging.getLogger("lightning_async_ckpt")

FIRST_WORD_SECONDS = 20.0
REMINDER_SECONDS = 60.0


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm.auto import tqdm  # which the uploader has no use for

        with suppress(OSError, ValueError):  # stderr has been closed
            tqdm.write(self.format(record), file=sys.stderr)


def show_log() -> None:
    """Make the log visible by default, as Lightning does its own, unless the user has set it up."""
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    if not log.hasHandlers():
        handler = _AboveProgressBars()
        handler.addFilter(lambda record: not logging.getLogger().handlers)  # the script may add its own later
        log.addHandler(handler)


@contextmanager
def repeating(action: Callable[[], object], first: float, period: float) -> Iterator[None]:
    """Run `action` in a thread after `first` seconds of the block, and every `period` from then on."""
    ended = threading.Event()

    def repeat() -> None:
        pause = first
        while not ended.wait(pause):
            action()
            pause = period

    thread = threading.Thread(target=repeat, daemon=True)
    with suppress(RuntimeError):  # Python 3.12 starts no thread in an exit handler
        thread.start()
    try:
        yield
    finally:
        ended.set()
        if thread.ident:
            thread.join()


@contextmanager
def waiting_for(describe: Callable[[], str]) -> Iterator[None]:
    """If the block takes long, say what it waits for."""
    started = time.monotonic()

    def say() -> None:
        log.warning("Waiting for %s (%.0f s so far).", redact(describe()), time.monotonic() - started)

    with repeating(say, FIRST_WORD_SECONDS, REMINDER_SECONDS):
        yield

"""The package's log, and the progress bar of a wait."""

import logging
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from tqdm.auto import tqdm

from .ticket import Ticket

log = logging.getLogger("lightning_async_ckpt")


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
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


def wait_with_bar(tickets: Sequence[Ticket], is_over: Callable[[float], bool], visible: bool) -> None:
    """Call `is_over`, which may block for the seconds that it is given, until it is true."""
    saves = [ticket for ticket in tickets if ticket.action == "save"]
    started, total = time.monotonic(), sum(ticket.size for ticket in saves)
    bar = None
    try:
        while not is_over(0.2):
            if bar is None and visible and saves and time.monotonic() - started > 0.5:
                bar = tqdm(desc="Uploading checkpoints", total=total, unit="B", unit_scale=True, unit_divisor=1024)
            if bar is not None:
                bar.update(min(total, sum(min(ticket.done, ticket.size) for ticket in saves)) - bar.n)
        if bar is not None:
            bar.update(min(total, sum(ticket.size for ticket in saves if ticket.state == "committed")) - bar.n)
    finally:
        if bar is not None:
            bar.close()

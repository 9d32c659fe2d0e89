"""Wait for tickets, and show how far their uploads are."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Literal

from tqdm.auto import tqdm

from .._util.reporting import log, waiting_for
from .._util.units import format_size
from ..errors import WaitTimeoutError
from .ticket import Ticket

Display = Literal["nothing", "lines", "bar"]  # without a terminal or a notebook, a bar becomes lines

_QUIET_SECONDS = 0.5
_LINE_SECONDS = 10.0


def await_all(tickets: Sequence[Ticket], timeout: float | None, display: Display) -> None:
    """Raises WaitTimeoutError."""
    deadline = float("inf") if timeout is None else time.monotonic() + timeout

    def is_over(seconds: float) -> bool:
        waiting = next((ticket for ticket in tickets if not ticket.ended.is_set()), None)
        left = deadline - time.monotonic()
        if waiting and not waiting.ended.wait(min(seconds, left)) and left <= seconds:
            raise WaitTimeoutError(f"{waiting.url} was not committed in time. Its upload goes on.")
        return waiting is None

    wait_showing(tickets, is_over, display)


def wait_showing(tickets: Sequence[Ticket], is_over: Callable[[float], bool], display: Display) -> None:
    """Call `is_over`, which may block for the seconds that it is given, until it is true."""
    saves = [ticket for ticket in tickets if ticket.action == "save"]
    total, due, bar = sum(ticket.size for ticket in saves), time.monotonic() + _QUIET_SECONDS, None

    def describe() -> str:
        return next((f"{t.url} to be committed" for t in tickets if not t.ended.is_set()), "other ranks' checkpoints")

    with waiting_for(describe), ExitStack() as stack:
        while not is_over(0.2):
            if display == "nothing" or not saves or time.monotonic() < due:
                continue
            if bar is None and display == "bar":
                units = {"unit": "B", "unit_scale": True, "unit_divisor": 1024}
                bar = stack.enter_context(tqdm(desc="Uploading checkpoints", total=total, disable=None, **units))  # type: ignore[call-overload]
            done = min(total, sum(min(ticket.done, ticket.size) for ticket in saves))
            if bar is None or bar.disable:
                log.info("Uploading checkpoints: %s of %s.", format_size(done), format_size(total))
                due = time.monotonic() + _LINE_SECONDS
            else:
                bar.update(done - bar.n)
        if bar is not None:
            bar.update(min(total, sum(ticket.size for ticket in saves if ticket.state == "committed")) - bar.n)

"""Follow the tickets from the uploader's events."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from tqdm.auto import tqdm

from .._util.reporting import log, waiting_for
from .._util.units import format_duration
from ..errors import CheckpointError, WaitTimeoutError, redact
from ..uploader import messages
from .ticket import Ticket


class Tickets:
    def __init__(self) -> None:
        self._pending: dict[int, Ticket] = {}
        self._ended: deque[Ticket] = deque()
        self._last_committed: str | None = None
        self._committed_at: float | None = None

    def __bool__(self) -> bool:
        """Whether any is pending, or has ended and not been taken."""
        return bool(self._pending or self._ended)

    def add(self, ticket: Ticket) -> None:
        self._pending[ticket.op] = ticket

    def pending(self) -> list[Ticket]:
        return list(self._pending.values())

    def add_pause(self, op: int, seconds: float) -> None:
        if ticket := self._pending.get(op):
            ticket.pause += seconds

    def take_ended(self) -> Iterator[Ticket]:
        while self._ended:
            yield self._ended.popleft()

    def on_event(self, event: messages.Event) -> None:
        """Runs on the listener thread."""
        if isinstance(event, messages.Stalled):
            self._report(event)
        ticket = self._pending.get(event.op)
        if ticket is None:
            return
        match event:
            case messages.Copied():
                ticket.pause += event.stalled
            case messages.Progress():
                ticket.done = event.done
            case messages.Released():
                ticket.spilled = event.spilled
                ticket.released.set()
            case messages.Notice():
                log.warning("%s", event.text)
            case messages.Dropped():
                ticket.state = "dropped"
            case messages.Failed():
                safe = f" The last committed checkpoint is {self._last_committed}." if self._last_committed else ""
                ticket.error = CheckpointError(f"Could not {ticket.action} {ticket.url}: {event.reason}{safe}")
                ticket.state = "failed"
            case messages.Committed():
                ticket.size = ticket.done = event.size
                ticket.sent, ticket.seconds, ticket.state = event.sent, event.seconds, "committed"
                if ticket.action == "save" and ticket.for_store:
                    self._last_committed, self._committed_at = ticket.url, time.monotonic()
                    if ticket.rank == 0:
                        log.info("%s", ticket.summary())
        if ticket.state != "pending":
            self._ended.append(ticket)
            self._pending.pop(event.op, None)
            ticket.released.set()
            ticket.ended.set()

    def _report(self, stall: messages.Stalled) -> None:
        if stall.cause:
            log.warning("Checkpoints are stuck for %.0f s: %s %s", stall.seconds, redact(stall.cause), self.status())
        else:
            log.warning("Checkpoints are no longer stuck, after %.0f s. %s", stall.seconds, self.status())

    def status(self) -> str:
        saves = sum(ticket.action == "save" for ticket in self.pending())
        age = self._committed_at and format_duration(time.monotonic() - self._committed_at)
        return f"Saves pending: {saves}. Last commit: {f'{age} ago' if age else 'none in this run'}."


def await_all(tickets: Sequence[Ticket], timeout: float | None, progress: bool) -> None:
    """Raises WaitTimeoutError."""
    deadline = float("inf") if timeout is None else time.monotonic() + timeout

    def is_over(seconds: float) -> bool:
        waiting = next((ticket for ticket in tickets if not ticket.ended.is_set()), None)
        left = deadline - time.monotonic()
        if waiting and not waiting.ended.wait(min(seconds, left)) and left <= seconds:
            raise WaitTimeoutError(f"{waiting.url} was not committed in time. Its upload goes on.")
        return waiting is None

    wait_with_bar(tickets, is_over, progress)


def wait_with_bar(tickets: Sequence[Ticket], is_over: Callable[[float], bool], visible: bool) -> None:
    """Call `is_over`, which may block for the seconds that it is given, until it is true."""
    saves = [ticket for ticket in tickets if ticket.action == "save"]
    started, total = time.monotonic(), sum(ticket.size for ticket in saves)
    bar = None

    def describe() -> str:
        return next((f"{t.url} to be committed" for t in tickets if not t.ended.is_set()), "other ranks' checkpoints")

    try:
        with waiting_for(describe):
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

"""The caller's handle on one save, removal or link."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from .._util.units import format_size
from ..errors import CheckpointError, WaitTimeoutError, redact


@dataclass(eq=False)
class Ticket:
    """Tracks one save, removal or link while it runs in the background.

        ticket = saver.save(state, "s3://bucket/weights.pt")
        ticket.wait()
        print(ticket.state, ticket.size, ticket.pause)

    `state` is "pending" at first, and ends as "committed", "failed" (see `error`) or "dropped".
    """

    op: int
    action: Literal["save", "remove", "link"]
    url: str
    step: int | None = None
    rank: int = 0
    # "dropped": it was superseded, or what it depended on did not commit.
    state: Literal["pending", "committed", "failed", "dropped"] = "pending"
    error: CheckpointError | None = None
    size: int = 0  # of this rank's files
    done: int = 0  # bytes uploaded so far
    sent: int = 0  # less than `size` where the server copied parts
    pause: float = 0.0  # seconds that training stood still, in the call, at the fence and on its streams
    seconds: float = 0.0  # from the start of the upload to the commit
    ended: threading.Event = field(default_factory=threading.Event, repr=False)
    # Run by `Saver.poll`, on its caller's thread, once the ticket has ended in any state.
    callbacks: list[Callable[["Ticket"], None]] = field(default_factory=list, repr=False)
    recovered: bool = False  # an earlier job left it in the local tier
    for_store: bool = True  # if not, "committed" means that it is in the local tier
    spilled: str | None = None  # its folder in the local tier
    released: threading.Event = field(default_factory=threading.Event, repr=False)  # it needs no shared memory now
    total_size: int = 0  # of all ranks' files, which only rank 0 learns
    started_at: float = field(default_factory=time.time)
    ended_at: float | None = None

    def wait(self, timeout: float | None = None) -> None:
        """Block until it has ended. Raises CheckpointError if it failed, and WaitTimeoutError after `timeout` s."""
        if not self.ended.wait(timeout):
            raise WaitTimeoutError(f"{self.url} was not committed within {timeout:g} s. Its upload goes on.")
        if self.error:
            raise self.error

    @property
    def speed(self) -> float:
        """Bytes a second, from the start of the upload to the commit."""
        return self.size / max(self.seconds, 1e-9)

    def summary(self) -> str:
        """The line that is logged when the save is committed."""
        size = max(self.size, self.total_size)
        share = f" of this rank's {format_size(self.size)}" if size > self.size else ""
        reused = f", {format_size(self.sent)}{share} sent" if 0 < self.sent < 0.99 * self.size else ""
        return redact(
            f"Committed {self.url}: {format_size(size)}{reused}, paused {self.pause * 1000:.0f} ms, "
            f"uploaded in {self.seconds:.1f} s ({format_size(size / max(self.seconds, 1e-9))}/s)"
        )

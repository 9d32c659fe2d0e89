"""How long to keep asking a store that fails."""

import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from ..errors import CancelledError, StoreError, TransientStoreError

T = TypeVar("T")


@dataclass(frozen=True)
class Retry:
    seconds: float
    cancelled: threading.Event = field(default_factory=threading.Event)
    # Asked when the time is up; true starts it again.
    extend: Callable[[TransientStoreError], bool] = lambda error: False
    # Leave transient errors to a retry further out.
    passes_on: bool = False
    _branches: list["Retry"] = field(default_factory=list)

    def branch(self) -> "Retry":
        """A retry that is cancelled with this one, and can also be cancelled alone."""
        branch = Retry(self.seconds, extend=self.extend)
        self._branches.append(branch)
        if self.cancelled.is_set():
            branch.cancel()
        return branch

    def cancel(self) -> None:
        self.cancelled.set()
        for branch in self._branches:
            branch.cancel()

    def __call__(self, request: Callable[[], T]) -> T:
        """Repeat `request` until it has failed for `seconds`. Raises StoreError or CancelledError."""
        deadline = None
        delay = 0.05
        while True:
            self.check()
            try:
                return request()
            except TransientStoreError as error:
                if self.passes_on:
                    raise
                self.check()
                now = time.monotonic()
                if deadline is None or (now >= deadline and self.extend(error)):
                    deadline = now + self.seconds
                elif now >= deadline:
                    raise StoreError(f"{error} It kept failing for {self.seconds:g} s.") from None
            self.cancelled.wait(random.uniform(delay / 2, delay))
            delay = min(delay * 2, 5.0)

    def check(self) -> None:
        if self.cancelled.is_set():
            raise CancelledError("it was cancelled.")

    def sleep(self, seconds: float) -> None:
        if seconds > 0:
            self.cancelled.wait(seconds)
        self.check()

"""How long to keep asking a store that fails."""

import random
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from ..errors import CancelledError, NoCredentialsError, OutageError, TransientStoreError

T = TypeVar("T")
_JITTER = random.SystemRandom()  # the module's own generator belongs to the training run


@dataclass(frozen=True)
class Retry:
    seconds: float
    cancelled: threading.Event = field(default_factory=threading.Event)
    # Asked when the time is up; true starts it again.
    extend: Callable[[TransientStoreError], bool] = lambda error: False
    # Leave transient errors to a retry further out.
    passes_on: bool = False
    # Less time for errors that more likely come from a wrong setting than from a passing fault.
    shorter: Mapping[type[Exception], float] = field(default_factory=lambda: {NoCredentialsError: 10.0})
    # The latest error of each request that is being repeated, by thread. Branches share it.
    failing: dict[int, str] = field(default_factory=dict)
    _branches: list["Retry"] = field(default_factory=list)

    def branch(self) -> "Retry":
        """A retry that is cancelled with this one, and can also be cancelled alone."""
        branch = Retry(self.seconds, extend=self.extend, shorter=self.shorter, failing=self.failing)
        self._branches.append(branch)
        if self.cancelled.is_set():
            branch.cancel()
        return branch

    def trouble(self) -> str | None:
        """Why a request is being repeated just now, if one is."""
        return next(iter(self.failing.copy().values()), None)

    def cancel(self) -> None:
        self.cancelled.set()
        for branch in self._branches:
            branch.cancel()

    def __call__(self, request: Callable[[], T]) -> T:
        """Repeat `request` until it has failed for `seconds`. Raises StoreError or CancelledError."""
        since, delay = None, 0.05
        try:
            while True:
                self.check()
                try:
                    return request()
                except TransientStoreError as error:
                    if self.passes_on:
                        raise
                    self.check()
                    self.failing[threading.get_ident()] = str(error)
                    now, seconds = time.monotonic(), min(self.seconds, self.shorter.get(type(error), self.seconds))
                    if since is None or (now >= since + seconds and self.extend(error)):
                        since = now
                    elif now >= since + seconds:
                        raise OutageError(f"{error} It kept failing for {seconds:g} s.") from None
                self.cancelled.wait(_JITTER.uniform(delay / 2, delay))
                delay = min(delay * 2, 5.0)
        finally:
            self.failing.pop(threading.get_ident(), None)

    def check(self) -> None:
        if self.cancelled.is_set():
            raise CancelledError("it was cancelled.")

    def sleep(self, seconds: float) -> None:
        if seconds > 0:
            self.cancelled.wait(seconds)
        self.check()

"""What replaces what, and when a removal is due. A state machine without I/O."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

State = Literal["committed", "failed", "dropped"]


@dataclass(frozen=True, slots=True)
class Removal:
    op: int
    url: str
    after: int | None  # the write that replaces it: unless that commits, the removal is dropped
    series: str | None = None  # of that write
    holds: frozenset[int] = field(default_factory=frozenset)


class Ledger:
    """A write is a save or a link. `ops` numbers writes and removals in the order issued."""

    def __init__(self, ops: Iterator[int]) -> None:
        self._ops = ops
        self.last_write: int | None = None
        self._last_series: str | None = None
        self._written: dict[str, tuple[int, str]] = {}  # the op and series of each URL, until its removal is asked for
        self._newest: dict[str, int] = {}  # by series
        self._unended: dict[int, str] = {}  # the series of each write
        self._failed: set[int] = set()
        self._hold_numbers = itertools.count()
        self._holds: set[int] = set()
        self._held: list[Removal] = []
        self._sent: dict[int, Removal] = {}

    def new_op(self) -> int:
        return next(self._ops)

    def write(self, op: int, url: str, series: str | None = None) -> None:
        series = series or url
        self.last_write, self._last_series = op, series
        self._written[url], self._newest[series], self._unended[op] = (op, series), op, series

    def link(self, op: int, url: str, source: str) -> int | None:
        """Returns the write that it depends on. It shares that one's fate, and so its series."""
        after, series = self._written.get(source, (None, None))
        self.write(op, url, series)
        return after

    def latest_op(self, url: str) -> int:
        return self._written.get(url, (0, ""))[0]

    def replaced_by(self, url: str, series: str | None) -> list[int]:
        """The unfinished writes that a new save would make obsolete."""
        return [op for op, other in self._unended.items() if other == (series or url)]

    def remove(self, url: str) -> int:
        """Once the write before this call has committed, and the holds that are open now are released."""
        self._written.pop(url, None)
        self._held.append(Removal(self.new_op(), url, self.last_write, self._last_series, frozenset(self._holds)))
        return self._held[-1].op

    def hold(self) -> int:
        """Something still needs the files that are removed from now on, such as a logger or a link."""
        self._holds.add(number := next(self._hold_numbers))
        return number

    def release(self, hold: int, after_last_write: bool = False) -> None:
        """With `after_last_write`, the newest write is what ends that need, so it must commit first."""
        self._holds.discard(hold)
        for index, removal in enumerate(self._held):
            if hold in removal.holds:
                if after_last_write:
                    removal = replace(removal, after=self.last_write, series=self._last_series)
                self._held[index] = replace(removal, holds=removal.holds - {hold})

    def take_removals(self) -> tuple[list[Removal], list[int]]:
        """Those that are due, and the ops of those that are void because their path has been written again."""
        void = [removal.op for removal in self._held if removal.url in self._written]
        rest = [removal for removal in self._held if removal.url not in self._written]
        due = [removal for removal in rest if not removal.holds]
        self._held = [removal for removal in rest if removal.holds]
        self._sent |= {removal.op: removal for removal in due}
        return due, void

    def end(self, op: int, state: State) -> None:
        """A write that fails must end before what is dropped with it."""
        if self._unended.pop(op, None) is not None and state == "failed":
            self._failed.add(op)
        removal = self._sent.pop(op, None)
        if removal and removal.after and state == "dropped" and removal.after not in self._failed:
            # Its write was superseded, so it now waits for the one that took its place.
            successor = self._newest[removal.series or ""]
            if successor > removal.after:
                self._held.append(replace(removal, op=self.new_op(), after=successor, holds=frozenset(self._holds)))

    def forgive(self) -> None:
        """The caller has heard how the last write ended, so a removal from now on is meant as it stands."""
        if self.last_write not in self._unended:
            self.last_write = self._last_series = None

"""What may start, and what a failure cancels. A state machine without I/O."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum


class Stage(IntEnum):
    """Each has a thread, so a commit that waits for other ranks holds up no upload."""

    SPILL = 0
    UPLOAD = 1
    COMMIT = 2


@dataclass(slots=True)
class _Entry:
    stage: Stage
    after: int | None
    single_file: bool
    running: bool = False
    started: bool = False
    urgent: bool = False


class Scheduler:
    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        self._unsuccessful: set[int] = set()

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, op: int, stage: Stage, after: int | None = None, single_file: bool = False) -> list[int]:
        """Queue an op. Returns the ops that are dropped."""
        self._entries[op] = _Entry(stage, after, single_file)
        return [op, *self.finish(op, succeeded=False)] if after in self._unsuccessful else []

    def hurry(self, ops: Iterable[int]) -> None:
        """Let these saves overtake the ops before them, in a lane of their own."""
        for op in self._entries.keys() & ops:
            self._entries[op].urgent = True

    def must_yield(self, op: int) -> bool:
        """Whether `op` should leave the link to an urgent upload."""
        if self._entries[op].urgent:
            return False
        return any(entry.urgent and entry.stage <= Stage.UPLOAD for entry in self._entries.values())

    def take(self, stage: Stage, urgent: bool = False) -> int | None:
        """Start the op that is due in `stage`, if any. In each lane, ops pass each stage in the order issued."""
        file_ahead = False
        for op, entry in self._entries.items():
            if urgent and not entry.urgent:
                continue
            if entry.stage <= stage:
                # A file waits for the one before it, whose unchanged parts it may then copy.
                blocked = stage == Stage.UPLOAD and entry.single_file and file_ahead
                blocked |= stage == Stage.UPLOAD and self.must_yield(op)
                if entry.stage < stage or entry.running or blocked or entry.urgent != urgent:
                    return None
                entry.running = entry.started = True
                return op
            file_ahead |= entry.single_file
        return None

    def advance(self, op: int) -> None:
        entry = self._entries[op]
        entry.stage, entry.running = Stage(entry.stage + 1), False

    def finish(self, op: int, succeeded: bool) -> list[int]:
        """Returns the ops that are dropped because they depended on this one."""
        del self._entries[op]
        if succeeded:
            return []
        self._unsuccessful.add(op)
        dependants = [other for other, entry in self._entries.items() if entry.after == op]
        return [dropped for other in dependants for dropped in (other, *self.finish(other, succeeded=False))]

    def supersede(self, op: int) -> list[int]:
        """Drop `op` unless it has started. Returns the ops that are dropped, `op` last."""
        entry = self._entries.get(op)
        return [] if entry is None or entry.started else [*self.finish(op, succeeded=False), op]

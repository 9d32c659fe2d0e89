"""The RNG states of a DataLoader's workers, as of the batch that training has come to.

Workers run ahead of training. So each writes its state after every task into a small ring in shared memory, and the
rank picks the one that belongs to its place. Nothing is added to a batch, and a save waits for no worker.
"""

import mmap
import multiprocessing
import os
import queue
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from .generators import get_states, join, set_states, split

_SLOT_BYTES = 10_240  # for the three generators
_TASKS_PER_PASS = 1 << 40


class _Ring:
    """Each slot has a tag: the state was that ahead of this task of this pass. Slot 0 keeps the start of the pass."""

    def __init__(self, path: str, slots: int) -> None:
        with open(path, "r+b") as file:
            self._memory = mmap.mmap(file.fileno(), 0)
        numbers = memoryview(self._memory)[slots * _SLOT_BYTES :].cast("q")
        self.tags, self._sizes, self.progress = numbers[:slots], numbers[slots:-1], numbers[-1:]

    @staticmethod
    def create(slots: int) -> str:
        descriptor, path = tempfile.mkstemp(prefix="async-ckpt-", dir="/dev/shm" if os.path.isdir("/dev/shm") else None)
        with open(descriptor, "wb") as file:
            file.write(bytes(slots * (_SLOT_BYTES + 16) + 8))
        return path

    def write(self, slot: int, tag: int, state: bytes) -> None:
        self._memory[slot * _SLOT_BYTES : slot * _SLOT_BYTES + len(state)] = state
        self._sizes[slot] = len(state)
        self.tags[slot] = self.progress[0] = tag

    def newest(self, lowest: int, highest: int) -> bytes | None:
        tags = self.tags.tolist()
        if (tag := max((tag for tag in tags if tag <= highest), default=0)) < lowest:
            return None
        slot = tags.index(tag)
        return self._memory[slot * _SLOT_BYTES : slot * _SLOT_BYTES + self._sizes[slot]]


class WorkerStates:
    """Of one set of workers, over all their passes. `depth` is how many tasks a worker may be ahead."""

    def __init__(self, workers: int, depth: int) -> None:
        self._slots, self._first_tag = depth + 2, 0
        self._paths = [_Ring.create(self._slots) for _ in range(workers)]
        self._rings = [_Ring(path, self._slots) for path in self._paths]
        self._given = [b""] * workers
        for path in self._paths:  # each worker removes its own, unless it never comes that far
            weakref.finalize(self, Path(path).unlink, missing_ok=True)

    def begin_pass(self, task_queues: Sequence[Any], are_new: bool, states: Sequence[bytes] = ()) -> None:
        """Ahead of the pass's first task. The workers take on the `states`, if there are any."""
        self._first_tag += _TASKS_PER_PASS
        self._given = list(states) or [b""] * len(self._rings)
        for tasks, path, state in zip(task_queues, self._paths, self._given, strict=True):
            tasks.put(_BeginPass((path, self._slots, self._first_tag, are_new, state)))

    def before(self, task: int = _TASKS_PER_PASS - 1) -> bytes:
        """The workers' states once all earlier tasks were done, joined."""
        newest = (ring.newest(self._first_tag, self._first_tag + task) for ring in self._rings)
        return join([state or given for state, given in zip(newest, self._given, strict=True)])

    def has_done(self, worker: int, task: int) -> bool:
        return bool(self._rings[worker].progress[0] > self._first_tag + task)


class _BeginPass:
    """A task that does its work as the worker unpickles it. So it also reaches workers that are running already."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self._arguments = arguments

    def __reduce__(self) -> Any:
        return _begin_pass, self._arguments


def _begin_pass(*arguments: Any) -> NoReturn:
    with suppress(FileNotFoundError):  # the rank has dropped its iterator
        _recorder(os.getpid()).begin_pass(*arguments)
    raise queue.Empty  # so the worker's loop asks for its next task


@cache
def _recorder(pid: int) -> "_Recorder":
    return _Recorder(multiprocessing.current_process()._args[3])  # type: ignore[attr-defined]


class _Recorder:
    """In a worker. It sees the end of each task when the worker puts out the result."""

    def __init__(self, results: Any) -> None:
        self._ring: _Ring | None = None
        self._put, results.put = results.put, self._after_task
        self._unmoved = [b""] * len(get_states())
        self._first_tag = self._count = 0

    def begin_pass(self, path: str, slots: int, first_tag: int, is_new: bool, state: bytes) -> None:
        if first_tag == _TASKS_PER_PASS:
            self._ring = _Ring(path, slots)
            Path(path).unlink(missing_ok=True)
        if is_new:  # a restarted worker gets these from its seed, so a checkpoint need not hold them
            self._unmoved = get_states()
        set_states(split(state))
        self._first_tag = first_tag
        self._write(0, first_tag)

    def _write(self, slot: int, tag: int) -> None:
        if self._ring:
            states = [b"" if state == same else state for state, same in zip(get_states(), self._unmoved, strict=True)]
            self._ring.write(slot, tag, join(states))

    def _after_task(self, result: Any) -> None:
        task, data = result
        if self._ring and type(task) is int:
            self._count += 1
            self._write(1 + self._count % (len(self._ring.tags) - 1), self._first_tag + task + 1)
            if type(data).__name__ == "_IterableDatasetStopIteration":  # it ignores the pass's other tasks
                self._ring.progress[0] = self._first_tag + _TASKS_PER_PASS - 1
        self._put(result)

"""Copy host memory into the arena: some at once, and some behind a fence."""

import ctypes
import threading
from collections import deque
from collections.abc import Iterator

from .._util.threads import helped_by, usable_cores
from .._util.units import MIB
from ..errors import CheckpointError
from .arena import Arena
from .devices import CPU
from .moves import Move


class HostCopy:
    _PARALLEL_FROM = MIB
    _PIECE = 16 * MIB
    _MOST_THREADS = 8  # which fill the memory bus

    def __init__(self, arena: Arena, now: list[Move], later: list[Move]) -> None:
        self._arena = arena
        self._queue: deque[Move] = deque()
        self._pieces: Iterator[Move] = iter(())
        self._active = 0
        self._error: CheckpointError | None = None
        self._changed = threading.Condition()
        large = [move for move in now if move.size >= self._PARALLEL_FROM and move.storage.device == CPU]
        self._queue.extend(large)
        # Not torch's own threads: launchers set their count to one, and training stands still until this copy ends.
        threads = min(self._MOST_THREADS, usable_cores(), sum(move.size for move in large) // self._PIECE)
        with helped_by(threads - 1, self.fence):
            for move in now:
                if move.storage.device != CPU:
                    arena.bytes[move.target : move.target + move.size].copy_(move.source())
                elif move.size < self._PARALLEL_FROM:
                    self._move(move)
            self.fence()
        self._queue.extend(later)

    def _move(self, move: Move) -> None:
        # Not `copy_`: in a background thread it would start a second team of OpenMP threads.
        try:
            move.check_source()
        except CheckpointError as error:
            self._error = error
        else:
            ctypes.memmove(self._arena.address + move.target, move.storage.data_ptr() + move.start, move.size)

    def fence(self, on_host: bool = True) -> None:
        """Help with what is left, rather than only wait for it."""
        while True:
            with self._changed:
                while (piece := next(self._pieces, None)) is None and self._queue:
                    self._pieces = self._queue.popleft().split(self._PIECE)
                if piece is None:
                    self._changed.wait_for(lambda: not self._active)
                    return
                self._active += 1
            try:
                self._move(piece)
            except BaseException:  # Ctrl-C: whether the piece was copied is unknown
                self._queue.append(piece)
                raise
            finally:
                with self._changed:
                    self._active -= 1
                    self._changed.notify_all()

    def finish(self) -> float:
        self.fence()
        if self._error:
            raise self._error
        return 0.0

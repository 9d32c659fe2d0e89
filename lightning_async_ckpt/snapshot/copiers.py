"""Move storages into the arena: some before the save call returns, and some behind a fence."""

import ctypes
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple, Protocol

import torch

from ..errors import CheckpointError
from ..torch_internals import as_bytes
from ..units import MIB
from .arena import CHUNK, Arena


class Move(NamedTuple):
    storage: torch.UntypedStorage
    start: int
    size: int
    target: int  # in the arena

    def split(self, boundary: int) -> Iterator["Move"]:
        """Pieces that cross no multiple of `boundary` in the arena."""
        done = 0
        while done < self.size:
            size = min(self.size - done, boundary - (self.target + done) % boundary)
            yield Move(self.storage, self.start + done, size, self.target + done)
            done += size

    def source(self) -> torch.Tensor:
        return as_bytes(self.storage)[self.start : self.start + self.size]


class Copy(Protocol):
    """Once it is constructed, training may change the storages that were not deferred."""

    def fence(self) -> None:
        """On the training thread. Afterwards, training may change the deferred storages too."""

    def finish(self) -> None:
        """On any thread. Afterwards, the arena holds every byte."""


class CpuCopy:
    _PARALLEL_FROM = MIB
    _PIECE = 16 * MIB

    def __init__(self, arena: Arena, now: list[Move], later: list[Move]) -> None:
        self._arena = arena
        self._queue = deque(later)
        self._pieces: Iterator[Move] = iter(())
        self._active = 0
        self._error: CheckpointError | None = None
        self._changed = threading.Condition()
        threads = torch.get_num_threads()
        for move in now:
            if move.storage.device.type != "cpu" or (move.size >= self._PARALLEL_FROM and threads > 1):
                arena.bytes[move.target : move.target + move.size].copy_(move.source())
            else:
                self._move(move)

    def _move(self, move: Move) -> None:
        # Not `copy_`: in a background thread it would start a second team of OpenMP threads.
        if move.storage.nbytes() < move.start + move.size:
            self._error = CheckpointError("a tensor was freed before it had been copied. Set defer='none'.")
        else:
            ctypes.memmove(self._arena.address + move.target, move.storage.data_ptr() + move.start, move.size)

    def fence(self) -> None:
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

    def finish(self) -> None:
        self.fence()
        if self._error:
            raise self._error


@cache
def _side_stream(device: torch.device) -> "torch.cuda.Stream":
    return torch.cuda.Stream(device)


def room_on_device(device: torch.device) -> int:
    """What can be allocated and still leave training its highest use so far."""
    free, _ = torch.cuda.mem_get_info(device)
    spare = free + torch.cuda.memory_reserved(device) - torch.cuda.max_memory_allocated(device)
    return int(0.8 * spare) - 256 * MIB


class CudaCopy:
    """The host never waits on the training thread: streams wait for each other."""

    def __init__(self, arena: Arena, device: torch.device, now: list[Move], later: list[Move]) -> None:
        self._arena, self._device, self._side = arena, device, _side_stream(device)
        arena.pin(max(move.target + move.size for move in now + later), device)
        training = torch.cuda.current_stream(device)
        # Holding the storages keeps the allocator from reusing them while the side stream reads.
        self._held, self._later, self._clones = now, later, self._clone(now)
        self._ready = training.record_event()
        self._lock = threading.Lock()
        self._events: tuple[torch.cuda.Event, torch.cuda.Event] | None = None
        if now and not self._clones:
            training.wait_event(self._enqueue(now))

    def _clone(self, moves: list[Move]) -> list[Move]:
        if not moves or sum(move.size for move in moves) > room_on_device(self._device):
            return []
        try:
            flat = torch.cat([move.source() for move in moves]).untyped_storage()
        except torch.cuda.OutOfMemoryError:
            return []
        clones, start = [], 0
        for move in moves:
            clones.append(Move(flat, start, move.size, move.target))
            start += move.size
        return clones

    def _enqueue(self, moves: list[Move]) -> "torch.cuda.Event":
        with torch.cuda.device(self._device), torch.cuda.stream(self._side):
            self._side.wait_event(self._ready)
            for move in moves:
                # One copy may not span two separately pinned ranges.
                for piece in move.split(CHUNK):
                    self._arena.bytes[piece.target : piece.target + piece.size].copy_(piece.source(), non_blocking=True)
            return self._side.record_event(torch.cuda.Event(blocking=True))

    def _enqueue_rest(self) -> "tuple[torch.cuda.Event, torch.cuda.Event]":
        with self._lock:
            if self._events is None:
                self._events = self._enqueue(self._later), self._enqueue(self._clones)
            return self._events

    def fence(self) -> None:
        if self._later:
            torch.cuda.current_stream(self._device).wait_event(self._enqueue_rest()[0])

    def finish(self) -> None:
        with torch.cuda.device(self._device):
            self._enqueue_rest()[1].synchronize()
        self._held = self._later = self._clones = []


def start_copies(arena: Arena, now: Iterable[Move], later: Iterable[Move] = ()) -> list[Copy]:
    """Storages on a device other than the CPU or CUDA must be among `now`."""
    cpu: tuple[list[Move], list[Move]] = ([], [])
    cuda: dict[torch.device, tuple[list[Move], list[Move]]] = defaultdict(lambda: ([], []))
    for when, moves in enumerate((now, later)):
        for move in moves:
            device = move.storage.device
            (cuda[device] if device.type == "cuda" else cpu)[when].append(move)
    return [*(CudaCopy(arena, device, *moves) for device, moves in cuda.items()), CpuCopy(arena, *cpu)]

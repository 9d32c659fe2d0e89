"""Copy a GPU's memory into the arena. The training thread never waits: streams wait for each other."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from .._util.torch_internals import as_bytes
from .._util.units import MIB
from ..errors import CheckpointError
from . import clones
from .arena import CHUNK, Arena
from .devices import Device, Event, Stream
from .moves import Move

# A device has one copy engine for this direction, and it drains what is queued before it serves training's `.item()`.
# A synchronisation of the whole device, which DeepSpeed makes in every step, waits for that too. So little is queued.
_BATCH = 16 * MIB
_BATCHES_IN_FLIGHT = 2


def _pieces(moves: list[Move]) -> deque[Move]:
    return deque(piece for move in moves for piece in move.split(min(CHUNK, _BATCH)))


class DeviceCopy:
    """`now` must lie end to end in the arena, with nothing of another copy in between."""

    def __init__(self, arena: Arena, device: Device, now: list[Move], later: list[Move], may_clone: bool) -> None:
        self._arena, self._device = arena, device
        self._lock = threading.Lock()
        self._stalls: list[tuple[Event, Event]] = []
        self._error: CheckpointError | None = None
        training = device.current_stream()
        clone = self._clone(training, now) if now and may_clone else None
        self._deferred, self._cloned = _pieces(later), _pieces([clone] if clone else [])
        self._deferred_are_copied: Event | None = None
        self._fenced_streams: list[Stream] = []
        # Holding the storages keeps the allocator from reusing them while the side stream reads.
        self._held = [*later, *([clone] if clone else now)]
        self._follow(training)
        if now and not clone:
            self._hold_back(training, self._enqueue(_pieces(now)))

    def _clone(self, training: Stream, moves: list[Move]) -> Move | None:
        first, size = moves[0].target, moves[-1].target + moves[-1].size - moves[0].target
        storage = clones.allocate(self._device, size)
        if storage is None:
            return None
        flat = as_bytes(storage)
        with self._stalling(training):
            for move in moves:
                self._device.copy(training, flat[move.target - first :][: move.size], move.source())
        return Move(storage, 0, size, first)

    def _follow(self, training: Stream) -> None:
        self._device.side.wait_event(self._device.record(training))

    def _hold_back(self, training: Stream, until: Event) -> None:
        with self._stalling(training):
            training.wait_event(until)

    @contextmanager
    def _stalling(self, training: Stream) -> Iterator[None]:
        """The host's clock cannot see how long a stream stands still."""
        before = self._device.record(training)
        yield
        self._stalls.append((before, self._device.record(training)))

    def _enqueue(self, pieces: deque[Move], limit: float = float("inf")) -> Event:
        device = self._device
        while pieces and limit > 0:
            piece = pieces[0]  # taken off only afterwards, in case of Ctrl-C
            target = self._arena.bytes[piece.target : piece.target + piece.size]
            try:
                piece.check_source()
                device.copy(device.side, target, piece.source(), blocking=not self._arena.is_pinned(piece.target))
            except CheckpointError as error:
                self._error = error
            limit -= pieces.popleft().size
        return device.record(device.side)

    def fence(self, on_host: bool) -> None:
        with self._lock:
            if self._deferred:
                self._deferred_are_copied = self._enqueue(self._deferred)
            copied, training = self._deferred_are_copied, self._device.current_stream()
            if copied and training not in self._fenced_streams:
                self._hold_back(training, copied)
                self._fenced_streams.append(training)
        if copied and on_host:
            copied.synchronize()

    def _enqueue_batch(self) -> Event | None:
        with self._lock:
            if self._deferred:
                self._deferred_are_copied = self._enqueue(self._deferred, _BATCH)
                return self._deferred_are_copied
            return self._enqueue(self._cloned, _BATCH) if self._cloned else None

    def _drain(self) -> None:
        self._device.record(self._device.side).synchronize()

    def finish(self) -> float:
        with self._device.in_background():
            in_flight: deque[Event] = deque()
            while event := self._enqueue_batch():
                in_flight.append(event)
                if len(in_flight) == _BATCHES_IN_FLIGHT:
                    in_flight.popleft().synchronize()
            self._drain()
            with self._lock:
                end = max((move.target + move.size for move in self._held), default=0)
                self._held, self._deferred_are_copied = [], None
            self._arena.warm(end, self._device)  # for the next save, if this one found memory unpinned
            if self._error:
                raise self._error
            for _, after in self._stalls:
                after.synchronize()
            return sum(before.elapsed_time(after) for before, after in self._stalls) / 1000

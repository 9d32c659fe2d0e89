"""The arena, the uploader and the threads between them. They exist only while there is saving to do."""

import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch

from .reporting import log
from .settings import Settings
from .snapshot.arena import Arena, Lease
from .snapshot.copiers import start_copies
from .snapshot.memory import available_memory
from .snapshot.ownership import Regions
from .snapshot.staging import Placement, Snapshot, fill_ring, space_needed
from .storage.access import StoreSpec
from .units import MIB, format_size
from .uploader.client import Place, Uploader
from .uploader.messages import (
    Cancel,
    Consumed,
    Event,
    Feed,
    JobFailed,
    Operation,
    Outcome,
    Released,
    Request,
    Save,
    Supersede,
    Waiting,
)

T = TypeVar("T")

_SLACK = 32 * MIB  # checkpoints of one run differ a little in size


@dataclass(slots=True)
class _Open:
    uploader: Uploader
    leases: list[Lease] = field(default_factory=list)
    series: str | None = None
    consumed: int = 0
    ended: bool = False


@dataclass(slots=True)
class Twin:
    """A snapshot that the next save may share, because no tensor changes in between."""

    placement: Placement | None = None
    snapshot: Snapshot | None = None


class Handover:
    def __init__(self, settings: Settings, on_event: Callable[[Event], None], sharers: int, place: Place) -> None:
        """`sharers` is the number of processes on this node that hold an arena each."""
        self._settings, self._on_event, self._place = settings, on_event, place
        self.arena = Arena(settings.memory_budget or max(available_memory() // 2 // sharers, 16 * MIB))
        self._largest = 0
        self._uploaders: dict[bool, Uploader] = {}
        self._open: dict[int, _Open] = {}
        self._unfenced: dict[int, Snapshot] = {}
        self._outbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._sender = threading.Thread(target=self._run_outbox, daemon=True, name="async-ckpt-handover")
        self._sender.start()
        self._warned = False
        _LIVE.add(self)

    def uploader(self, spec: StoreSpec) -> Uploader:
        in_thread = spec.kind == "process-local"
        if in_thread not in self._uploaders:
            if in_thread:
                log.warning("This filesystem cannot be used from another process, so uploads to it run in a thread.")
            place: Place = "thread" if in_thread else self._place
            self._uploaders[in_thread] = Uploader(self._settings, self.arena.descriptor, self._handle, place)
        return self._uploaders[in_thread]

    def pids(self) -> list[int]:
        return [uploader.pid for uploader in self._uploaders.values() if uploader.pid]

    def _run_outbox(self) -> None:
        while task := self._outbox.get():
            task()
            del task

    def _post(self, uploader: Uploader, request: Request, snapshots: tuple[Snapshot, ...] = ()) -> None:
        """Send `request` once `snapshots` are complete, after all that was posted before."""
        sent = threading.Event()

        def task() -> None:
            message = request
            for snapshot in snapshots:
                try:
                    snapshot.finish()
                except Exception as error:
                    assert isinstance(request, Save)
                    message = replace(request, failure=str(error))
            if isinstance(request, Save):
                self._unfenced.pop(request.op, None)
            uploader.send(message)
            sent.set()

        self._outbox.put(task)
        if isinstance(request, Operation) and not self._unfenced:
            sent.wait(5)  # from here on, it lands even if this process is killed

    def submit(self, operation: Operation) -> None:
        """Hand over an operation that needs no memory."""
        self._open[operation.op] = entry = _Open(self.uploader(operation.spec))
        self._post(entry.uploader, operation)

    def save(
        self,
        save: Save,
        storages: list[torch.UntypedStorage],
        deferrable: Regions,
        series: str | None,
        twin: Twin | None,
    ) -> None:
        entry = _Open(self.uploader(save.spec), series=series)
        size = space_needed(storages)
        self._largest = max(self._largest, size)
        if size > self.arena.capacity:
            self._stream(save, storages, entry)
            return
        try:
            placed = self._share(twin, storages, entry)
            if not placed:
                entry.leases.append(self._lease(size, series))
            snapshot = Snapshot(self.arena, entry.leases[-1], storages, placed, deferrable)
        except BaseException:
            self._release(entry)
            raise
        shared = (twin.snapshot,) if placed and twin and twin.snapshot else ()
        if twin and not placed:
            twin.placement, twin.snapshot = Placement(entry.leases[-1], storages, snapshot.offsets), snapshot
        self._open[save.op] = entry
        if snapshot.in_background:
            self._unfenced[save.op] = snapshot
        self._post(entry.uploader, replace(save, offsets=snapshot.offsets), (*shared, snapshot))

    def _share(self, twin: Twin | None, storages: list[torch.UntypedStorage], entry: _Open) -> dict[int, int]:
        if not (twin and twin.placement and self.arena.share(twin.placement.lease)):
            return {}
        entry.leases.append(twin.placement.lease)
        # No waiting here: the memory to wait for might be the lease just shared.
        if own := self.arena.try_lease(space_needed(twin.placement.missing(storages)), self._limit()):
            entry.leases.append(own)
            return twin.placement.index()
        self._release(entry)
        return {}

    def _limit(self) -> int:
        return self._settings.memory_budget or 2 * self._largest + _SLACK

    def _lease(self, size: int, series: str | None) -> Lease:
        lease = self.arena.try_lease(size, self._limit())
        if lease is None and series and self._settings.when_full == "supersede":
            for op, entry in list(self._open.items()):
                if entry.series == series:
                    self._post(entry.uploader, Supersede(op))
        return lease or self._block_until(lambda: self.arena.try_lease(size, self._limit()))

    def _block_until(self, attempt: Callable[[], T | None]) -> T:
        with self.arena.changed:
            result = self.arena.changed.wait_for(attempt, self._settings.retry_timeout)
        if result:
            return result
        # Spilled saves would otherwise keep trying, and keep training waiting, for ever.
        self.announce(Waiting(True))
        try:
            with self.arena.changed:
                result = self.arena.changed.wait_for(attempt)
        finally:
            self.announce(Waiting(False))
        assert result
        return result

    def _stream(self, save: Save, storages: list[torch.UntypedStorage], entry: _Open) -> None:
        """Pass a state that is larger than the arena through it, returning once its last byte is in."""
        capacity = self.arena.capacity
        if not (self._settings.memory_budget or self._warned):
            self._warned = True
            log.warning(
                "The checkpoint exceeds this process's share of free memory (%s), so training waits for most of each "
                "upload. Set memory_budget to allow more.",
                format_size(capacity),
            )
        slot = min(capacity // 8, 8 * MIB)
        ring = self._lease(capacity - capacity % slot, None)
        entry.leases.append(ring)
        self.arena.share(ring)  # the save may fail, and release it, while a slot is being filled
        self._open[save.op] = entry
        self._post(entry.uploader, replace(save, ring_size=ring.size))
        fed = 0
        try:
            for moves in fill_ring(storages, ring, slot):
                self._block_until(lambda: entry.ended or fed + slot - entry.consumed <= ring.size)  # noqa: B023
                if entry.ended:
                    return
                for copy in start_copies(self.arena, moves):
                    copy.finish()
                size = sum(move.size for move in moves)
                self._post(entry.uploader, Feed(save.op, moves[0].target, size))
                fed += size
        except BaseException:
            self._post(entry.uploader, Cancel(save.op))
            raise
        finally:
            self.arena.release(ring)

    def knows(self, op: int) -> bool:
        return op in self._open

    def fence(self) -> dict[int, float]:
        """Returns the seconds that each save made the caller wait."""
        waits = {}
        for op, snapshot in list(self._unfenced.items()):
            started = time.perf_counter()
            snapshot.fence()
            waits[op] = time.perf_counter() - started
        return waits

    def announce(self, request: Waiting | Cancel | JobFailed) -> None:
        for uploader in self._uploaders.values():
            self._post(uploader, request)

    def _handle(self, event: Event) -> None:
        with self.arena.changed:
            entry = self._open.get(event.op)
            if entry and isinstance(event, Consumed):
                entry.consumed = event.total
            elif entry and isinstance(event, Released | Outcome):
                entry.ended = True
                self._release(entry)
            self.arena.changed.notify_all()
        self._on_event(event)
        if isinstance(event, Outcome):
            self._open.pop(event.op, None)

    def _release(self, entry: _Open) -> None:
        while entry.leases:
            self.arena.release(entry.leases.pop())

    def close(self, timeout: float) -> None:
        _LIVE.discard(self)
        self._outbox.put(None)
        self._sender.join()
        for uploader in self._uploaders.values():
            uploader.close(timeout)
        self.arena.close()

    def disown(self) -> None:
        for uploader in self._uploaders.values():
            uploader.disown()
        self.arena.disown()


_LIVE: "weakref.WeakSet[Handover]" = weakref.WeakSet()
_INHERITED: list[Handover] = []


def _after_fork() -> None:
    # Kept for good: collecting an arena would unmap addresses that are the child's own by then.
    _INHERITED.extend(_LIVE)
    for handover in list(_LIVE):
        handover.disown()
    _LIVE.clear()


os.register_at_fork(after_in_child=_after_fork)

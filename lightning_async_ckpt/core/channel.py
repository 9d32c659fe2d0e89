"""The way from a save to its uploader: the arena and the outbox. It exists only while there is saving to do."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch

from .._util.reporting import log, waiting_for
from .._util.units import MIB, format_size
from ..settings import Settings
from ..snapshot.copiers import start_copies
from ..snapshot.ownership import Ownership
from ..snapshot.staging import Placement, Snapshot, fill_ring, space_needed
from ..uploader.client import Hosting
from ..uploader.messages import SNAPSHOTS_LENT, Cancel, Event, Feed, Lend, Operation, Save, Supersede, Waiting
from .leases import Holding, Leases
from .options import SaveOptions
from .outbox import Outbox

T = TypeVar("T")


class Channel:
    """`on_event` is called from background threads."""

    def __init__(self, settings: Settings, sharers: int, hosting: Hosting) -> None:
        self._settings = settings
        self.on_event: Callable[[Event], None] = lambda event: None
        self.leases = Leases(settings, sharers)
        self.arena = self.leases.arena
        self.outbox = Outbox(settings, self.arena.descriptor, hosting, self._handle)
        self._waiting = Waiting(False)
        self._warned = False
        self._lent: list[int] = []

    def pids(self) -> list[int]:
        return [uploader.pid for uploader in self.outbox.uploaders.values() if uploader.pid]

    def submit(self, operation: Operation) -> None:
        """Hand over an operation that needs no memory."""
        self.outbox.post(self.outbox.uploader(operation.spec), operation)

    def save(
        self,
        save: Save,
        storages: list[torch.UntypedStorage],
        options: SaveOptions,
        obsolete: Sequence[int],
        on_accept: Callable[[], None],
    ) -> None:
        """If memory is short, the `obsolete` saves are skipped. From `on_accept` on, an outcome will follow."""
        uploader, size = self.outbox.uploader(save.spec), space_needed(storages)
        holding, shared, ownership = self.leases.open(save.op, size), options.shared_copy, options.ownership
        if not (self.leases.slot_for(size) or self.arena.claim(size)):
            self._stream(save, storages, holding, on_accept)
            return
        try:
            placed = self.leases.share(holding, shared, storages)
            if not placed:
                attempt = self.leases.attempt(size, options.urgent)
                if not (lease := attempt()):
                    for op in obsolete:
                        self.outbox.announce(Supersede(op))
                holding.leases.append(lease or self._block_until(attempt, save.url))
            may_clone = self._settings.device_clone and not ownership.needs_all_memory
            arena = holding.leases[-1].arena
            snapshot = Snapshot(arena, holding.leases[-1], storages, placed, ownership.deferrable, may_clone)
        except BaseException:
            self.leases.close(save.op)
            raise
        earlier = (shared.snapshot,) if placed and shared and shared.snapshot else ()
        if shared and not placed:
            shared.placement, shared.snapshot = Placement(holding.leases[-1], storages, snapshot.offsets), snapshot
        on_accept()
        self.outbox.post(uploader, replace(save, offsets=snapshot.offsets, slot=arena.path), (*earlier, snapshot))

    def lend(self, lend: Lend, storages: list[torch.UntypedStorage], ownership: Ownership) -> None:
        """Copy the tensors for a share of rank 0's upload, unless that would mean waiting for memory."""
        uploader, size = self.outbox.uploader(lend.spec), space_needed(storages)
        self._take_back(keep=SNAPSHOTS_LENT - 1)
        holding, attempt = self.leases.open(lend.op, size), self.leases.attempt(size, in_slot=False)
        self._lent.append(lend.op)
        if not (lease := attempt()):
            self._take_back(keep=1)
        if lease := lease or attempt():
            holding.leases.append(lease)
            may_clone = self._settings.device_clone and not ownership.needs_all_memory
            snapshot = Snapshot(self.arena, lease, storages, {}, ownership.deferrable, may_clone)
            self.outbox.post(uploader, replace(lend, offsets=snapshot.offsets), (snapshot,))

    def _take_back(self, keep: int = 0) -> None:
        """The uploader need not know: it checks each part after it has read it."""
        while len(self._lent) > keep:
            if (op := self._lent.pop(0)) in self.outbox.copying:
                self.outbox.after_copies(partial(self.leases.close, op))
            else:
                self.leases.close(op)

    @contextmanager
    def paused(self, impatient: bool = False) -> Iterator[None]:
        """Training stands still in the block. If it is `impatient`, spilled saves give up like any other."""
        outer = self._waiting
        self._waiting = Waiting(True, impatient or outer.impatient)
        self.outbox.announce(self._waiting)
        try:
            yield
        finally:
            self._waiting = outer
            self.outbox.announce(outer)

    def _block_until(self, attempt: Callable[[], T | None], url: str) -> T:
        def wait(timeout: float | None) -> T | None:
            with self.arena.changed:
                return self.arena.changed.wait_for(attempt, timeout)

        if result := wait(0):
            return result
        self._take_back()
        with self.paused(), waiting_for(lambda: f"uploads to free shared memory for {url}"):
            result = wait(self._settings.retry_timeout)
            if not result:  # spilled saves would otherwise keep trying, and keep training waiting, for ever
                with self.paused(impatient=True):
                    result = wait(None)
        assert result
        return result

    def _stream(
        self, save: Save, storages: list[torch.UntypedStorage], holding: Holding, on_accept: Callable[[], None]
    ) -> None:
        """Pass a state that is larger than the arena through it, returning once its last byte is in."""
        capacity, uploader = self.arena.claim_most(), self.outbox.uploader(save.spec)
        if not (self._settings.memory_budget or self._warned):
            self._warned = True
            log.warning(
                "The checkpoint exceeds this process's share of free memory (%s), so training waits for most of each "
                "upload. Set memory_budget to allow more.",
                format_size(capacity),
            )
        slot = min(capacity // 8, 8 * MIB)
        ring = self._block_until(self.leases.attempt(capacity - capacity % slot, in_slot=False), save.url)
        holding.leases.append(ring)
        self.arena.share(ring)  # the save may fail, and release it, while a slot is being filled
        fed = 0
        try:
            with self.paused(), waiting_for(lambda: f"{save.url} to stream through shared memory"):
                on_accept()
                self.outbox.post(uploader, replace(save, ring_size=ring.size))
                for moves in fill_ring(storages, ring, slot):
                    self._block_until(lambda: holding.ended or fed + slot - holding.consumed <= ring.size, save.url)  # noqa: B023
                    if holding.ended:
                        return
                    for copy in start_copies(self.arena, moves):
                        copy.finish()
                    size = sum(move.size for move in moves)
                    self.outbox.post(uploader, Feed(save.op, moves[0].target, size))
                    fed += size
        except BaseException:
            self.outbox.post(uploader, Cancel(save.op))
            raise
        finally:
            self.arena.release(ring)

    def fence(self, on_host: bool) -> dict[int, float]:
        """Returns the seconds that each save made the caller wait."""
        waits = {}
        for op, snapshot in list(self.outbox.copying.items()):
            started = time.perf_counter()
            snapshot.fence(on_host)
            waits[op] = time.perf_counter() - started
        return waits

    def _handle(self, event: Event) -> None:
        self.leases.note(event)
        self.on_event(event)

    def close(self, timeout: float) -> None:
        self.outbox.close(timeout)
        self.arena.close()
        if self.leases.slots:
            self.leases.slots.close()

    def disown(self) -> None:
        """In a forked child."""
        for uploader in self.outbox.uploaders.values():
            uploader.disown()
        self.arena.disown()
        if self.leases.slots:
            self.leases.slots.disown()

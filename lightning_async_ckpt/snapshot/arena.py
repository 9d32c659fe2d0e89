"""Shared memory that is reused from save to save.

It is one sparse file without a name, so `/dev/shm` does not limit it and it cannot outlive its
processes. Only touched pages cost memory, and leases take the lowest free addresses, which are warm.
"""

import logging
import mmap
import os
import tempfile
import threading
from contextlib import suppress
from dataclasses import dataclass

import torch

from ..errors import CheckpointError
from ..units import MIB, format_size
from . import pinning
from .memory import MADV_POPULATE_WRITE, advise, available_memory

log = logging.getLogger("lightning_async_ckpt")

CHUNK = 64 * MIB  # warmed and pinned at a time
_WARM_STEP = 4 * MIB  # short, because the kernel holds up the trainer's own allocations meanwhile
_RESERVE = 200 * MIB  # for the uploader


@dataclass(slots=True, eq=False)
class Lease:
    offset: int
    size: int
    holders: int = 1


class Arena:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.descriptor = _nameless_file()
        os.ftruncate(self.descriptor, capacity)
        self._map = mmap.mmap(self.descriptor, capacity)
        if hasattr(mmap, "MADV_DONTFORK"):  # DataLoader workers have no use for it
            self._map.madvise(mmap.MADV_DONTFORK)
        with torch.inference_mode(False):
            self.bytes = torch.frombuffer(self._map, dtype=torch.uint8)
        self.address = self.bytes.data_ptr()
        self.changed = threading.Condition()
        self._leases: list[Lease] = []
        self._granted = 0  # memory was found available for this much
        self._warmed = self._pinned = 0
        self._can_pin = True
        self._pin_lock = threading.Lock()
        self._warmer: threading.Thread | None = None
        self._closing = False

    def try_lease(self, size: int, limit: int) -> Lease | None:
        """The lowest free range that ends within `limit`. Raises CheckpointError if memory has run out."""
        with self.changed:
            offset = 0
            for lease in sorted(self._leases, key=lambda lease: lease.offset):
                if lease.offset - offset >= size:
                    break
                offset = lease.offset + lease.size + -lease.size % mmap.PAGESIZE
            if offset + size > min(limit, self.capacity):
                return None
            try:
                self._grant(offset + size)
            except CheckpointError:
                if offset == 0:
                    raise
                return None  # wait for the memory that is in use instead
            self._leases.append(Lease(offset, size))
            return self._leases[-1]

    def share(self, lease: Lease) -> bool:
        """Hold a lease once more. False if it has been given back, and may hold other bytes."""
        with self.changed:
            lease.holders += bool(lease.holders)
            return bool(lease.holders)

    def release(self, lease: Lease) -> None:
        with self.changed:
            lease.holders -= 1
            if not lease.holders:
                self._leases.remove(lease)
            self.changed.notify_all()

    def _grant(self, end: int) -> None:
        growth = end - self._granted
        # Looking costs a millisecond, too much for every small rise in a checkpoint's size.
        if growth > 8 * MIB:
            available = available_memory()
            if growth + _RESERVE > available:
                raise CheckpointError(
                    f"A snapshot needs {format_size(growth)} more of shared memory and the uploader "
                    f"{format_size(_RESERVE)}, but this job has only {format_size(available)} left. Raise the memory "
                    "limit, or set a smaller memory_budget: a checkpoint that exceeds it is streamed through it."
                )
            self._granted = end

    def warm(self, size: int, device: torch.device | None) -> None:
        """Fault in, and pin for a CUDA `device`, the first `size` bytes, in the background."""
        size = min(size, self.capacity)
        with self.changed:
            self._grant(size)
        earlier = self._warmer
        self._warmer = threading.Thread(target=self._warm, args=(size, device, earlier), daemon=True)
        self._warmer.start()

    def _warm(self, size: int, device: torch.device | None, earlier: threading.Thread | None) -> None:
        if earlier:
            earlier.join()
        while self._warmed < size and not self._closing:
            start, end = self._warmed, min(self._warmed + _WARM_STEP, self.capacity)
            if not advise(self.address + start, end - start, MADV_POPULATE_WRITE):
                self.bytes[start : end : mmap.PAGESIZE].max()  # only a read is safe beside a running copy
            self._warmed = end
            if device is not None and (end % CHUNK == 0 or end >= size):
                self.pin(end, device)

    def pin(self, end: int, device: torch.device) -> None:
        with self._pin_lock:
            while self._can_pin and self._pinned < end:
                size = min(CHUNK, self.capacity - self._pinned)
                self._can_pin = pinning.register(self.address + self._pinned, size, device)
                if self._can_pin:
                    self._pinned += size
                else:
                    log.warning("CUDA could not pin the checkpoint arena, so copies from the GPU will be slower.")

    def close(self) -> None:
        self._closing = True
        if self._warmer:
            self._warmer.join()
        for offset in range(0, self._pinned, CHUNK):
            pinning.unregister(self.address + offset)
        # The mapping itself goes with the last tensor that views it.
        del self.bytes, self._map
        os.close(self.descriptor)

    def disown(self) -> None:
        """In a forked child: drop the descriptors that would keep the parent's memory alive."""
        identity = os.fstat(self.descriptor)
        with open(os.devnull) as null:
            # mmap keeps a duplicate of its own. Closing the map would unmap addresses that the child may reuse.
            for name in os.listdir("/dev/fd"):
                with suppress(OSError):
                    if os.path.samestat(os.fstat(int(name)), identity):
                        os.dup2(null.fileno(), int(name), inheritable=False)


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("lightning-async-ckpt")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())

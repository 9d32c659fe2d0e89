"""Shared memory that is reused from save to save.

It is one sparse file without a name, so `/dev/shm` does not limit it and it cannot outlive its
processes. Only touched pages cost memory, and leases take the lowest free addresses, which are warm.
"""

import mmap
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import torch

from .._util.memory import MADV_POPULATE_WRITE, advise, available_memory
from .._util.reporting import log
from .._util.threads import helped_by, usable_cores
from .._util.units import MIB, format_size
from ..errors import CheckpointError
from .devices import Device
from .node_memory import Claim

CHUNK = 16 * MIB  # pinned at a time, which holds up the CUDA calls of all other threads
_WARM_STEP = 4 * MIB  # short, because the kernel holds up the trainer's own allocations meanwhile
_WARMING_THREADS = 4
_RESERVE = 200 * MIB  # for the uploader


@dataclass(slots=True, eq=False)
class Lease:
    arena: "Arena"
    offset: int
    size: int
    holders: int = 1


class Arena:
    def __init__(self, capacity: int, yields: bool = False, path: str | None = None) -> None:
        """If it `yields`, it uses only as much of its `capacity` as the node's other arenas leave.

        Only a slot in a tier has a `path`.
        """
        self.capacity, self._yields, self.path = capacity, yields, path
        self.descriptor = os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600) if path else _nameless_file()
        try:
            os.ftruncate(self.descriptor, capacity)
            self._map = mmap.mmap(self.descriptor, capacity)
        except OSError as error:
            os.close(self.descriptor)
            raise CheckpointError(
                f"Could not map {format_size(capacity)} of shared memory: {error.strerror}. "
                "Raise the limits of `ulimit -v` and `ulimit -f`, or set a smaller memory_budget."
            ) from None
        if hasattr(mmap, "MADV_DONTFORK"):  # DataLoader workers have no use for it
            self._map.madvise(mmap.MADV_DONTFORK)
        with torch.inference_mode(False):
            self.bytes = torch.frombuffer(self._map, dtype=torch.uint8)
        self.address = self.bytes.data_ptr()
        self.changed = threading.Condition()
        descriptor = self.descriptor
        self._claim = Claim(lambda: os.fstat(descriptor).st_blocks * 512)
        self._leases: list[Lease] = []
        self._granted = 0  # memory was found available for this much
        self._warmed = 0
        self._pinned: dict[int, Device] = {}  # by the offset of each chunk
        self._has_warned = False
        self._warmer: threading.Thread | None = None
        self._closing = False

    def claim(self, size: int) -> bool:
        """Whether the first `size` bytes may be used, from now on."""
        with self.changed:
            return size <= self.capacity and self._claim.grow(size, insist=not self._yields)

    def claim_most(self) -> int:
        """For a state that does not fit. Returns how many bytes may be used."""
        with self.changed:
            size = self.capacity
            while not self.claim(size):  # more than once if another job comes in between
                size = min(self.capacity, self._claim.unclaimed())
            return size

    def try_lease(self, size: int, limit: int) -> Lease | None:
        """The lowest free range that ends within `limit`. Raises CheckpointError if memory has run out."""
        with self.changed:
            offset = 0
            for lease in sorted(self._leases, key=lambda lease: lease.offset):
                if lease.offset - offset >= size:
                    break
                offset = lease.offset + lease.size + -lease.size % mmap.PAGESIZE
            if offset + size > limit or not self.claim(offset + size):
                return None
            try:
                self._grant(offset + size)
            except CheckpointError:
                if offset == 0:
                    raise
                return None  # wait for the memory that is in use instead
            self._leases.append(Lease(self, offset, size))
            return self._leases[-1]

    def allocate(self, end: int) -> bool:
        """Whether the pages up to `end` may be touched."""
        return True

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

    def warm(self, size: int, device: Device | None, spare: int = 0) -> None:
        """In the background, fault in the first `size` bytes and pin them for `device`; then `spare` more, if free."""
        with self.changed:
            size = size if self.claim(size) else min(size, self.claim_most())
            self._grant(size)
            needed = size
            # A spare snapshot must not take the room of another job's only one.
            if spare and (not self._yields or size + spare <= self._claim.equal_share()) and self.claim(size + spare):
                with suppress(CheckpointError):
                    self._grant(size + spare)
                    size += spare
            is_ready = size <= self._warmed and (not device or all(map(self.is_pinned, range(0, size, CHUNK))))
            if not (is_ready or self._closing):
                arguments = needed, size, device, self._warmer
                self._warmer = threading.Thread(target=self._warm, args=arguments, daemon=True)
                self._warmer.start()

    def await_warm(self) -> None:
        if self._warmer:
            self._warmer.join()

    def _warm(self, needed: int, size: int, device: Device | None, earlier: threading.Thread | None) -> None:
        if earlier:
            earlier.join()
        # The first save may come at any moment, and one thread takes about a second for each GiB.
        steps = iter(range(self._warmed, needed, _WARM_STEP))
        helpers = min(_WARMING_THREADS, usable_cores(), (needed - self._warmed) // (4 * CHUNK)) - 1
        with helped_by(helpers, lambda: self._fault_in(steps)):
            for chunk in range(0, size, CHUNK):
                end = min(chunk + CHUNK, size)
                own = steps if end <= needed else range(max(chunk, self._warmed), end, _WARM_STEP)
                if not self._fault_in(islice(own, CHUNK // _WARM_STEP)) or self._closing or not self.allocate(end):
                    break
                self._warmed = max(self._warmed, end + -end % _WARM_STEP)
                if device and not self._pin(chunk, device):
                    device = None  # until the next save
        with self.changed:
            self._claim.post(self._claim.size)  # with what is resident now

    def _fault_in(self, starts: Iterator[int]) -> bool:
        for start in starts:
            end = min(start + _WARM_STEP, self.capacity)
            if self._closing or not self.allocate(end):
                return False
            if not advise(self.address + start, end - start, MADV_POPULATE_WRITE):
                self.bytes[start : end : mmap.PAGESIZE].max()  # only a read is safe beside a running copy
        return True

    def _pin(self, chunk: int, device: Device) -> bool:
        if chunk not in self._pinned:
            with device.in_background():
                is_registered = device.register(self.address + chunk, min(CHUNK, self.capacity - chunk))
            if is_registered:
                self._pinned[chunk] = device
            elif not self._has_warned:
                self._has_warned = True
                log.warning("CUDA could not pin the checkpoint arena, so copies from the GPU may be slower.")
        return chunk in self._pinned

    def is_pinned(self, offset: int) -> bool:
        return offset - offset % CHUNK in self._pinned

    def close(self) -> None:
        self._closing = True
        self.await_warm()
        for chunk, device in self._pinned.items():
            with device.in_background():
                device.unregister(self.address + chunk)
        self._claim.close()
        # The mapping itself goes with the last tensor that views it.
        del self.bytes, self._map
        os.close(self.descriptor)

    def disown(self) -> None:
        """In a forked child: drop the descriptors that would keep the parent's memory alive."""
        self._claim.close()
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

"""Every operation on a GPU that a snapshot needs. The harness puts a simulated device behind the same interface."""

import ctypes
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any, Protocol

import torch

from .._util.torch_internals import as_bytes


class Event(Protocol):
    def synchronize(self) -> None: ...

    def elapsed_time(self, end: Any, /) -> float:
        """In milliseconds."""


class Stream(Protocol):
    def wait_event(self, event: Any, /) -> None: ...

    def synchronize(self) -> None: ...


class Device(Protocol):
    side: Any  # the `Stream` on which snapshots leave the device

    def current_stream(self) -> Stream: ...

    def record(self, stream: Any) -> Event: ...

    def copy(self, stream: Any, target: torch.Tensor, source: torch.Tensor, blocking: bool = False) -> None:
        """Unless it is `blocking`, a target on the host must lie in one registered range."""

    def allocate(self, size: int) -> torch.Tensor | None:
        """Bytes that training's allocator has not cached for its own use; None if there is no room."""

    def capacity(self) -> int:
        """The most that this process's allocator could hold, as things are."""

    def ever_reserved(self) -> int | None:
        """The sum of all that the allocator has ever taken from the driver; None if it cannot tell."""

    def register(self, address: int, size: int) -> bool:
        """Page-lock host memory. A failure stays pending in its thread, which must then launch nothing."""

    def unregister(self, address: int) -> None: ...

    def in_background(self) -> AbstractContextManager[None]:
        """In the block, this thread's calls cannot break a graph capture in another thread."""


class Platform(Protocol):
    def device_at(self, device: torch.device) -> Device | None:
        """None for the host, and for a kind of device that has no streams."""

    def device_of(self, storage: torch.UntypedStorage) -> Device | None: ...

    def current_device(self) -> Device | None:
        """None if this process has not used one."""

    def is_pinned(self, storage: torch.UntypedStorage) -> bool: ...


CPU = torch.device("cpu")


class _CudaPlatform:
    def device_at(self, device: torch.device) -> Device | None:
        if device.type != "cuda":
            return None
        return _cuda_device(torch.cuda.current_device() if device.index is None else device.index)

    def device_of(self, storage: torch.UntypedStorage) -> Device | None:
        device = storage.device
        return None if device == CPU else self.device_at(device)  # comparing is quicker than asking for its type

    def current_device(self) -> Device | None:
        return self.device_at(torch.device("cuda")) if torch.cuda.is_initialized() else None

    def is_pinned(self, storage: torch.UntypedStorage) -> bool:
        return storage.device.type == "cpu" and as_bytes(storage).is_pinned()


platform: Platform = _CudaPlatform()

_PORTABLE = 1  # pinned for every device
_RELAXED_CAPTURE = 2


def uninitialized(size: int, device: torch.device) -> torch.Tensor:
    """Not `torch.empty`: in deterministic mode it launches a fill, which would race another stream's writes."""
    return as_bytes(torch.UntypedStorage(size, device=device))


@cache
def _cuda_device(index: int) -> Device:
    return _CudaDevice(index)


class _CudaDevice:
    def __init__(self, index: int) -> None:
        self._index, self.side = index, torch.cuda.Stream(index)
        # torch has no binding for this call.
        library, prefix = ("libamdhip64.so", "hip") if torch.version.hip else ("libcuda.so.1", "cu")
        self._exchange_capture_mode = ctypes.CDLL(library)[f"{prefix}ThreadExchangeStreamCaptureMode"]

    def current_stream(self) -> Stream:
        return torch.cuda.current_stream(self._index)

    def record(self, stream: torch.cuda.Stream) -> Event:
        event = torch.cuda.Event(enable_timing=stream != self.side, blocking=True)
        event.record(stream)
        return event

    def copy(self, stream: Any, target: torch.Tensor, source: torch.Tensor, blocking: bool = False) -> None:
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=not blocking)

    def allocate(self, size: int) -> torch.Tensor | None:
        # The allocator keeps a pool for each stream.
        with torch.cuda.stream(self.side), torch.inference_mode(False):
            try:
                return uninitialized(size, torch.device("cuda", self._index))
            except torch.cuda.OutOfMemoryError:
                return None

    def _reserved(self) -> dict[str, int]:
        return dict(torch.cuda.memory_stats_as_nested_dict(self._index)["reserved_bytes"]["all"])

    def capacity(self) -> int:
        free, total = torch.cuda.mem_get_info(self._index)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(self._index))
        return min(free + self._reserved()["current"], allowed)

    def ever_reserved(self) -> int | None:
        try:
            reserved = self._reserved()
        except (KeyError, RuntimeError):  # a pluggable allocator keeps no statistics
            return None
        is_whole = reserved["allocated"] - reserved["freed"] == reserved["current"]  # unless they were reset
        return reserved["allocated"] if is_whole else None

    def register(self, address: int, size: int) -> bool:
        return int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE)) == 0

    def unregister(self, address: int) -> None:
        torch.cuda.cudart().cudaHostUnregister(address)

    @contextmanager
    def in_background(self) -> Iterator[None]:
        mode = ctypes.c_int(_RELAXED_CAPTURE)
        self._exchange_capture_mode(ctypes.byref(mode))
        try:
            with torch.cuda.device(self._index):
                yield
        finally:
            self._exchange_capture_mode(ctypes.byref(mode))

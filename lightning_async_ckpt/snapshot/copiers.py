"""Move storages into the arena: some before the save call returns, and some behind a fence."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Protocol

from . import devices
from .arena import Arena
from .device_copy import DeviceCopy
from .devices import Device
from .host_copy import HostCopy
from .moves import Move


class Copy(Protocol):
    """Once it is constructed, training may change the storages that were not deferred."""

    def fence(self, on_host: bool) -> None:
        """On the training thread. Afterwards, work on its current stream may change the deferred storages too.

        With `on_host`, the thread itself waits, which holds for every stream.
        """

    def finish(self) -> float:
        """On any thread. Afterwards, the arena holds every byte. Returns how long training's streams were held up."""


Work = dict[Device | None, tuple[list[Move], list[Move]]]
"""By device, the moves to make at once and those to defer. All but CUDA's are under None, and only the CPU's defer."""


def start_copies(arena: Arena, moves: Iterable[Move]) -> list[Copy]:
    """With nothing deferred."""
    work: Work = defaultdict(lambda: ([], []))
    for move in moves:
        work[devices.platform.device_of(move.storage)][0].append(move)
    return start_work(arena, work, may_clone=False)


def start_work(arena: Arena, work: Work, may_clone: bool) -> list[Copy]:
    host = work.get(None, ([], []))
    _await_pinned(host[0] + host[1], list(filter(None, work)))
    on_devices = [DeviceCopy(arena, device, *moves, may_clone) for device, moves in work.items() if device]
    return [*on_devices, HostCopy(arena, *host)]


def _await_pinned(host: list[Move], in_use: list[Device]) -> None:
    """A pinned tensor may still be filling from a `non_blocking` copy."""
    current = devices.platform.current_device()
    if current and any(devices.platform.is_pinned(move.storage) for move in host):
        for device in {current, *in_use}:
            device.current_stream().synchronize()

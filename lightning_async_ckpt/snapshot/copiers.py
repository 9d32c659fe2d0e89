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


def start_copies(arena: Arena, now: Iterable[Move], later: Iterable[Move] = (), may_clone: bool = False) -> list[Copy]:
    """Storages on a device other than the CPU or CUDA must be among `now`."""
    groups: dict[Device | None, tuple[list[Move], list[Move]]] = defaultdict(lambda: ([], []))
    for when, moves in enumerate((now, later)):
        for move in moves:
            groups[devices.platform.device_of(move.storage)][when].append(move)
    host = groups.pop(None, ([], []))
    _await_pinned(host[0] + host[1], list(filter(None, groups)))
    on_devices = [DeviceCopy(arena, device, *moves, may_clone) for device, moves in groups.items() if device]
    return [*on_devices, HostCopy(arena, *host)]


def _await_pinned(host: list[Move], in_use: list[Device]) -> None:
    """A pinned tensor may still be filling from a `non_blocking` copy."""
    current = devices.platform.current_device()
    if current and any(devices.platform.is_pinned(move.storage) for move in host):
        for device in {current, *in_use}:
            device.current_stream().synchronize()

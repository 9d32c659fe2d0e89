"""Memory on a device for a quick copy, taken only from what training has provably never needed."""

import weakref
from collections import Counter

import torch

from .._util.units import MIB
from .devices import Device

_SHARE = 0.8
_MARGIN = 256 * MIB

_reserved_for_us: Counter[Device] = Counter()
_live: "weakref.WeakKeyDictionary[torch.UntypedStorage, Device]" = weakref.WeakKeyDictionary()


def room_on_device(device: Device) -> int:
    """The allocator's peak can be reset, and hides fragmentation. The sum of its reservations bounds it."""
    reserved = device.ever_reserved()
    if reserved is None:
        return 0
    most_for_training = reserved - _reserved_for_us[device]
    in_use = sum(storage.nbytes() for storage, owner in list(_live.items()) if owner is device)
    return int(_SHARE * (device.capacity() - most_for_training)) - _MARGIN - in_use


def allocate(device: Device, size: int) -> torch.UntypedStorage | None:
    if size > room_on_device(device):
        return None
    before, tensor = device.ever_reserved() or 0, device.allocate(size)
    _reserved_for_us[device] += max(0, (device.ever_reserved() or 0) - before)
    if tensor is None:
        return None
    _live[storage := tensor.untyped_storage()] = device
    return storage

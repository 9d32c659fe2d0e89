"""What the caller knows about the tensors of a save."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from ..errors import CheckpointError


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    to_local = getattr(tensor, "to_local", None)
    if to_local is None:
        return tensor
    with torch.no_grad():
        local: torch.Tensor = to_local()
    return local


def is_ordinary(tensor: torch.Tensor) -> bool:
    # The layout first: a tensor that is guarded for an earlier save then passes the fence, and gets its type back.
    plain = tensor.layout is torch.strided and type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return plain and (tensor.is_cpu or tensor.is_cuda) and not tensor.is_inference()


def own_bytes(tensor: torch.Tensor) -> torch.UntypedStorage:
    """Of a contiguous tensor, without the rest of the flat buffer that it may be a view of, and without a copy."""
    storage, start = tensor.untyped_storage(), int(tensor.storage_offset()) * tensor.itemsize
    if start + tensor.nbytes > storage.nbytes() and tensor.nbytes:
        raise CheckpointError("A tensor's memory has been freed, as FSDP does between uses. Gather it before the save.")
    return storage if tensor.nbytes == storage.nbytes() else storage[start : start + tensor.nbytes]


class Regions:
    """The memory behind some tensors, for `Ownership`.

        Regions(p for p in model.parameters() if not p.requires_grad)

    It covers their whole storages, and so every view of them too.
    """

    def __init__(self, tensors: Iterable[torch.Tensor] = ()) -> None:
        self.tensors = [local for tensor in tensors if is_ordinary(local := local_part(tensor))]
        storages = (tensor.untyped_storage() for tensor in self.tensors)
        self._ends = {storage.data_ptr(): storage.data_ptr() + storage.nbytes() for storage in storages}
        self._starts = sorted(self._ends)

    def covers(self, storage: torch.UntypedStorage) -> bool:
        if not self._starts:
            return False
        start = storage.data_ptr()
        index = bisect_right(self._starts, start)
        return index > 0 and start + storage.nbytes() <= self._ends[self._starts[index - 1]]


@dataclass(frozen=True, slots=True)
class Ownership:
    """Your promises about the tensors of a save, which make the save cheaper.

        saver.save(state, url, ownership=Ownership(deferrable=Regions(moments)))
        loss.backward()  # the moments are copied meanwhile
        saver.fence()
        optimizer.step()

    `deferrable` tensors must not change before the next `Saver.fence`. `frozen` ones may stay on S3 between saves.
    """

    # Nothing changes these before the caller's next `Saver.fence`, so they are copied in the background.
    deferrable: Regions = field(default_factory=Regions)
    # These will probably be the same next time. They go first in the file, where they can stay on the server.
    frozen: Regions = field(default_factory=Regions)
    # Training has not run long enough to show how much of its device's memory it needs.
    needs_all_memory: bool = False


def bytes_of(tensors: Iterable[torch.Tensor]) -> int:
    return sum(local.nbytes for tensor in tensors if is_ordinary(local := local_part(tensor)))

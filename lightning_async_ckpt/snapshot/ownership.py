"""What the caller knows about the tensors of a save."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from ..errors import CheckpointError

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    to_local = getattr(tensor, "to_local", None)
    if to_local is None:
        return tensor
    with torch.no_grad():
        local: torch.Tensor = to_local()
    return local


def ordinary_parts(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """This rank's part of each, if that is a plain, dense tensor on the CPU or on CUDA."""
    parts, strided = [each if type(each) in PLAIN_TYPES else local_part(each) for each in tensors], torch.strided
    # The layout first: a tensor that is guarded for an earlier save then passes the fence, and gets its type back.
    return [
        part
        for part in parts
        if part.layout is strided and type(part) in PLAIN_TYPES and (part.is_cpu or part.is_cuda)
        if not part.is_inference()
    ]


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
        self.tensors = ordinary_parts(tensors)
        storages = map(torch.Tensor.untyped_storage, self.tensors)
        self._ends = {(start := storage.data_ptr()): start + storage.nbytes() for storage in storages}
        self._starts = sorted(self._ends)

    def covers(self, storage: torch.UntypedStorage) -> bool:
        if not self._starts:
            return False
        start = storage.data_ptr()
        if (end := self._ends.get(start)) is None:
            index = bisect_right(self._starts, start)
            end = self._ends[self._starts[index - 1]] if index else -1
        return start + storage.nbytes() <= end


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
    return sum(part.nbytes for part in ordinary_parts(tensors))

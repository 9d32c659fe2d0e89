"""Open an archive without its tensors' bytes, and read only those that are asked for."""

import pickle
import warnings
from collections.abc import Callable, Collection, Iterator
from types import SimpleNamespace
from typing import Any

import torch

from .._util.reporting import log
from .._util.torch_internals import pickle_state, unpickle_state
from ..format.directory import Record, read_directory
from ..format.ranges import read_checked, read_records
from ..storage.base import Reader
from .buffers import Buffers


class Absent:
    """Stands for an object whose class is not at hand."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def __reduce__(self) -> Any:
        raise pickle.PicklingError("it was never loaded")


class TolerantUnpickler(pickle.Unpickler):
    """The weights can be read without the training script's own classes."""

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError):
            return Absent


class LazyArchive:
    """The tensors in `state` lie on untouched memory, which costs nothing and holds nothing until `fill`."""

    def __init__(
        self,
        reader: Reader,
        unpickler: type[pickle.Unpickler],
        concurrency: int,
        tick: Callable[[int], object],
        weights_only: bool | None = False,
    ) -> None:
        self._reader, self._concurrency, self._tick = reader, concurrency, tick
        directory = read_directory(reader)
        self.stamp, records = directory.stamp, directory.records
        self._buffers = buffers = Buffers(records.values())
        self._records = {storage.data_ptr(): records[name] for name, storage in buffers.storages.items()}
        self._filled: set[Record] = set()
        small = [record for name, record in records.items() if name not in buffers.storages]
        read_records(reader, small, buffers.views, concurrency)
        module = SimpleNamespace(Unpickler=unpickler)
        self.state = unpickle_state(reader.url, buffers.skeleton(), dict(buffers.storages), "cpu", weights_only, module)

    def fill(self, value: Any) -> Any:
        """Read the tensors in `value`, a part of `state`."""
        records = [self._records[storage.data_ptr()] for storage in pickle_state(value)[1] if storage.nbytes()]
        records = [record for record in records if record not in self._filled]
        self._filled.update(records)
        read_records(self._reader, records, self._buffers.views, self._concurrency, self._tick)
        return value

    def fill_keys(self, keys: Collection[str]) -> dict[str, Any]:
        """Those items of `state`, less any that hold an `Absent` object."""
        filled = {}
        for key in (key for key in self.state if key in keys):
            try:
                filled[key] = self.fill(self.state[key])
            except pickle.PicklingError:
                log.warning(
                    "%r of %s is left out: it holds a class that cannot be imported here.", key, self._reader.url
                )
        return filled

    def place_of(self, tensor: torch.Tensor) -> tuple[Record, int]:
        """The record of one tensor of `state`, and the offset of that record's data in the file."""
        record = self._records[tensor.untyped_storage().data_ptr()]
        return record, record.locate(self._reader)

    def copy(self, tensor: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        """Read one tensor of `state` into a dense `target`, so that the archive need not keep it."""
        if tensor.nbytes != tensor.untyped_storage().nbytes():  # a flat buffer is read once for all its views
            return target.copy_(self.fill(tensor).detach())
        rest = target.view(-1)
        for piece in self.stream(tensor):
            rest[: len(piece)], rest = piece.detach(), rest[len(piece) :]
        return target

    def stream(self, tensor: torch.Tensor) -> Iterator[torch.Tensor]:
        """The elements of one tensor of `state`, in flat pieces. The checksum is checked after the last."""
        if not tensor.numel():
            return
        if not tensor.is_contiguous():
            yield self.fill(tensor).reshape(-1)
            return
        skip, wanted = tensor.storage_offset(), tensor.numel()
        record, offset = self.place_of(tensor)
        problem = f"{self._reader.url} is corrupt: record {record.name} does not match its checksum."
        for data in read_checked(self._reader, offset, record.size, record.crc, self._concurrency, problem):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about read-only memory, which is only read
                piece = torch.frombuffer(data, dtype=tensor.dtype)
            piece, skip = piece[skip : skip + wanted], max(0, skip - len(piece))
            wanted -= len(piece)
            self._tick(piece.nbytes)
            yield piece

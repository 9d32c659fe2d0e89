"""Open an archive without its tensors' bytes, and read only those that are asked for."""

import pickle
import warnings
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from zlib_ng.zlib_ng import crc32

from ..archive.directory import Record, read_directory
from ..errors import CorruptCheckpointError
from ..storage.base import Reader
from ..torch_internals import pickle_state, unpickle_state
from .loader import allocate, views_of
from .ranges import read_records, read_span


class LazyArchive:
    """The tensors in `state` lie on untouched memory, which costs nothing and holds nothing until `fill`."""

    def __init__(
        self, reader: Reader, unpickler: type[pickle.Unpickler], concurrency: int, tick: Callable[[int], object]
    ) -> None:
        self._reader, self._concurrency, self._tick = reader, concurrency, tick
        directory = read_directory(reader)
        self.stamp, records = directory.stamp, directory.records
        self._storages = allocate(records.values())
        self._records = {storage.data_ptr(): records[name] for name, storage in self._storages.items()}
        self._filled: set[Record] = set()
        small = {name: bytearray(record.size) for name, record in records.items() if name not in self._storages}
        buffers = {name: memoryview(data) for name, data in small.items()}
        read_records(reader, [records[name] for name in small], buffers, concurrency)
        skeleton = {name: bytes(data) for name, data in small.items()}
        module = SimpleNamespace(Unpickler=unpickler)
        self.state = unpickle_state(reader.url, skeleton, dict(self._storages), "cpu", False, module)

    def fill(self, value: Any) -> Any:
        """Read the tensors in `value`, a part of `state`."""
        records = [self._records[storage.data_ptr()] for storage in pickle_state(value)[1] if storage.nbytes()]
        records = [record for record in records if record not in self._filled]
        self._filled.update(records)
        buffers = views_of({record.name: self._storages[record.name] for record in records})
        read_records(self._reader, records, buffers, self._concurrency)
        return value

    def stream(self, tensor: torch.Tensor) -> Iterator[torch.Tensor]:
        """The elements of one tensor of `state`, in flat pieces. The checksum is checked after the last."""
        if not tensor.numel():
            return
        if not tensor.is_contiguous():
            yield self.fill(tensor).reshape(-1)
            return
        skip, wanted = tensor.storage_offset(), tensor.numel()
        for data in self._read(self._records[tensor.untyped_storage().data_ptr()]):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about read-only memory, which is only read
                piece = torch.frombuffer(data, dtype=tensor.dtype)
            piece, skip = piece[skip : skip + wanted], max(0, skip - len(piece))
            wanted -= len(piece)
            self._tick(piece.nbytes)
            yield piece

    def _read(self, record: Record) -> Iterator[bytes]:
        crc = 0
        for data in read_span(self._reader, record.locate(self._reader), record.size, self._concurrency):
            crc = crc32(data, crc)
            yield data
        if record.crc not in (None, crc):
            raise CorruptCheckpointError(
                f"{self._reader.url} is corrupt: record {record.name} does not match its checksum."
            )

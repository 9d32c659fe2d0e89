"""Memory for the records of an archive."""

from collections.abc import Iterable

import torch

from .._util.memory import MADV_HUGEPAGE, advise, view_of
from .._util.units import MIB
from ..format.directory import Record


class Buffers:
    """Tensor records get untouched storages, which cost nothing until they are read into."""

    def __init__(self, records: Iterable[Record]) -> None:
        self.storages: dict[str, torch.UntypedStorage] = {}
        self.views: dict[str, memoryview] = {}
        for record in records:
            if not record.name.startswith("data/"):
                self.views[record.name] = memoryview(bytearray(record.size))
                continue
            storage = self.storages[record.name] = torch.UntypedStorage(record.size)
            self.views[record.name] = view_of(storage.data_ptr(), record.size)
            if record.size >= 2 * MIB:  # page faults would otherwise cost more than the download
                advise(storage.data_ptr(), record.size, MADV_HUGEPAGE)

    def skeleton(self) -> dict[str, bytes]:
        return {name: bytes(view) for name, view in self.views.items() if name not in self.storages}

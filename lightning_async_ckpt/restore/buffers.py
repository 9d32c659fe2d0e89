"""Memory for the records of an archive."""

from collections.abc import Iterable
from typing import Any

import torch

from .._util.memory import MADV_HUGEPAGE, advise, view_of
from .._util.torch_internals import unpickle_state
from .._util.units import MIB
from ..format.directory import Record


def untouched_storage(size: int) -> tuple[torch.UntypedStorage, memoryview]:
    storage = torch.UntypedStorage(size)
    if size >= 2 * MIB:  # page faults would otherwise cost more than the download
        advise(storage.data_ptr(), size, MADV_HUGEPAGE)
    return storage, view_of(storage.data_ptr(), size)


class Buffers:
    """Tensor records get untouched storages, which cost nothing until they are read into."""

    def __init__(self, records: Iterable[Record]) -> None:
        self.storages: dict[str, torch.UntypedStorage] = {}
        self.views: dict[str, memoryview] = {}
        for record in records:
            if not record.name.startswith("data/"):
                self.views[record.name] = memoryview(bytearray(record.size))
                continue
            self.storages[record.name], self.views[record.name] = untouched_storage(record.size)

    def skeleton(self) -> dict[str, bytes]:
        return {name: bytes(view) for name, view in self.views.items() if name not in self.storages}

    def unpickle(self, url: str, map_location: Any, weights_only: bool | None) -> Any:
        """Once: the result takes the storages."""
        return unpickle_state(url, self.skeleton(), self.storages, map_location, weights_only)

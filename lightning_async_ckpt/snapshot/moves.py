"""Some bytes of a storage, and their place in the arena."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from .._util.torch_internals import as_bytes
from ..errors import CheckpointError


class Move(NamedTuple):
    storage: torch.UntypedStorage
    start: int
    size: int
    target: int  # in the arena

    def split(self, boundary: int) -> Iterator["Move"]:
        """Pieces that cross no multiple of `boundary` in the arena."""
        done = 0
        while done < self.size:
            size = min(self.size - done, boundary - (self.target + done) % boundary)
            yield Move(self.storage, self.start + done, size, self.target + done)
            done += size

    def source(self) -> torch.Tensor:
        return as_bytes(self.storage)[self.start : self.start + self.size]

    def check_source(self) -> None:
        if self.storage.nbytes() < self.start + self.size:
            raise CheckpointError("a tensor was freed before it had been copied. Set defer='none'.")

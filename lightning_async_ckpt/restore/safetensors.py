"""Load a safetensors file from a store, verified, into one buffer."""

import json
import math
from collections.abc import Callable

import torch

from ..errors import CorruptCheckpointError
from ..format.files.safetensors import DTYPES, METADATA
from ..format.manifest import StoredFile
from ..format.verify import checked_pieces
from ..storage.base import Reader

_TORCH_NAMES = {stored: name for name, stored in DTYPES.items()}


def load(
    reader: Reader, expected: StoredFile, concurrency: int, tick: Callable[[int], object]
) -> dict[str, torch.Tensor]:
    """The library reads only local files, or else makes two more copies."""
    data = bytearray()
    for piece in checked_pieces(reader, expected, concurrency):
        data += piece
        tick(len(piece))
    try:
        start = 8 + int.from_bytes(data[:8], "little")
        body, tensors = memoryview(data)[start:], {}
        for name, entry in json.loads(data[8:start]).items():
            if name != METADATA:
                dtype, shape = getattr(torch, _TORCH_NAMES[entry["dtype"]]), entry["shape"]
                own = body[slice(*entry["data_offsets"])]
                flat = torch.frombuffer(own, dtype=dtype) if math.prod(shape) else torch.empty(0, dtype=dtype)
                tensors[name] = flat.view([*shape[:-1], -1] if entry["dtype"] == "F4" else shape)
        return tensors
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise CorruptCheckpointError(
            f"{reader.url} is not a safetensors file that torch can read: {error!r}."
        ) from None

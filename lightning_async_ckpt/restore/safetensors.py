"""Load a safetensors file from a store, verified, a tensor at a time."""

import json
import math
from collections.abc import Callable, Iterator

import torch

from ..errors import CheckpointError, CorruptCheckpointError
from ..format.files.safetensors import DTYPES, METADATA
from ..format.manifest import StoredFile
from ..format.verify import checked_pieces
from ..storage.base import Reader

_TORCH_NAMES = {stored: name for name, stored in DTYPES.items()}


def one_by_one(
    reader: Reader, expected: StoredFile, concurrency: int, tick: Callable[[int], object]
) -> Iterator[tuple[str, torch.Tensor]]:
    """The checksum is checked after the last. The library reads only local files, or else makes two more copies."""
    pieces, rest = checked_pieces(reader, expected, concurrency), memoryview(b"")

    def take(size: int) -> bytearray:
        nonlocal rest
        data = bytearray()
        while len(data) < size:
            rest = rest or memoryview(next(pieces))
            piece, rest = rest[: size - len(data)], rest[size - len(data) :]
            data += piece
            tick(len(piece))
        return data

    try:
        header = json.loads(take(int.from_bytes(take(8), "little")))
        header.pop(METADATA, None)
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            dtype, shape = getattr(torch, _TORCH_NAMES[entry["dtype"]]), entry["shape"]
            start, end = entry["data_offsets"]
            flat = torch.frombuffer(take(end - start), dtype=dtype) if math.prod(shape) else torch.empty(0, dtype=dtype)
            yield name, flat.view([*shape[:-1], -1] if entry["dtype"] == "F4" else shape)
    except CheckpointError:
        raise
    except (AttributeError, KeyError, RuntimeError, StopIteration, TypeError, ValueError) as error:
        raise CorruptCheckpointError(
            f"{reader.url} is not a safetensors file that torch can read: {error!r}."
        ) from None
    for _ in pieces:  # to the checksum
        pass

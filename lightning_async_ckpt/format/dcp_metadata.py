"""Write `torch.distributed.checkpoint`'s `.metadata` without torch.

Stock DCP gathers every rank's plan with a collective. Here the plans travel in the receipts, and
the uploader of rank 0, which has no torch, spells out the pickle that torch would have written.
"""

import pickle
import posixpath
from typing import Any, TypedDict

_METADATA = "torch.distributed.checkpoint.metadata"


class Item(TypedDict):
    """One tensor chunk or pickled object in a rank's file. The last four are None for an object."""

    key: str
    path: list[str | int]
    file: str
    offset: int
    length: int
    dtype: str | None
    shape: list[int] | None
    chunk_offsets: list[int] | None
    chunk_sizes: list[int] | None


class _Opcodes(bytes):
    """A finished piece of a pickle."""


def _encode(value: Any) -> bytes:
    if isinstance(value, _Opcodes):
        return value
    if isinstance(value, dict):
        pairs = b"".join(_encode(key) + _encode(item) for key, item in value.items())
        return pickle.EMPTY_DICT + pickle.MARK + pairs + pickle.SETITEMS
    if isinstance(value, list | tuple):
        return pickle.MARK + b"".join(map(_encode, value)) + (pickle.LIST if isinstance(value, list) else pickle.TUPLE)
    if isinstance(value, str):
        text = value.encode(errors="surrogatepass")
        return pickle.BINUNICODE + len(text).to_bytes(4, "little") + text
    return pickle.dumps(value, protocol=2)[2:-1]


def _name(module: str, name: str) -> _Opcodes:
    return _Opcodes(pickle.GLOBAL + f"{module}\n{name}\n".encode())


def _call(module: str, name: str, *arguments: Any) -> _Opcodes:
    return _Opcodes(_name(module, name) + _encode(arguments) + pickle.REDUCE)


def _size(dimensions: list[int] | None) -> _Opcodes | None:
    return None if dimensions is None else _call("torch", "Size", dimensions)


def build(folder: str, plans: list[list[Item]]) -> bytes:
    by_key: dict[str, list[Item]] = {}
    places = {}
    for item in (item for plan in plans for item in plan):
        index = _call(_METADATA, "MetadataIndex", item["key"], _size(item["chunk_offsets"]))
        if index in places:  # replicas in different process groups do not know of each other
            continue
        by_key.setdefault(item["key"], []).append(item)
        place = (posixpath.join(folder, item["file"]), item["offset"], item["length"])
        places[index] = _call("torch.distributed.checkpoint.filesystem", "_StorageInfo", *place)
    entries = {key: _describe(items) for key, items in by_key.items()}
    paths = {key: tuple(items[0]["path"]) for key, items in by_key.items()}
    return pickle.PROTO + b"\x02" + _call(_METADATA, "Metadata", entries, paths, places) + pickle.STOP


def _describe(items: list[Item]) -> _Opcodes:
    dtype = items[0]["dtype"]
    if dtype is None:
        return _call(_METADATA, "BytesStorageMetadata")
    chunks = [
        _call(_METADATA, "ChunkStorageMetadata", _size(item["chunk_offsets"]), _size(item["chunk_sizes"]))
        for item in items
    ]
    properties = _call(_METADATA, "TensorProperties", _name("torch", dtype))
    return _call(_METADATA, "TensorStorageMetadata", properties, _size(items[0]["shape"]), chunks)

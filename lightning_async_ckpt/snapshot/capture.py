"""Freeze all of a file but its tensors' bytes."""

import builtins
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._util.memory import without_collections
from .._util.torch_internals import pickle_state
from ..errors import CheckpointError
from ..format import styles
from ..format.files.layout import Layout, PlainBytes
from ..format.files.safetensors import DTYPES, METADATA, Safetensors
from ..format.files.torch_zip import TorchZip
from ..format.manifest import MANIFEST, Shard
from ..format.spans import Span
from ..storage import urls
from .ownership import Regions, own_bytes
from .trained import addresses_of


def _storage_of(data: memoryview) -> torch.UntypedStorage:
    return torch.frombuffer(data, dtype=torch.uint8).untyped_storage() if data else torch.UntypedStorage(0)


def _copy_of(data: bytes) -> torch.UntypedStorage:
    return _storage_of(memoryview(bytearray(data)))


_FIXED_RECORDS = [("byteorder", _copy_of(sys.byteorder.encode())), ("version", _copy_of(b"3\n"))]
_SAFETENSORS_DTYPES = {getattr(torch, name): (place, name) for place, name in enumerate(DTYPES) if hasattr(torch, name)}


@dataclass(frozen=True, slots=True)
class Capture:
    """One file of a checkpoint. Its tensors are not copied yet, so hand it to a `Saver` before they change.

    >>> files = {"model.safetensors": [Capture.safetensors(weights)], "optimizer.pt": [Capture.of(moments)]}
    """

    layout: Layout
    storages: Sequence[torch.UntypedStorage]  # one for each of the layout's records
    # Of the trained parameters and optimizer state in it. Holding their views would count as the script's aliases.
    trained: Sequence[Span] = ()

    @classmethod
    @without_collections()
    def of(cls, state: Any, frozen: Regions | None = None, trained: Regions | None = None) -> "Capture":
        """What `torch.save(state)` would write."""
        skeleton, storages = pickle_state(state)
        sizes = [storage.nbytes() for storage in storages]
        # In the order in which `torch.load` reads them: from a bucket, each seek costs it a block of 50 MiB.
        keys = list(range(len(storages)))
        if frozen and frozen.tensors:  # these go first, so that their offsets hold from one checkpoint to the next
            keys.sort(key=lambda key: not frozen.covers(storages[key]))
        last = [("data.pkl", _storage_of(skeleton)), *_FIXED_RECORDS]
        records = [(f"data/{key}", sizes[key]) for key in keys] + [(name, each.nbytes()) for name, each in last]
        in_order = [storages[key] for key in keys] + [storage for _, storage in last]
        return cls(TorchZip(tuple(records)), in_order, addresses_of(trained.tensors) if trained else ())

    @classmethod
    def safetensors(
        cls,
        tensors: Mapping[str, torch.Tensor],
        metadata: Mapping[str, str] | None = None,
        trained: Regions | None = None,
    ) -> "Capture":
        """What `safetensors.torch.save_file` would write. Unlike it, this takes tied and non-contiguous tensors."""
        if not all(isinstance(text, str) for pair in (metadata or {}).items() for text in pair):
            raise CheckpointError(f"The metadata of a safetensors file can hold only strings: {metadata}.")
        records, storages, checked = [], [], list(trained.tensors if trained else ())
        for name in sorted(tensors, key=lambda name: (_place_in_safetensors(name, tensors[name]), name)):
            tensor = tensors[name]
            dense = tensor.resolve_conj().resolve_neg().contiguous()
            if dense is not tensor and trained and trained.covers(tensor.untyped_storage()):
                checked.append(dense)
            records.append((name, _SAFETENSORS_DTYPES[dense.dtype][1], tuple(dense.shape), dense.nbytes))
            storages.append(own_bytes(dense if dense.is_cuda else dense.cpu()))
        layout = Safetensors(tuple(records), None if metadata is None else dict(metadata))
        return cls(layout, storages, addresses_of(checked))

    @classmethod
    def bytes(cls, data: builtins.bytes) -> "Capture":
        """A file of these bytes."""
        storage = _copy_of(data)
        return cls(PlainBytes((storage.nbytes(),)), [storage])


def _place_in_safetensors(name: str, value: Any) -> int:
    if not isinstance(value, torch.Tensor):
        problem = "is not a tensor"
    elif value.layout is not torch.strided or value.is_meta or type(value).__torch_dispatch__ is not _PLAIN_DISPATCH:
        problem = "is a sparse, meta, distributed or wrapped tensor"
    elif value.dtype not in _SAFETENSORS_DTYPES:
        problem = f"has the type {value.dtype}"
    elif not isinstance(name, str) or name == METADATA:
        problem = "is no name for a tensor"
    else:
        return _SAFETENSORS_DTYPES[value.dtype][0]
    raise CheckpointError(f"{name} {problem}, so safetensors cannot hold it. Use a torch file, such as .ckpt or .pt.")


_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


@dataclass(frozen=True, slots=True)
class RankFiles:
    """All that one rank stores for one checkpoint."""

    files: Mapping[str, Sequence[Capture]]  # by name inside a sharded checkpoint's folder; "" for a single file
    shard: Shard | None = None

    @classmethod
    def single(cls, state: Any, frozen: Regions | None = None) -> "RankFiles":
        return cls({"": [Capture.of(state, frozen)]})

    @classmethod
    def folder(
        cls,
        files: Mapping[str, Sequence[Capture]],
        rank: int = 0,
        world_size: int = 1,
        last: Mapping[str, bytes] | None = None,
        dcp: Mapping[str, Any] | None = None,
    ) -> "RankFiles":
        """This rank's share of a folder of stock files.

        Rank 0's small `last` files are written, in their order, once all others are stored. `dcp` has this rank's
        plan for each subfolder that needs a `.metadata`.
        """
        reserved = (MANIFEST, styles.FOLDER.pointer)
        for name in (*files, *(last or ()), *(dcp or ())):
            if not urls.is_safe_name(name) or name in reserved or name.startswith(urls.BOOKKEEPING):
                raise CheckpointError(f"{name!r} cannot be the name of a file in a checkpoint's folder.")
        if early := files.keys() & styles.POINTERS:
            raise CheckpointError(f"{early.pop()} makes a folder look finished, so it must be among the `last` files.")
        if last and rank:
            raise CheckpointError(f"Only rank 0 can write the `last` files, and rank {rank} has {', '.join(last)}.")
        return cls(files, Shard(rank, world_size, styles.FOLDER.name, styles.FOLDER_TAG, True, dict(last or {}), dcp))

    def storages(self) -> list[torch.UntypedStorage]:
        return [storage for captures in self.files.values() for capture in captures for storage in capture.storages]

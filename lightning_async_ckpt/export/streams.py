"""Read a model's weights one at a time, so that a model of any size needs little memory. No stored code is run."""

import pickle
import re
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch

from .._util.units import MIB
from ..format import styles
from ..format.catalog import Checkpoint
from ..restore import safetensors
from ..restore.lazy import Absent, LazyArchive
from ..sharded.deepspeed import consolidate
from ..storage import urls
from ..storage.base import Store
from .weights import CONCURRENCY, Wanted, key_in_file, model_in_folder, open_dcp

Named = Iterator[tuple[str, Any]]
IsWanted = Callable[[str], object]

_BATCH = 64 * MIB
_OF_TENSORS = re.compile(
    r"torch\._utils\._rebuild_(tensor(_v\d)?|parameter(_with_state)?)|torch\._tensor\._rebuild_from_type_v2"
    r"|torch\.(Size|Tensor|nn\.parameter\.Parameter|storage\.UntypedStorage)|collections\.OrderedDict"
    r"|(builtins|__builtin__)\.set"
)


class _Anything(Absent):
    def __call__(self, *arguments: Any) -> "_Anything":
        return self

    def extend(self, items: Any) -> None:
        pass


class _TensorsOnly(pickle.Unpickler):
    """Whatever else a checkpoint holds is passed over, and none of its modules is imported."""

    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        return super().find_class(module, name) if is_dtype or _OF_TENSORS.fullmatch(f"{module}.{name}") else _Anything


def one_by_one(store: Store, found: Checkpoint, wanted: Wanted, is_wanted: IsWanted) -> Named:
    """By their stored names. It may give unwanted ones too. Trust none of them until the iteration has ended."""
    return _READERS[found.kind](store, found, wanted, is_wanted)


def is_unreadable(value: Any) -> bool:
    return isinstance(value, Absent)


def _of_file(store: Store, found: Checkpoint, wanted: Wanted, is_wanted: IsWanted) -> Named:
    with closing(store.open(found.url)) as reader:
        archive = LazyArchive(reader, _TensorsOnly, CONCURRENCY, wanted.tick)
        key = key_in_file(found, archive.state, wanted)
        for name, value in (archive.state if key is None else archive.state[key]).items():
            is_read = isinstance(value, torch.Tensor) and is_wanted(name)
            yield name, archive.copy(value, torch.empty(value.shape, dtype=value.dtype)) if is_read else value


def _of_deepspeed(store: Store, found: Checkpoint, wanted: Wanted, is_wanted: IsWanted) -> Named:
    return consolidate.one_by_one(store, found, _TensorsOnly, wanted.tick)


def _of_dcp(store: Store, found: Checkpoint, wanted: Wanted, is_wanted: IsWanted) -> Named:
    reader, key, names = open_dcp(store, found, wanted)
    stored, batches, size = reader.read_metadata().state_dict_metadata, list[list[str]]([[]]), 0
    for flat in (f"{key}.{name}" for name in names if is_wanted(name)):
        if hasattr(stored[flat], "size"):  # a tensor
            batches[-1].append(flat)
            if (size := size + stored[flat].size.numel() * stored[flat].properties.dtype.itemsize) >= _BATCH:
                batches, size = [*batches, []], 0
    for batch in filter(None, batches):
        for flat, tensor in reader.read_whole(batch, None).items():
            wanted.tick(tensor.nbytes)
            yield flat.removeprefix(f"{key}."), tensor


def _of_folder(store: Store, found: Checkpoint, wanted: Wanted, is_wanted: IsWanted) -> Named:
    assert found.folder and found.manifest
    if isinstance(names := model_in_folder(store, found, wanted), Checkpoint):
        yield from one_by_one(store, names, wanted, is_wanted)
        return
    for name in names:
        url = urls.join(found.folder, name)
        if name.endswith(".bin"):
            yield from _of_file(store, replace(found, url=url), wanted, is_wanted)
            continue
        with closing(store.open(url)) as reader:
            yield from safetensors.one_by_one(reader, found.manifest.files[name], CONCURRENCY, wanted.tick)


_READERS: dict[str, Callable[[Store, Checkpoint, Wanted, IsWanted], Named]] = {
    "file": _of_file,
    styles.FOLDER.name: _of_folder,
    styles.DEEPSPEED.name: _of_deepspeed,
    styles.DCP.name: _of_dcp,
}

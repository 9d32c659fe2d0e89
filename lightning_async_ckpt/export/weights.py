"""Read a model's weights, and no more of a checkpoint than they need."""

import re
from argparse import Namespace
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import product
from pathlib import PosixPath, PurePosixPath
from typing import Any

import torch

from ..checkpointer.position.tracker import KEY
from ..checkpointer.record.model import MODEL_KEYS
from ..distributed.ranks import Ranks
from ..errors import CheckpointError
from ..format import catalog, styles
from ..format.catalog import Checkpoint
from ..restore import safetensors
from ..restore.lazy import LazyArchive, TolerantUnpickler
from ..restore.sources import Sources
from ..sharded.deepspeed.consolidate import consolidate
from ..storage import urls
from ..storage.base import Store

_TRAINING_KEYS = ("optimizer_states", "lr_schedulers", "callbacks", KEY)
CONCURRENCY = 16
# Common among hyperparameters, and they only hold values. Python 3.13 pickles paths under `pathlib._local`.
_PLAIN_CLASSES: list[Any] = [
    (Namespace, "argparse.Namespace"),
    *((kind, f"pathlib{module}.{kind.__name__}") for kind in (PosixPath, PurePosixPath) for module in ("", "._local")),
    *((dict, f"{package}.utilities.data.AttributeDict") for package in ("lightning.fabric", "lightning_fabric")),
]


@dataclass(frozen=True, slots=True)
class Wanted:
    dtype: torch.dtype | None = None  # of floating-point tensors. By default, the stored one
    key: str | None = None  # of the model, in the checkpoint's dictionary
    prefix: str = ""  # only the weights below it, and without it
    with_extras: bool = True  # such as the hyperparameters
    weights_only: bool | None = True  # as for `torch.load`
    tick: Callable[[int], object] = lambda size: None
    likely_key: str | None = None  # where the run's record says that the model is

    def rename(self, names: list[str]) -> dict[str, str]:
        """The new name of each weight that is wanted."""
        prefix = self.prefix.removesuffix(".") + "." if self.prefix else ""
        chosen = {name: name.removeprefix(prefix) for name in names if name.startswith(prefix)}
        if prefix and not chosen:
            starts = ", ".join(list(dict.fromkeys(name.partition(".")[0] for name in names))[:10])
            raise CheckpointError(f"No weight's name starts with {prefix!r}. They start with: {starts}.")
        return chosen


Weights = dict[str, Any]


def read(store: Store, found: Checkpoint, wanted: Wanted) -> tuple[Weights, dict[str, Any]]:
    """The model's state dict, and what else the checkpoint holds that is not for training.

    Raises pickle.UnpicklingError for what `weights_only` forbids.
    """
    allowed = torch.serialization.get_safe_globals()  # which must outlast this
    with torch.serialization.safe_globals([plain for plain in _PLAIN_CLASSES if plain not in allowed]):
        return _READERS[found.kind](store, found, wanted)


def _of_deepspeed(store: Store, found: Checkpoint, wanted: Wanted) -> tuple[Weights, dict[str, Any]]:
    weights, extras = consolidate(store, found, wanted.dtype or torch.float32, wanted.tick, wanted.weights_only)
    extras.pop(KEY, None)
    return {new: weights[old] for old, new in wanted.rename(list(weights)).items()}, extras


def _model_key(found: Checkpoint, models: list[str], wanted: Wanted) -> str:
    for key in [wanted.key] if wanted.key else (wanted.likely_key, *MODEL_KEYS, *(models if len(models) == 1 else ())):
        if key and key in models:
            return key
    choice = (
        f"Name one of {', '.join(models)} with --key, or `key=` in a call." if models else "It holds no state dict."
    )
    raise CheckpointError(f"It is not clear which part of {found.url} is the model. {choice}")


def _is_state_dict(value: Any) -> bool:
    return isinstance(value, Mapping) and any(isinstance(item, torch.Tensor) for item in value.values())


def _extras(archive: LazyArchive, wanted: Wanted, model_key: str | None) -> dict[str, Any]:
    def is_extra(key: str, value: Any) -> bool:
        return key not in (model_key, *_TRAINING_KEYS) and not (isinstance(value, Mapping) and "param_groups" in value)

    return archive.fill_keys(
        [key for key, value in archive.state.items() if wanted.with_extras and is_extra(key, value)]
    )


def key_in_file(found: Checkpoint, state: Any, wanted: Wanted) -> str | None:
    """None if the file is a bare state dict."""
    models = [key for key, value in state.items() if _is_state_dict(value)] if isinstance(state, Mapping) else []
    return None if _is_state_dict(state) and not (models or wanted.key) else _model_key(found, models, wanted)


def _of_file(store: Store, found: Checkpoint, wanted: Wanted) -> tuple[Weights, dict[str, Any]]:
    with closing(store.open(found.url)) as reader:
        archive = LazyArchive(reader, TolerantUnpickler, CONCURRENCY, wanted.tick, wanted.weights_only)
        key = key_in_file(found, archive.state, wanted)
        stored = archive.state if key is None else archive.state[key]
        weights = archive.fill({new: stored[old] for old, new in wanted.rename(list(stored)).items()})
        extras = {} if key is None else _extras(archive, wanted, key)
    return _converted(weights, wanted), extras


def _converted(weights: Weights, wanted: Wanted) -> Weights:
    converted: dict[Any, torch.Tensor] = {}  # so that tied weights stay tied
    for name, value in weights.items():
        if wanted.dtype and isinstance(value, torch.Tensor) and value.is_floating_point():
            place = (value.data_ptr(), value.shape, value.stride())
            weights[name] = converted[place] = converted[place] if place in converted else value.to(wanted.dtype)
    return weights


def open_dcp(store: Store, found: Checkpoint, wanted: Wanted) -> tuple[Any, str, list[str]]:
    """Its reader, the model's key, and the names below that."""
    from ..sharded.dcp.reader import StoreReader

    assert found.folder
    reader = StoreReader(Ranks(), Sources(store, CONCURRENCY), found, wanted.weights_only)
    paths = reader.read_metadata().planner_data or {}
    optimizers = {path[0] for path in paths.values() if path[1:2] == ("param_groups",)}
    key = _model_key(found, list(dict.fromkeys(p[0] for p in paths.values() if p[0] not in optimizers)), wanted)
    return reader, key, [flat.removeprefix(f"{key}.") for flat, path in paths.items() if path[0] == key]


def _of_dcp(store: Store, found: Checkpoint, wanted: Wanted) -> tuple[Weights, dict[str, Any]]:
    reader, key, stored = open_dcp(store, found, wanted)
    names = wanted.rename(stored)
    values = reader.read_whole([f"{key}.{name}" for name in names], wanted.dtype)
    wanted.tick(sum(value.nbytes for value in values.values() if isinstance(value, torch.Tensor)))
    extras = {}
    if any(file.url == catalog.extras_of(found) for file in found.files):
        with closing(store.open(catalog.extras_of(found))) as file:
            archive = LazyArchive(file, TolerantUnpickler, CONCURRENCY, wanted.tick, wanted.weights_only)
            extras = _extras(archive, wanted, None)
    return {new: values[f"{key}.{old}"] for old, new in names.items()}, extras


def model_in_folder(store: Store, found: Checkpoint, wanted: Wanted) -> list[str] | Checkpoint:
    """The names of the files that `from_pretrained` would load, or else the shards in a subfolder."""
    assert found.folder and found.manifest
    files, place = found.manifest.files, wanted.likely_key or ""
    number = f"_{place}" if place.isdigit() and int(place) else ""  # as Accelerate names its further models
    for stem, suffix in product(("(pytorch_)?model", "adapter_model", "pytorch_model_fsdp"), ("safetensors", "bin")):
        if names := sorted(name for name in files if re.fullmatch(rf"{stem}{number}(-\d+-of-\d+)?\.{suffix}", name)):
            if wanted.key:
                raise CheckpointError(f"{found.url} holds one model, so there is no key to choose. Leave out --key.")
            return names
    if styles.LATEST in files:
        return catalog.find_deepspeed(store, found.url, None)
    shards = [urls.parent(name) for name in files if urls.name(name) == styles.DCP_METADATA]
    models = [name for name in shards if not name.startswith("optimizer")]
    if len(models := [name for name in models if name.endswith(f"_{place}")] or models) == 1:
        return catalog.subfolder(found, models[0], styles.DCP.name)
    raise CheckpointError(f"It is not clear which files of {found.url} are the model. It holds {', '.join(files)}.")


def _of_folder(store: Store, found: Checkpoint, wanted: Wanted) -> tuple[Weights, dict[str, Any]]:
    assert found.folder and found.manifest
    if isinstance(names := model_in_folder(store, found, wanted), Checkpoint):
        return _READERS[names.kind](store, names, wanted)
    weights: Weights = {}
    for name in names:
        url, expected = urls.join(found.folder, name), found.manifest.files[name]
        if name.endswith(".bin"):
            weights |= _of_file(store, replace(found, url=url), replace(wanted, prefix=""))[0]
            continue
        with closing(store.open(url)) as reader:
            weights |= _converted(dict(safetensors.one_by_one(reader, expected, CONCURRENCY, wanted.tick)), wanted)
    return {new: weights[old] for old, new in wanted.rename(list(weights)).items()}, {}


_READERS = {
    "file": _of_file,
    styles.FOLDER.name: _of_folder,
    styles.DEEPSPEED.name: _of_deepspeed,
    styles.DCP.name: _of_dcp,
}

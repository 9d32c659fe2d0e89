"""Read a model's weights, and no more of a checkpoint than they need."""

import os
import re
from argparse import Namespace
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import PosixPath, PurePosixPath
from typing import Any

import torch

from ..checkpointer.position.tracker import KEY
from ..distributed.ranks import Ranks
from ..errors import CheckpointError, NoCheckpointError
from ..format import catalog, styles
from ..format.catalog import Checkpoint
from ..restore import safetensors
from ..restore.lazy import LazyArchive, TolerantUnpickler
from ..restore.sources import Sources
from ..sharded.deepspeed.consolidate import consolidate
from ..storage import urls
from ..storage.base import Store

_RAY_NAME, _RAY_FOLDER = "checkpoint.ckpt", re.compile(r"checkpoint_[\w.-]+")
_MODEL_KEYS = ("state_dict", "model", "module")
_TRAINING_KEYS = ("optimizer_states", "lr_schedulers", "callbacks", KEY)
_CONCURRENCY = 16
# As Hugging Face names a model's weights or an adapter's, in one file or several.
_WEIGHT_FILES = [
    re.compile(rf"{stem}(-\d+-of-\d+)?\.{suffix}")
    for stem in ("(pytorch_)?model", "adapter_model", "pytorch_model_fsdp")
    for suffix in ("safetensors", "bin")
]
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

    def rename(self, names: list[str]) -> dict[str, str]:
        """The new name of each weight that is wanted."""
        prefix = self.prefix.removesuffix(".") + "." if self.prefix else ""
        chosen = {name: name.removeprefix(prefix) for name in names if name.startswith(prefix)}
        if prefix and not chosen:
            starts = ", ".join(list(dict.fromkeys(name.partition(".")[0] for name in names))[:10])
            raise CheckpointError(f"No weight's name starts with {prefix!r}. They start with: {starts}.")
        return chosen


Weights = dict[str, Any]


def find(store: Store, url: str, tag: str | None = None) -> Checkpoint:
    """`url` may also be the folder of one of Ray's checkpoints, or of its run, which stands for the newest."""
    if tag is not None:
        return catalog.find_deepspeed(store, url, tag)
    listing = store.children(url)  # first: a policy for `folder/*` forbids asking whether `folder` is a file
    names = [urls.name(entry.url) for entry in listing]
    if _RAY_NAME in names:
        return find(store, urls.join(url, _RAY_NAME))
    if found := catalog.examine(store, url):
        return found.require_whole()
    saved = (catalog.examine(store, urls.join(url, name, _RAY_NAME)) for name in filter(_RAY_FOLDER.fullmatch, names))
    if whole := [found for found in saved if found and found.state == "committed"]:
        return max(whole, key=lambda found: found.taken)
    hint = "`ls` lists those below it." if listing else "Check the path."
    if not (urls.scheme(url) or os.path.exists(url)):
        hint = "If Ray has given this path, put the store's scheme, such as s3://, in front of it."
    raise NoCheckpointError(f"There is no checkpoint at {url}. {hint}")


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
    for key in [wanted.key] if wanted.key else (*_MODEL_KEYS, *(models if len(models) == 1 else ())):
        if key in models:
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


def _of_file(store: Store, found: Checkpoint, wanted: Wanted) -> tuple[Weights, dict[str, Any]]:
    with closing(store.open(found.url)) as reader:
        archive = LazyArchive(reader, TolerantUnpickler, _CONCURRENCY, wanted.tick, wanted.weights_only)
        state = archive.state if isinstance(archive.state, Mapping) else {}
        models = [key for key, value in state.items() if _is_state_dict(value)]
        is_bare = _is_state_dict(state) and not (models or wanted.key)
        key = None if is_bare else _model_key(found, models, wanted)
        stored = state if key is None else state[key]
        weights = archive.fill({new: stored[old] for old, new in wanted.rename(list(stored)).items()})
        extras = {} if is_bare else _extras(archive, wanted, key)
    return _converted(weights, wanted), extras


def _converted(weights: Weights, wanted: Wanted) -> Weights:
    converted: dict[Any, torch.Tensor] = {}  # so that tied weights stay tied
    for name, value in weights.items():
        if wanted.dtype and isinstance(value, torch.Tensor) and value.is_floating_point():
            place = (value.data_ptr(), value.shape, value.stride())
            weights[name] = converted[place] = converted[place] if place in converted else value.to(wanted.dtype)
    return weights


def _of_dcp(store: Store, found: Checkpoint, wanted: Wanted) -> tuple[Weights, dict[str, Any]]:
    from ..sharded.dcp.reader import StoreReader

    assert found.folder
    reader = StoreReader(Ranks(), Sources(store, _CONCURRENCY), found, wanted.weights_only)
    paths = reader.read_metadata().planner_data or {}
    optimizers = {path[0] for path in paths.values() if path[1:2] == ("param_groups",)}
    key = _model_key(found, list(dict.fromkeys(p[0] for p in paths.values() if p[0] not in optimizers)), wanted)
    names = wanted.rename([flat.removeprefix(f"{key}.") for flat, path in paths.items() if path[0] == key])
    values = reader.read_whole([f"{key}.{name}" for name in names], wanted.dtype)
    wanted.tick(sum(value.nbytes for value in values.values() if isinstance(value, torch.Tensor)))
    extras = {}
    if any(file.url == catalog.extras_of(found) for file in found.files):
        with closing(store.open(catalog.extras_of(found))) as file:
            archive = LazyArchive(file, TolerantUnpickler, _CONCURRENCY, wanted.tick, wanted.weights_only)
            extras = _extras(archive, wanted, None)
    return {new: values[f"{key}.{old}"] for old, new in names.items()}, extras


def _of_folder(store: Store, found: Checkpoint, wanted: Wanted) -> tuple[Weights, dict[str, Any]]:
    """The files that `from_pretrained` would load, or else the shards in a subfolder."""
    assert found.folder and found.manifest
    files = found.manifest.files
    if names := next(filter(None, (sorted(filter(kind.fullmatch, files)) for kind in _WEIGHT_FILES)), None):
        if wanted.key:
            raise CheckpointError(f"{found.url} holds one model, so there is no key to choose. Leave out --key.")
        weights: Weights = {}
        for name in names:
            url = urls.join(found.folder, name)
            if name.endswith(".bin"):
                weights |= _of_file(store, replace(found, url=url), replace(wanted, prefix=""))[0]
                continue
            with closing(store.open(url)) as reader:
                weights |= _converted(safetensors.load(reader, files[name], _CONCURRENCY, wanted.tick), wanted)
        return {new: weights[old] for old, new in wanted.rename(list(weights)).items()}, {}
    if styles.LATEST in files:
        return _of_deepspeed(store, catalog.find_deepspeed(store, found.url, None), wanted)
    shards = [urls.parent(name) for name in files if urls.name(name) == styles.DCP_METADATA]
    if len(models := [name for name in shards if not name.startswith("optimizer")]) == 1:
        return _of_dcp(store, catalog.subfolder(found, models[0], styles.DCP.name), wanted)
    raise CheckpointError(f"It is not clear which files of {found.url} are the model. It holds {', '.join(files)}.")


_READERS = {
    "file": _of_file,
    styles.FOLDER.name: _of_folder,
    styles.DEEPSPEED.name: _of_deepspeed,
    styles.DCP.name: _of_dcp,
}

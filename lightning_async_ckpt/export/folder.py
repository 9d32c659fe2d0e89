"""Write a checkpoint's model as a folder of safetensors, in which a reader finds one whole version at all times."""

import json
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from .._util.memory import view_of
from .._util.units import MIB
from ..checkpointer.record.model import ADAPTER_CONFIG, CONFIG, Model, without_secrets
from ..errors import CheckpointError, NotFiniteError
from ..format.catalog import Checkpoint
from ..format.files.cutting import cut
from ..format.model_folder import ADAPTER, INDEX, SHARD, SINGLE, SOURCE, entries_in
from ..format.verify import checked_pieces
from ..settings import Settings
from ..snapshot.capture import Capture
from ..storage import urls
from ..storage.base import Store
from ..uploader import direct
from ..uploader.sources import Content
from . import newest, streams
from .weights import CONCURRENCY, Wanted

SHARD_SIZE = 1024 * MIB
READING_SECONDS = 300.0  # for which a version's shards outlive it
_BESIDE_WEIGHTS = re.compile(
    r"((adapter|generation|preprocessor|processor|tokenizer)_)?config\.json|chat_template\.\w+|merges\.txt"
    r"|(tokenizer|vocab|spiece|added_tokens|special_tokens_map)\.\w+"
)

Shard = dict[str, torch.Tensor]


@dataclass(frozen=True, slots=True)
class Written:
    tensors: int
    size: int
    dtype: str
    has_config: bool


class ModelFolder:
    """`may_commit` raises if the folder must stay as it is."""

    def __init__(
        self, store: Store, url: str, settings: Settings, may_commit: Callable[[], object] = lambda: None
    ) -> None:
        self._store, self._url, self._settings, self._may_commit = store, url, settings, may_commit
        self._entries = entries_in(store, url)
        self._features = store.check(url)

    def has(self, found: Checkpoint, wanted: Wanted) -> bool:
        return [each[SOURCE].strip() for each in self._entries.values()] == [_source(found, wanted)]

    def write(self, source: Store, found: Checkpoint, wanted: Wanted) -> Written:
        """Raises NotFiniteError, among others. The folder then has the version that it had."""
        model, files = _model_and_files(source, found, wanted)
        step = (found.stamp.step or 0) if found.stamp else 0
        # Of a fixed length, so that a reader who opens a single file twice finds the tensors at the same offsets.
        metadata = {"format": "pt", "step": str(step), SOURCE: _source(found, wanted).ljust(100 - len(str(step)))}
        version, places, size, dtype = f"{step}-{uuid.uuid4().hex[:8]}", dict[str, str](), 0, ""
        unused: list[str] = []
        try:
            for shard, is_last in _shards(source, found, wanted, model, is_one=ADAPTER_CONFIG in files):
                size += sum(tensor.nbytes for tensor in shard.values())
                dtype = dtype or next((_name(t.dtype) for t in shard.values() if t.is_floating_point()), "")
                if is_last and not places:
                    entry = ADAPTER if ADAPTER_CONFIG in files else SINGLE
                    self._send(entry, shard, metadata, lambda dtype=dtype: self._make_way(files, dtype))  # type: ignore[misc]
                else:
                    unused.append(entry := f"model-{version}-{len(unused) + 1:05d}.safetensors")
                    self._send(entry, shard, metadata, lambda: None)
                places |= dict.fromkeys(shard, entry)
                shard.clear()
            retired = self._retired()
            if unused:
                self._make_way(files, dtype)
                notes = {SOURCE: _source(found, wanted), "step": step, "version": version, "retired": retired}
                index = {"metadata": notes | {"total_size": size}, "weight_map": places}
                entry, unused = INDEX, []  # a request without an answer may have been carried out
                self._store.put(urls.join(self._url, INDEX), json.dumps(index, indent=2).encode())
        finally:
            with suppress(CheckpointError):  # the next version removes them
                self._delete(unused)
        self._tidy(entry, {version, *retired})
        return Written(len(places), size, dtype, CONFIG in files or ADAPTER_CONFIG in files)

    def _send(self, name: str, shard: Shard, metadata: dict[str, str], before_commit: Callable[[], None]) -> None:
        capture = Capture.safetensors(shard, metadata)

        def read(record: int, offset: int, limit: int) -> memoryview:
            return view_of(capture.storages[record].data_ptr() + offset, limit)

        content = Content(name, capture.layout.size(), lambda part_size, retry: cut([capture.layout], read, part_size))
        url = urls.join(self._url, name)
        direct.send(self._store, self._features, url, content, self._settings, before_commit=before_commit)

    def _make_way(self, files: dict[str, bytes], dtype: str) -> None:
        """The last thing before the commit."""
        if CONFIG in files and dtype:  # `from_pretrained` would cast the weights back
            files = files | {CONFIG: json.dumps(_with_dtype(json.loads(files[CONFIG]), dtype), indent=2).encode()}
        stored = {name: self._store.get(urls.join(self._url, name)) for name in (*files, ADAPTER_CONFIG)}
        changed = [name for name in stored if stored[name] != files.get(name)]
        self._may_commit()
        if CONFIG in changed or ADAPTER_CONFIG in changed:  # better no weights for a moment than another model's
            self._delete([*self._entries, *{ADAPTER_CONFIG}.intersection(changed)])
        for name in files.keys() & changed:
            self._store.put(urls.join(self._url, name), files[name])

    def _retired(self) -> dict[str, float]:
        """The versions that someone may still be reading, and when each was replaced."""
        if not (last := self._entries.get(INDEX)):
            return {}
        now = time.time()
        return {name: at for name, at in last["retired"].items() if now - at < READING_SECONDS} | {last["version"]: now}

    def _tidy(self, entry: str, versions: set[str]) -> None:
        shards = (SHARD.fullmatch(urls.name(each.url)) for each in self._store.children(self._url))
        obsolete = [shard[0] for shard in shards if shard and shard["version"] not in versions]
        self._delete([name for name in self._entries if name != entry] + obsolete)

    def _delete(self, names: list[str]) -> None:
        if names:
            self._store.delete([urls.join(self._url, name) for name in names])


def _source(found: Checkpoint, wanted: Wanted) -> str:
    return f"{found.stamp.save_id if found.stamp else 'unstamped'} {_name(wanted.dtype) if wanted.dtype else 'stored'}"


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    inner = {
        key: _with_dtype(each, dtype) for key, each in config.items() if isinstance(each, dict) and "dtype" in each
    }
    return config | inner | {"dtype": dtype}


def _model_and_files(store: Store, found: Checkpoint, wanted: Wanted) -> tuple[Model, dict[str, bytes]]:
    """What `save_pretrained` has written counts first, then the run's record, unless other weights are asked for."""
    files = {}
    for name, expected in found.manifest.files.items() if found.manifest and found.folder else ():
        if _BESIDE_WEIGHTS.fullmatch(name):
            with closing(store.open(urls.join(found.folder or "", name))) as reader:
                files[name] = b"".join(checked_pieces(reader, expected, CONCURRENCY))
            if name.endswith("config.json"):
                files[name] = json.dumps(without_secrets(json.loads(files[name])), indent=2).encode()
    model, prefix = newest.model_of(store, found), wanted.prefix and wanted.prefix.removesuffix(".") + "."
    has_weights = any(name.endswith(".safetensors") for name in (found.manifest.files if found.manifest else ()))
    is_pretrained = has_weights and (CONFIG in files or ADAPTER_CONFIG in files)
    if model is None or is_pretrained or wanted.key not in (None, model.key) or prefix not in ("", model.prefix):
        return Model(has_own_module=True, prefix=prefix), {} if prefix or wanted.key else files
    return model, files | {name: text.encode() for name, text in model.files.items()}


def _shards(
    store: Store, found: Checkpoint, wanted: Wanted, model: Model, is_one: bool
) -> Iterator[tuple[Shard, bool]]:
    """Each with whether it is the last, which comes only once all checksums have been checked."""
    shard, size = Shard(), 0
    for stored, value in streams.one_by_one(store, found, replace(wanted, likely_key=model.key), model.rename):
        name = model.rename(stored)
        if name and streams.is_unreadable(value) and not name.endswith("_extra_state"):
            raise CheckpointError(f"{stored} of {found.url} is no plain tensor, which safetensors cannot hold.")
        if not (name and isinstance(value, torch.Tensor)):
            continue
        value = _cast(stored, value, wanted.dtype)
        if shard and size + value.nbytes > SHARD_SIZE and not is_one:
            yield shard, False
            shard, size = Shard(), 0
        shard[name], size = value, size + value.nbytes
    if not shard:
        raise CheckpointError(f"{found.url} has no weight whose name starts with {model.prefix!r}.")
    yield shard, True


def _cast(name: str, tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """A stored infinity, as in a mask, is meant: a run stores no step at which a trained weight has become one."""
    if not tensor.is_floating_point() or tensor.element_size() == 1 or not tensor.numel():
        return tensor
    cast = tensor.to(dtype or tensor.dtype)
    if torch.stack(torch.aminmax(cast)).isfinite().all():
        return cast
    if cast.isnan().any():
        raise NotFiniteError(f"{name} holds NaN.")
    if (cast.isinf() & tensor.isfinite()).any():
        raise NotFiniteError(f"{name} holds numbers that are too large for {_name(cast.dtype)}. Choose a wider type.")
    return cast

"""Read the chunks that this rank needs, in parallel and verified."""

import io
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import (
    CheckpointException,
    DefaultLoadPlanner,
    LoadPlan,
    LoadPlanner,
    Metadata,
    ReadItem,
    StorageReader,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType
from torch.futures import Future

from lightning_async_ckpt._util.units import MIB
from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.errors import CheckpointError, CorruptCheckpointError
from lightning_async_ckpt.format.catalog import Checkpoint
from lightning_async_ckpt.format.directory import SHORT_TAIL, read_directory
from lightning_async_ckpt.format.ranges import read_records
from lightning_async_ckpt.format.styles import DCP_METADATA
from lightning_async_ckpt.restore.loader import load_from
from lightning_async_ckpt.restore.sources import Sources
from lightning_async_ckpt.storage import urls
from lightning_async_ckpt.storage.base import Reader
from lightning_async_ckpt.storage.memory import MemoryReader
from lightning_async_ckpt.storage.window import Window

from .unpickling import RefusedGlobalError, load_metadata

_READ_AT_ONCE = 4 * MIB
_ITEMS_AT_ONCE = 8
_WAVE = 256 * MIB


class _Chunk(NamedTuple):
    """One archive among the many in a file."""

    file: str
    offset: int
    size: int


def _in_memory(file: Reader, chunk: _Chunk, concurrency: int) -> memoryview:
    window, data = Window(file, chunk.offset, chunk.size), memoryview(bytearray(chunk.size))
    with ThreadPoolExecutor(concurrency) as pool:
        starts = range(0, chunk.size, _READ_AT_ONCE)
        list(pool.map(lambda start: window.read_into(start, [data[start : start + _READ_AT_ONCE]]), starts))
    return data


class _WholePlanner(DefaultLoadPlanner):
    """The default one unpickles anything that is not a tensor."""

    def __init__(self, weights_only: bool | None) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._weights_only = weights_only

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        self.state_dict[read_item.dest_index.fqn] = torch.load(value, "cpu", weights_only=self._weights_only)


class StoreReader(StorageReader):
    """Make it on every rank. `weights_only` is as for `torch.load`, and covers the metadata and `read_whole`."""

    def __init__(
        self, ranks: Ranks, sources: Sources, checkpoint: Checkpoint, weights_only: bool | None = False
    ) -> None:
        self._weights_only = weights_only
        self._ranks, self._sources, self._store, self._checkpoint = ranks, sources, sources.store, checkpoint
        self._concurrency = max(1, sources.concurrency // _ITEMS_AT_ONCE)
        url = urls.join(checkpoint.url, DCP_METADATA)
        data = ranks.from_first(lambda: self._store.get(url, limit=1 << 30))
        try:
            self._metadata = load_metadata(data or b"", weights_only)
        except RefusedGlobalError as error:
            raise pickle.UnpicklingError(
                f"Weights only load failed for {url}. If you trust the file, pass weights_only=False. {error}"
            ) from None
        except Exception as error:
            raise CorruptCheckpointError(f"{url} is corrupt: {error}.") from None

    def read_metadata(self, *arguments: Any, **keywords: Any) -> Metadata:
        return self._metadata

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        wanted: dict[_Chunk, list[ReadItem]] = defaultdict(list)
        for item in plan.items:
            place = self._metadata.storage_data[item.storage_index]
            wanted[_Chunk(place.relative_path, place.offset, place.length)].append(item)
        needing: dict[_Chunk, list[int]] = defaultdict(list)
        for rank, chunks in enumerate(self._ranks.gather(list(wanted))):
            for chunk in chunks:
                needing[chunk].append(rank)

        def deliver(chunks: list[_Chunk], open_chunk: Callable[[_Chunk], Reader]) -> None:
            with ThreadPoolExecutor(_ITEMS_AT_ONCE) as pool:
                for wave in _waves(chunks):
                    values = pool.map(lambda chunk: self._decode(open_chunk(chunk), wanted[chunk][0]), wave)
                    for chunk, value in zip(wave, values, strict=True):
                        for item in wanted[chunk]:
                            _deliver(item, value, planner)

        self._ranks.together(lambda: self._read_own([chunk for chunk in wanted if len(needing[chunk]) == 1], deliver))
        for wave in _waves([chunk for chunk, ranks in needing.items() if len(ranks) > 1], self._ranks.count):
            shared = self._exchange(wave, needing)
            self._ranks.together(partial(deliver, list(shared), shared.__getitem__))
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def read_whole(self, keys: list[str], dtype: torch.dtype | None) -> dict[str, Any]:
        """In a process that stands alone: the values of these flat keys, with floating-point tensors as `dtype`."""
        values: dict[str, Any] = dict.fromkeys(keys)
        for key in keys:
            if isinstance(stored := self._metadata.state_dict_metadata[key], TensorStorageMetadata):
                own = stored.properties.dtype
                values[key] = torch.empty(stored.size, dtype=dtype if dtype and own.is_floating_point else own)
        planner = _WholePlanner(self._weights_only)
        planner.set_up_planner(values, self._metadata, is_coordinator=True)
        self.read_data(planner.create_local_plan(), planner)
        return values

    def _open(self, name: str) -> Reader:
        url = urls.join(self._checkpoint.url, name)
        if not urls.is_safe_name(name) or not urls.is_inside(url, self._checkpoint.folder or ""):
            raise CorruptCheckpointError(f"{self._checkpoint.url} names a file outside its folder: {name!r}.")
        return self._store.open(url)

    def _read_own(self, chunks: list[_Chunk], deliver: Callable[[list[_Chunk], Callable[..., Reader]], None]) -> None:
        def read(own: list[_Chunk], file: Reader) -> None:
            deliver(own, partial(_open_chunk, file))

        save_id = self._checkpoint.stamp.save_id if self._checkpoint.stamp else None
        for name, own in groupby(sorted(chunks), lambda chunk: chunk.file):
            with closing(self._open(name)) as stored:
                self._sources.read(stored, save_id, partial(read, list(own)))

    def _exchange(self, chunks: list[_Chunk], needing: dict[_Chunk, list[int]]) -> dict[_Chunk, Reader]:
        """On every rank. Of the ranks that need a chunk, one reads it and passes it on."""
        ranks, owners = self._ranks, {c: needing[c][index % len(needing[c])] for index, c in enumerate(chunks)}
        own = [chunk for chunk in chunks if owners[chunk] == ranks.rank]

        def read() -> dict[_Chunk, memoryview]:
            with ExitStack() as stack:
                files = {name: stack.enter_context(closing(self._open(name))) for name in {c.file for c in own}}
                pool = stack.enter_context(ThreadPoolExecutor(_ITEMS_AT_ONCE))
                found = pool.map(lambda chunk: _in_memory(files[chunk.file], chunk, self._concurrency), own)
                return dict(zip(own, found, strict=True))

        data, readers = ranks.together(read), dict[_Chunk, Reader]()
        for chunk in (chunk for chunk in chunks if ranks.rank in needing[chunk]):
            view = data.get(chunk) or memoryview(bytearray(chunk.size))
            ranks.pass_on(view, owners[chunk], needing[chunk])
            readers[chunk] = MemoryReader(urls.join(self._checkpoint.url, chunk.file), view)
        return readers

    def _decode(self, archive: Reader, item: ReadItem) -> Any:
        if item.type != LoadItemType.BYTE_IO:
            return load_from(Sources(self._store, self._concurrency), archive, "cpu", True, tail=SHORT_TAIL)
        copy = MemoryReader(archive.url, memoryview(data := archive.read(0, archive.size)))
        read_records(copy, read_directory(copy).records.values(), {}, 1)
        return data

    @contextmanager
    def explained(self) -> Iterator[None]:
        """DCP gives every rank every rank's errors, wrapped. Raise ours as they are."""
        try:
            yield
        except CheckpointException as failure:
            for error, _ in failure.failures.values():
                if isinstance(error, CheckpointError):
                    raise error from None
            raise

    def reset(self, checkpoint_id: Any = None) -> None:
        """It reads one checkpoint only."""

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *arguments: Any, **keywords: Any) -> None:
        self._metadata = metadata

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


def _open_chunk(file: Reader, chunk: _Chunk) -> Reader:
    window = Window(file, chunk.offset, chunk.size)
    return window if chunk.size > _READ_AT_ONCE else MemoryReader(file.url, memoryview(window.read(0, chunk.size)))


def _waves(chunks: list[_Chunk], ranks: int = 1) -> Iterator[list[_Chunk]]:
    """They bound the memory in use."""
    wave, size = list[_Chunk](), 0
    for chunk in chunks:
        wave.append(chunk)
        if (size := size + chunk.size) >= _WAVE * min(ranks, 4):
            yield wave
            wave, size = [], 0
    if wave:
        yield wave


def _deliver(item: ReadItem, value: Any, planner: LoadPlanner) -> None:
    if item.type == LoadItemType.BYTE_IO:
        planner.load_bytes(item, io.BytesIO(value))
        return
    for dimension, (start, length) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
        value = value.narrow(dimension, start, length)
    target = planner.resolve_tensor(item).detach()
    target.copy_(value)
    planner.commit_tensor(item, target)

"""Read the chunks that this rank needs, in parallel and verified."""

import io
import pickle
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from torch.distributed.checkpoint import CheckpointException, LoadPlan, LoadPlanner, Metadata, ReadItem, StorageReader
from torch.distributed.checkpoint.planner import LoadItemType
from torch.futures import Future

from .._util.units import MIB
from ..errors import CheckpointError, CorruptCheckpointError
from ..format.catalog import Checkpoint
from ..format.directory import read_directory
from ..format.ranges import read_records
from ..format.styles import DCP_METADATA
from ..restore.loader import load_from
from ..restore.sources import Sources
from ..storage import urls
from ..storage.base import Reader

_READ_AT_ONCE = 4 * MIB
_ITEMS_AT_ONCE = 8


class _Window(Reader):
    """One archive among the many in a file."""

    def __init__(self, file: Reader, offset: int, size: int) -> None:
        if not 0 <= offset <= offset + size <= file.size:
            raise CorruptCheckpointError(f"{file.url} is truncated: its metadata points past its end.")
        self.url, self.size, self._file, self._offset = file.url, size, file, offset
        self._whole = memoryview(file.read(offset, size)) if size <= _READ_AT_ONCE else None

    def read_into(self, offset: int, views: Sequence[memoryview]) -> None:
        if self._whole is None:
            self._file.read_into(self._offset + offset, views)
            return
        for view in views:
            view[:] = self._whole[offset : offset + len(view)]
            offset += len(view)


class StoreReader(StorageReader):
    def __init__(self, sources: Sources, checkpoint: Checkpoint) -> None:
        self._sources, self._store, self._checkpoint = sources, sources.store, checkpoint
        self._metadata: Metadata | None = None

    def read_metadata(self, *arguments: Any, **keywords: Any) -> Metadata:
        if self._metadata is None:
            url = urls.join(self._checkpoint.url, DCP_METADATA)
            try:
                self._metadata = pickle.loads(self._store.get(url, limit=1 << 30) or b"")
            except CheckpointError:
                raise
            except Exception as error:
                raise CorruptCheckpointError(f"{url} is corrupt: {error}.") from None
        assert self._metadata
        return self._metadata

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        places, by_file = self.read_metadata().storage_data, defaultdict(list)
        for item in plan.items:
            by_file[places[item.storage_index].relative_path].append(item)
        save_id = self._checkpoint.stamp.save_id if self._checkpoint.stamp else None
        for name, items in by_file.items():
            url = urls.join(self._checkpoint.url, name)
            if not urls.is_safe_name(name) or not urls.is_inside(url, self._checkpoint.folder or ""):
                raise CorruptCheckpointError(f"{self._checkpoint.url} names a file outside its folder: {name!r}.")
            with closing(self._store.open(url)) as stored:
                self._sources.read(stored, save_id, partial(self._read_items, items, planner))
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _read_items(self, items: list[ReadItem], planner: LoadPlanner, file: Reader) -> None:
        places = self.read_metadata().storage_data
        only_this = Sources(self._store, max(1, self._sources.concurrency // _ITEMS_AT_ONCE))

        def fetch(item: ReadItem) -> Any:
            place = places[item.storage_index]
            window = _Window(file, place.offset, place.length)
            if item.type != LoadItemType.BYTE_IO:
                return load_from(only_this, window, "cpu", True)
            read_records(window, read_directory(window).records.values(), {}, 1)
            return io.BytesIO(window.read(0, window.size))

        with ThreadPoolExecutor(_ITEMS_AT_ONCE) as pool:
            for start in range(0, len(items), 4 * _ITEMS_AT_ONCE):  # in waves, which bounds the memory
                wave = items[start : start + 4 * _ITEMS_AT_ONCE]
                for item, value in zip(wave, pool.map(fetch, wave), strict=True):
                    _deliver(item, value, planner)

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


def _deliver(item: ReadItem, value: Any, planner: LoadPlanner) -> None:
    if item.type == LoadItemType.BYTE_IO:
        planner.load_bytes(item, value)
        return
    for dimension, (start, length) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
        value = value.narrow(dimension, start, length)
    target = planner.resolve_tensor(item).detach()
    target.copy_(value)
    planner.commit_tensor(item, target)

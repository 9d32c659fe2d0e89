"""`torch.load` from a store."""

import io
import logging
import zipfile
from collections.abc import Iterable
from contextlib import closing
from typing import Any

import torch

from ..archive.directory import Directory, Record, is_legacy_pickle, read_directory
from ..errors import CheckpointError, CorruptCheckpointError, ObjectChangedError
from ..local_tier import LocalTier
from ..snapshot.memory import MADV_HUGEPAGE, advise, view_of
from ..storage import urls
from ..storage.base import Reader, Store
from ..storage.local import LocalStore
from ..torch_internals import unpickle_state
from ..units import MIB
from .ranges import read_records, read_span

log = logging.getLogger("lightning_async_ckpt")

_ATTEMPTS = 3


def load(
    store: Store,
    url: str,
    map_location: Any = None,
    weights_only: bool | None = None,
    *,
    concurrency: int = 32,
    tier: LocalTier | None = None,
    save_id: str | None = None,
) -> Any:
    """Raises FileNotFoundError, or CorruptCheckpointError, also if the file is not from the save `save_id`."""
    for attempts_left in reversed(range(_ATTEMPTS)):
        try:
            with closing(store.open(url)) as reader:
                return load_from(reader, map_location, weights_only, concurrency, tier, save_id)
        except ObjectChangedError:
            if not attempts_left:
                raise


def load_from(
    reader: Reader,
    map_location: Any,
    weights_only: bool | None,
    concurrency: int,
    tier: LocalTier | None = None,
    save_id: str | None = None,
) -> Any:
    try:
        directory = read_directory(reader)
    except CorruptCheckpointError:
        if save_id or not is_legacy_pickle(reader):
            raise
        directory = None
    if directory and save_id and (directory.stamp is None or directory.stamp.save_id != save_id):
        raise CorruptCheckpointError(f"{reader.url} is from another save than its manifest.")
    if directory is None or directory.compressed or "constants.pkl" in directory.records:
        whole = io.BytesIO()
        whole.writelines(read_span(reader, 0, reader.size, concurrency))
        if directory:
            _check_zip(whole, reader.url)
        whole.seek(0)
        return torch.load(whole, map_location=map_location, weights_only=weights_only)

    storages = allocate(directory.records.values())
    small = {name: bytearray(record.size) for name, record in directory.records.items() if name not in storages}
    buffers = {name: memoryview(data) for name, data in small.items()} | views_of(storages)
    if not (tier and _read_local_copy(tier, reader.url, directory, buffers, concurrency)):
        read_records(reader, directory.records.values(), buffers, concurrency)
    return unpickle_state(
        reader.url, {name: bytes(data) for name, data in small.items()}, storages, map_location, weights_only
    )


def _check_zip(file: io.BytesIO, url: str) -> None:
    try:
        with zipfile.ZipFile(file) as archive:
            damaged = archive.testzip()
    except Exception as error:  # each compression method has errors of its own
        raise CorruptCheckpointError(f"{url} is corrupt: {error}.") from None
    if damaged:
        raise CorruptCheckpointError(f"{url} is corrupt: record {damaged} does not match its checksum.")


def allocate(records: Iterable[Record]) -> dict[str, torch.UntypedStorage]:
    """Untouched memory for each tensor record."""
    storages = {record.name: torch.UntypedStorage(record.size) for record in records if record.name.startswith("data/")}
    for storage in storages.values():
        if storage.nbytes() >= 2 * MIB:  # page faults would otherwise cost more than the download
            advise(storage.data_ptr(), storage.nbytes(), MADV_HUGEPAGE)
    return storages


def views_of(storages: dict[str, torch.UntypedStorage]) -> dict[str, memoryview]:
    return {name: view_of(storage.data_ptr(), storage.nbytes()) for name, storage in storages.items()}


def _read_local_copy(
    tier: LocalTier, url: str, directory: Directory, buffers: dict[str, memoryview], concurrency: int
) -> bool:
    """The committed file's table of contents has every record's checksum, so it vouches for the local bytes."""
    for path in tier.copies(directory.stamp.save_id, urls.name(url)) if directory.stamp else ():
        try:
            with closing(LocalStore().open(path)) as local:
                read_records(local, directory.records.values(), buffers, concurrency)
        except CheckpointError as error:
            log.warning("The local copy of %s does not match it, so it is downloaded: %s", url, error)
        else:
            log.info("Read %s from its local copy in %s.", url, tier.directory)
            return True
    return False

"""`torch.load` from a store."""

import io
import zipfile
from contextlib import closing
from typing import Any

import torch

from .._util.memory import without_collections
from ..errors import CorruptCheckpointError, ObjectChangedError
from ..format.directory import TAIL, Directory, is_legacy_pickle, read_directory
from ..format.ranges import read_records, read_span
from ..storage.base import Reader
from .buffers import Buffers
from .sources import Sources

_ATTEMPTS = 3


def load(
    sources: Sources, url: str, map_location: Any = None, weights_only: bool | None = None, save_id: str | None = None
) -> Any:
    """Raises FileNotFoundError, or CorruptCheckpointError, also if the file is not from the save `save_id`."""
    for attempts_left in reversed(range(_ATTEMPTS)):
        try:
            with closing(sources.store.open(url)) as reader:
                return load_from(sources, reader, map_location, weights_only, save_id)
        except ObjectChangedError:
            if not attempts_left:
                raise


@without_collections()
def load_from(
    sources: Sources,
    reader: Reader,
    map_location: Any,
    weights_only: bool | None,
    save_id: str | None = None,
    tail: int = TAIL,
) -> Any:
    concurrency = sources.concurrency
    try:
        directory = read_directory(reader, tail)
    except CorruptCheckpointError:
        if save_id or not is_legacy_pickle(reader):
            raise
        directory = None
    if directory:
        check_save(directory, reader.url, save_id)
    if directory is None or not is_plain(directory):
        whole = io.BytesIO()
        whole.writelines(read_span(reader, 0, reader.size, concurrency))
        if directory:
            _check_zip(whole, reader.url)
        whole.seek(0)
        return torch.load(whole, map_location=map_location, weights_only=weights_only)

    records = directory.records.values()
    buffers = Buffers(records)
    # The committed file's table of contents has every record's checksum, so it vouches for a nearer copy's bytes.
    sources.read(
        reader,
        directory.stamp.save_id if directory.stamp else None,
        lambda file: read_records(file, records, buffers.views, concurrency),
    )
    return buffers.unpickle(reader.url, map_location, weights_only)


def is_plain(directory: Directory) -> bool:
    """Whether its records can be used as they are stored."""
    return not directory.compressed and "constants.pkl" not in directory.records


def check_save(directory: Directory, url: str, save_id: str | None) -> None:
    if save_id and (directory.stamp is None or directory.stamp.save_id != save_id):
        raise CorruptCheckpointError(f"{url} is from another save than its manifest.")


def _check_zip(file: io.BytesIO, url: str) -> None:
    try:
        with zipfile.ZipFile(file) as archive:
            damaged = archive.testzip()
    except Exception as error:  # each compression method has errors of its own
        raise CorruptCheckpointError(f"{url} is corrupt: {error}.") from None
    if damaged:
        raise CorruptCheckpointError(f"{url} is corrupt: record {damaged} does not match its checksum.")

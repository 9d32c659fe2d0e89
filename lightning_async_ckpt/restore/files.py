"""Check whole files, and download them for readers that need a local path."""

import os
from collections.abc import Callable
from contextlib import closing

from zlib_ng.zlib_ng import crc32

from ..archive.directory import is_legacy_pickle, read_directory
from ..errors import CorruptCheckpointError, StoreError
from ..sharded.manifest import StoredFile
from ..storage import urls
from ..storage.base import Store
from ..storage.local import LocalStore
from .ranges import read_records, read_span

Progress = Callable[[int], object]


def verify_archive(store: Store, url: str, concurrency: int, on_progress: Progress = lambda size: None) -> bool:
    """Raises CorruptCheckpointError. False if the file has no checksums to check."""
    with closing(store.open(url)) as reader:
        if is_legacy_pickle(reader):
            return False
        directory = read_directory(reader)
        if directory.compressed or any(record.crc is None for record in directory.records.values()):
            return False
        read_records(reader, directory.records.values(), {}, concurrency, on_progress, check_headers=True)
    return True


def verify_bytes(
    store: Store, url: str, expected: StoredFile, concurrency: int, on_progress: Progress = lambda size: None
) -> None:
    """Raises CorruptCheckpointError."""
    crc = 0
    with closing(store.open(url)) as reader:
        for piece in read_span(reader, 0, reader.size, concurrency):
            crc = crc32(piece, crc)
            on_progress(len(piece))
    if StoredFile(reader.size, crc) != expected:
        raise CorruptCheckpointError(f"{url} is corrupt: it does not match its recorded checksum.")


def download(store: Store, url: str, path: str, concurrency: int, always: bool = False) -> str:
    """The path of a verified local copy of an archive: `url` itself if that is local, unless `always`."""
    if urls.scheme(url) or always:
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with closing(store.open(url)) as reader, open(path, "wb") as file:
                file.writelines(read_span(reader, 0, reader.size, concurrency))
        except StoreError:
            raise
        except OSError as error:
            raise StoreError(f"Could not download {url} to {path}: {error}. Point TMPDIR at a larger disk.") from None
    else:
        path = url
    try:
        verify_archive(LocalStore(), path, concurrency)
    except CorruptCheckpointError as error:
        raise CorruptCheckpointError(str(error).replace(path, url)) from None
    return path

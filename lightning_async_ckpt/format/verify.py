"""Check whole files against their checksums."""

from collections.abc import Callable, Iterator
from contextlib import closing

from ..errors import CorruptCheckpointError
from ..storage.base import Reader, Store
from .directory import is_legacy_pickle, read_directory
from .manifest import StoredFile
from .ranges import read_checked, read_records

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
    with closing(store.open(url)) as reader:
        for piece in checked_pieces(reader, expected, concurrency):
            on_progress(len(piece))


def checked_pieces(reader: Reader, expected: StoredFile, concurrency: int) -> Iterator[bytes]:
    """A whole file. Raises CorruptCheckpointError, at the latest after its last piece."""
    problem = f"{reader.url} is corrupt: it does not match its recorded checksum."
    if reader.size != expected.size:
        raise CorruptCheckpointError(problem)
    return read_checked(reader, 0, reader.size, expected.crc32, concurrency, problem)

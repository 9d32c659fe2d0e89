"""Check whole files against their checksums."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import pairwise

from zlib_ng.zlib_ng import crc32, crc32_combine

from .._util.units import MIB
from ..errors import CheckpointError, CorruptCheckpointError
from ..storage.base import Reader, Store
from ..storage.parts import combine_crcs
from ..storage.window import Window
from .directory import SHORT_TAIL, is_legacy_pickle, read_directory
from .manifest import StoredFile
from .ranges import read_checked, read_records

Progress = Callable[[int], object]
_SHARE = 64 * MIB  # of a local file, for one thread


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


def verify_local(store: Store, url: str, expected: StoredFile, concurrency: int) -> None:
    """`verify_bytes` for a file on this machine. Its bytes pass through a buffer that stays in the CPU's cache."""

    def sum_share(start: int) -> tuple[int, int]:
        buffer, crc, end = memoryview(bytearray(MIB // 4)), 0, min(start + _SHARE, reader.size)
        for offset in range(start, end, len(buffer)):
            reader.read_into(offset, [piece := buffer[: end - offset]])
            crc = crc32(piece, crc)
        return crc, end - start

    with closing(store.open(url)) as reader, ThreadPoolExecutor(concurrency) as pool:
        if StoredFile(reader.size, combine_crcs(pool.map(sum_share, range(0, reader.size, _SHARE)))) != expected:
            raise CorruptCheckpointError(f"{url} is corrupt: it does not match its recorded checksum.")


def has_sound_frame(reader: Reader, expected: StoredFile, starts: Sequence[int] = (0,)) -> bool:
    """Whether a file matches its checksum if its records match theirs, which a load checks. It reads no record.

    The file is one archive, or several that lie end to end at `starts`.
    """
    with suppress(CheckpointError):
        crc = position = 0
        for start, end in pairwise((*starts, reader.size)):
            archive = Window(reader, start, end - start)
            for record in read_directory(archive, SHORT_TAIL).records.values():
                offset = start + record.locate(archive)
                if record.crc is None:
                    return False
                crc = crc32_combine(crc32(reader.read(position, offset - position), crc), record.crc, record.size)
                position = offset + record.size
        return StoredFile(reader.size, crc32(reader.read(position, reader.size - position), crc)) == expected
    return False


def checked_pieces(reader: Reader, expected: StoredFile, concurrency: int) -> Iterator[bytes]:
    """A whole file. Raises CorruptCheckpointError, at the latest after its last piece."""
    problem = f"{reader.url} is corrupt: it does not match its recorded checksum."
    if reader.size != expected.size:
        raise CorruptCheckpointError(problem)
    return read_checked(reader, 0, reader.size, expected.crc32, concurrency, problem)

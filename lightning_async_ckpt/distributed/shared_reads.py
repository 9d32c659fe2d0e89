"""Read each stored byte on one rank only, though several need it or its checksum."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from ..errors import CorruptCheckpointError, NotFoundError, ObjectChangedError
from ..format.directory import Directory, Record, read_directory
from ..format.ranges import join_ranges, range_size_for, read_range, read_records
from ..restore.buffers import Buffers
from ..restore.loader import check_save, is_plain
from ..restore.sources import Sources
from ..storage.base import Reader
from ..storage.parts import combine_crcs
from .ranks import Ranks


def fetch_together(
    ranks: Ranks, sources: Sources, url: str, readers: Sequence[int], save_id: str | None = None
) -> Buffers | None:
    """On every rank. The `readers` each download a share of an archive, and all of them get the whole.

    None where that gains nothing or cannot be done. An ordinary load then works, or says what is wrong.
    """
    if len(readers) < 2:
        return None
    with ExitStack() as stack, suppress(ObjectChangedError):

        def open_file() -> Reader | None:
            with suppress(NotFoundError):
                return stack.enter_context(closing(sources.store.open(url))) if ranks.rank in readers else None
            return None

        def list_records() -> Directory | None:
            with suppress(CorruptCheckpointError):
                return read_directory(reader) if reader and ranks.rank == readers[0] else None
            return None

        reader = ranks.together(open_file)
        seen = ranks.gather(reader and (reader.is_local, (reader.size, reader.version)))
        files = [file for rank in readers if (file := seen[rank])]
        if len(files) < len(readers) or all(file[0] for file in files) or len({file[1] for file in files}) > 1:
            return None
        directory = ranks.gather(ranks.together(list_records))[readers[0]]
        if directory and is_plain(directory):
            check_save(directory, url, save_id)
            return _split_and_exchange(ranks, sources, reader, directory, readers)
    return None


def _split_and_exchange(
    ranks: Ranks, sources: Sources, reader: Reader | None, directory: Directory, readers: Sequence[int]
) -> Buffers | None:
    records = list(directory.records.values())
    ends = list(accumulate(record.size for record in records))
    owners = [
        readers[(end - r.size // 2) * len(readers) // (ends[-1] + 1)] for r, end in zip(records, ends, strict=True)
    ]
    buffers = Buffers(records if reader else ())
    own = [record for record, owner in zip(records, owners, strict=True) if owner == ranks.rank]

    def read_own() -> None:
        if reader and own:
            save_id = directory.stamp.save_id if directory.stamp else None
            sources.read(reader, save_id, lambda file: read_records(file, own, buffers.views, sources.concurrency))

    ranks.together(read_own)
    for record, owner in zip(records, owners, strict=True) if reader else ():
        ranks.pass_on(buffers.views[record.name], owner, readers)
    return buffers if reader else None


@dataclass(frozen=True, slots=True)
class StoredRecord:
    url: str
    record: Record
    offset: int  # of its data in the file


Span = tuple[StoredRecord, int, memoryview]
"""A record, an offset in its data, and where the bytes from there belong."""
_Sum = tuple[StoredRecord, int, int, int]  # an offset, a size and a CRC


class _Piece(NamedTuple):
    stored: StoredRecord
    start: int
    size: int
    view: memoryview | None = None  # without one, it is only summed

    @property
    def offset(self) -> int:
        return self.stored.offset + self.start


def read_spans(ranks: Ranks, sources: Sources, spans: Sequence[Span]) -> None:
    """On every rank, with spans that no other has. A checksum covers a whole record, so the ranks check it together."""

    def read(pieces: Sequence[_Piece]) -> list[_Sum]:
        return [found for sums in ranks.gather(ranks.together(lambda: _read(sources, pieces))) for found in sums]

    # A second reading tells damage on the way from damage in the store.
    for _ in range(2):
        sums = read([_Piece(record, start, len(view), view) for record, start, view in spans])
        sums += read(list(_gaps(sums))[ranks.rank :: ranks.count])
        damaged = [
            stored
            for stored, parts in _by_record(sums).items()
            if stored.record.crc not in (None, combine_crcs((crc, size) for _, size, crc in parts))
        ]
        if not damaged:
            return
    raise CorruptCheckpointError(
        f"{damaged[0].url} is corrupt: record {damaged[0].record.name} does not match its checksum."
    )


def _by_record(sums: list[_Sum]) -> dict[StoredRecord, list[tuple[int, int, int]]]:
    found = defaultdict(list)
    for record, start, size, crc in sorted(sums, key=lambda found: found[1]):
        found[record].append((start, size, crc))
    return found


def _gaps(sums: list[_Sum]) -> Iterator[_Piece]:
    """Padding, which no rank needs."""
    for stored, parts in _by_record(sums).items():
        position = 0
        for start, size, _ in (*parts, (stored.record.size, 0, 0)):
            if start > position:
                yield _Piece(stored, position, start - position)
            position = start + size


def _read(sources: Sources, pieces: Sequence[_Piece]) -> list[_Sum]:
    step = range_size_for(sum(piece.size for piece in pieces), sources.concurrency)
    short = (
        _Piece(stored, start + skip, min(step, size - skip), view and view[skip : skip + step])
        for stored, start, size, view in sorted(pieces, key=lambda piece: (piece.stored.url, piece.offset))
        for skip in range(0, size, step)
    )
    ranges = [group for _, own in groupby(short, lambda piece: piece.stored.url) for group in join_ranges(own, step)]
    with ExitStack() as stack:
        files = {piece.stored.url for piece in pieces}
        readers = {url: stack.enter_context(closing(sources.store.open(url))) for url in files}

        def read(group: list[_Piece]) -> list[_Sum]:
            views = [piece.view or memoryview(bytearray(piece.size)) for piece in group]
            read_range(readers[group[0].stored.url], group, views)
            return [(p.stored, p.start, p.size, crc32(view)) for p, view in zip(group, views, strict=True)]

        stack.callback((pool := ThreadPoolExecutor(sources.concurrency)).shutdown, cancel_futures=True)
        return [found for sums in pool.map(read, ranges) for found in sums]

"""Read the records of an archive as parallel ranges, straight into their buffers, and check their CRCs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from zlib_ng.zlib_ng import crc32

from .._util.units import MIB
from ..errors import CorruptCheckpointError
from ..storage.base import Reader
from ..storage.parts import combine_crcs
from .directory import Record

_SMALL = 64 << 10  # a record this small is read with its header; a gap this small is read over
_LARGEST_RANGE = 16 * MIB

Placed = TypeVar("Placed", bound=Any)  # with an `offset` in the file, and a `size`


class _Piece(NamedTuple):
    record: Record
    offset: int  # in the file
    size: int
    start: int | None  # in the record's data; None for a whole record, header and all


def range_size_for(total: int, concurrency: int) -> int:
    """As few requests as keep every connection busy."""
    return min(max(total // concurrency, MIB), _LARGEST_RANGE)


def _pieces(reader: Reader, records: Iterable[Record], range_size: int, check_headers: bool) -> Iterator[_Piece]:
    for record in sorted(records, key=lambda record: record.start):
        if record.end - record.start <= _SMALL:
            yield _Piece(record, record.start, record.end - record.start, None)
        else:
            offset = record.locate(reader, check_headers)
            for start in range(0, record.size, range_size):
                yield _Piece(record, offset + start, min(range_size, record.size - start), start)


def join_ranges(pieces: Iterable[Placed], range_size: int) -> Iterator[list[Placed]]:
    """Of pieces in the file's order, those that one request can fetch."""
    group: list[Placed] = []
    for piece in pieces:
        if group and (
            piece.offset - group[-1].offset - group[-1].size > _SMALL
            or piece.offset + piece.size - group[0].offset > range_size + _SMALL
        ):
            yield group
            group = []
        group.append(piece)
    if group:
        yield group


def read_range(reader: Reader, pieces: Sequence[Placed], targets: Sequence[memoryview]) -> None:
    views, position = [], pieces[0].offset
    for piece, target in zip(pieces, targets, strict=True):
        if piece.offset > position:
            views.append(memoryview(bytearray(piece.offset - position)))
        views.append(target)
        position = piece.offset + piece.size
    reader.read_into(pieces[0].offset, views)


def _read_pieces(reader: Reader, pieces: list[_Piece], buffers: Mapping[str, memoryview]) -> list[tuple[int, int]]:
    targets = [
        memoryview(bytearray(piece.size))
        if piece.start is None or piece.record.name not in buffers
        else buffers[piece.record.name][piece.start : piece.start + piece.size]
        for piece in pieces
    ]
    read_range(reader, pieces, targets)
    crcs = []
    for piece, data in zip(pieces, targets, strict=True):
        if piece.start is None:
            skip = piece.record.data_offset(data, reader.url) - piece.offset
            data = data[skip : skip + piece.record.size]
            if piece.record.name in buffers:
                buffers[piece.record.name][:] = data
        crcs.append((crc32(data), len(data)))
    return crcs


def read_records(
    reader: Reader,
    records: Iterable[Record],
    buffers: Mapping[str, memoryview],
    concurrency: int,
    on_progress: Callable[[int], object] = lambda size: None,
    check_headers: bool = False,
) -> None:
    """Fill `buffers`; a record without one is only checked. Raises CorruptCheckpointError."""
    records = list(records)
    # A second reading tells damage on the way from damage in the store.
    for _ in range(2):
        range_size = range_size_for(sum(record.size for record in records), concurrency)
        ranges = list(join_ranges(_pieces(reader, records, range_size, check_headers), range_size))
        crcs: dict[str, list[tuple[int, int]]] = defaultdict(list)
        pool = ThreadPoolExecutor(concurrency)
        try:
            for pieces, found in zip(ranges, pool.map(lambda r: _read_pieces(reader, r, buffers), ranges), strict=True):
                for piece, crc in zip(pieces, found, strict=True):
                    crcs[piece.record.name].append(crc)
                on_progress(sum(piece.size for piece in pieces))
        finally:
            pool.shutdown(cancel_futures=True)  # and wait: the threads write into the caller's memory
        records = [record for record in records if record.crc not in (None, combine_crcs(crcs[record.name]))]
        if not records:
            return
    raise CorruptCheckpointError(f"{reader.url} is corrupt: record {records[0].name} does not match its checksum.")


def read_span(reader: Reader, offset: int, size: int, concurrency: int) -> Iterator[bytes]:
    """Consecutive pieces of a span, in order, fetched a few ahead."""
    step = 4 * MIB
    with ThreadPoolExecutor(concurrency) as pool:
        for wave in range(offset, offset + size, step * concurrency):
            starts = range(wave, min(wave + step * concurrency, offset + size), step)
            yield from pool.map(lambda start: reader.read(start, min(step, offset + size - start)), starts)


def read_checked(
    reader: Reader, offset: int, size: int, crc: int | None, concurrency: int, problem: str
) -> Iterator[bytes]:
    """`read_span`, which raises CorruptCheckpointError after the last piece unless the whole has this CRC32."""
    found = 0
    for piece in read_span(reader, offset, size, concurrency):
        found = crc32(piece, found)
        yield piece
    if crc not in (None, found):
        raise CorruptCheckpointError(problem)

"""Cut files into parts."""

from collections.abc import Iterable

from xxhash import xxh3_128
from zlib_ng.zlib_ng import crc32_combine

from .._util.units import MIB
from .base import Part

SMALLEST_PART = 5 * MIB
MOST_PARTS = 10_000
_ENOUGH_PARTS = 32


def choose_part_size(file_size: int, preferred: int) -> int:
    """Halve or double, so that files of similar size are cut at the same offsets and can share parts."""
    size = preferred
    while size > SMALLEST_PART and file_size < size * _ENOUGH_PARTS:
        size = max(size // 2, SMALLEST_PART)
    while file_size > size * MOST_PARTS:
        size *= 2
    return size


def count_parts(file_size: int, part_size: int) -> int:
    return max(1, -(-file_size // part_size))


def digest(part: Part) -> bytes:
    """160 bits from two unrelated functions. A cryptographic hash would cost a third of the uploader's CPU."""
    hasher = xxh3_128()
    for view in part.views:
        hasher.update(view)
    return hasher.digest() + part.crc.to_bytes(4, "big")


def combine_crcs(parts: Iterable[tuple[int, int]]) -> int:
    """The CRC32 of a whole, from the (CRC32, size) of its parts."""
    total = 0
    for crc, size in parts:
        total = crc32_combine(total, crc, size)
    return total

"""Lay a stored, 64-byte aligned zip over bytes that live elsewhere.

Each CRC follows its data, in a descriptor, as in torch's own files. So one pass in file order
is enough, and a file can be sent before all of its data has been copied.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

from .layout import Layout, Walk

ALIGNMENT = 64
_ROOT = "archive/"
_LIMIT = 0xFFFFFFFF
_FLAGS = 0x0808  # a descriptor follows the data; names are UTF-8
_VERSION = 45
_DATE = 0x21  # 1980-01-01, so equal records give equal bytes
_LOCAL = struct.Struct("<4sHHHHHIIIHH")
_CENTRAL = struct.Struct("<4sHHHHHHIIIHHHHHII")


@dataclass(frozen=True, slots=True)
class TorchZip(Layout):
    """The records of one `torch.save` file, as (name, size), in file order."""

    records: tuple[tuple[str, int], ...]
    comment: bytes = b""

    def stamped(self, comment: bytes) -> "TorchZip":
        return TorchZip(self.records, comment)

    def walk(self) -> Walk:
        position = 0
        entries = []
        for short_name, size in self.records:
            name = (_ROOT + short_name).encode()
            header = _local_header(name, size, position)
            yield header
            crc = (yield size) or 0
            descriptor = struct.pack("<4sIQQ" if size >= _LIMIT else "<4sIII", b"PK\x07\x08", crc, size, size)
            yield descriptor
            entries.append(_central_entry(name, size, crc, position))
            position += len(header) + size + len(descriptor)
        directory = b"".join(entries)
        yield directory + b"".join(_end_records(len(entries), len(directory), position, self.comment))


def _local_header(name: bytes, size: int, position: int) -> bytes:
    zip64 = struct.pack("<HHQQ", 1, 16, 0, 0) if size >= _LIMIT else b""
    padding = -(position + _LOCAL.size + len(name) + len(zip64) + 4) % ALIGNMENT
    extra = zip64 + struct.pack("<2sH", b"FB", padding) + bytes(padding)
    unknown = _LIMIT if zip64 else 0
    fixed = _LOCAL.pack(b"PK\x03\x04", _VERSION, _FLAGS, 0, 0, _DATE, 0, unknown, unknown, len(name), len(extra))
    return fixed + name + extra


def _central_entry(name: bytes, size: int, crc: int, position: int) -> bytes:
    wide = [value for value in (size, size, position) if value >= _LIMIT]
    extra = struct.pack(f"<HH{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""
    size, position = min(size, _LIMIT), min(position, _LIMIT)
    head = (b"PK\x01\x02", _VERSION, _VERSION, _FLAGS, 0, 0, _DATE)
    return _CENTRAL.pack(*head, crc, size, size, len(name), len(extra), 0, 0, 0, 0, position) + name + extra


def _end_records(count: int, size: int, position: int, comment: bytes) -> Iterator[bytes]:
    yield struct.pack("<4sQHHIIQQQQ", b"PK\x06\x06", 44, _VERSION, _VERSION, 0, 0, count, count, size, position)
    yield struct.pack("<4sIQI", b"PK\x06\x07", 0, position + size, 1)
    count, size, position = min(count, 0xFFFF), min(size, _LIMIT), min(position, _LIMIT)
    yield struct.pack("<4sHHHHIIH", b"PK\x05\x06", 0, 0, count, count, size, position, len(comment)) + comment

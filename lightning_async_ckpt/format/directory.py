"""Read and check the table of contents of a stored `torch.save` file."""

import io
import struct
import zipfile
from dataclasses import dataclass
from itertools import pairwise

from .._util.memory import without_collections
from .._util.units import MIB
from ..errors import CorruptCheckpointError
from ..storage.base import Reader
from .files.torch_zip import ALIGNMENT
from .stamp import Stamp

TAIL = 256 << 10
SHORT_TAIL = 512  # enough for one of DCP's archives, which holds one tensor
_LARGEST_DIRECTORY = 512 * MIB
_LOCAL_HEADER = 30


@dataclass(frozen=True, slots=True)
class Record:
    name: str
    size: int
    crc: int | None  # None where torch was told to compute no checksums
    start: int  # of its local header
    end: int  # where the next record, or the directory, starts

    def data_offset(self, header: bytes | memoryview, url: str) -> int:
        """Where the data starts, given the bytes at `start`."""
        if len(header) >= _LOCAL_HEADER and header[:4] == b"PK\x03\x04":
            offset = self.start + _LOCAL_HEADER + sum(struct.unpack_from("<HH", header, 26))
            if offset + self.size <= self.end:
                return offset
        raise CorruptCheckpointError(f"{url} is corrupt: the header of record {self.name} is damaged.")

    def locate(self, reader: Reader, read_header: bool = False) -> int:
        """Where the data starts. Alignment usually tells without a request; the CRC then confirms it."""
        if self.crc is not None and not read_header:
            for descriptor in (16, 24):
                offset = self.end - descriptor - self.size
                if offset % ALIGNMENT == 0 and offset >= self.start + _LOCAL_HEADER:
                    return offset
        return self.data_offset(reader.read(self.start, _LOCAL_HEADER), reader.url)


@dataclass(frozen=True, slots=True)
class Directory:
    records: dict[str, Record]
    stamp: Stamp | None
    compressed: bool


def is_legacy_pickle(reader: Reader) -> bool:
    """Whether torch wrote this in its format from before zip, which has no checksums."""
    return b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19" in reader.read(0, min(reader.size, 24))


@without_collections()
def read_directory(reader: Reader, tail: int = TAIL) -> Directory:
    """Raises CorruptCheckpointError. The records are disjoint and lie inside the file, which bounds their sizes."""
    try:
        with zipfile.ZipFile(_TailFile(reader, tail)) as archive:
            stamp = Stamp.from_comment(archive.comment, reader.url)
            infos = sorted(archive.infolist(), key=lambda info: info.header_offset)
            limits = [info.header_offset for info in infos] + [archive.start_dir]
    except (zipfile.BadZipFile, NotImplementedError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise CorruptCheckpointError(f"{reader.url} {_diagnose(reader, error)}") from None

    checksummed = stamp is not None or any(info.CRC for info in infos)
    records = {}
    for info, (start, end) in zip(infos, pairwise(limits), strict=True):
        name = info.filename.partition("/")[2]
        if start < 0 or start + _LOCAL_HEADER + info.compress_size > end or end > reader.size or name in records:
            raise CorruptCheckpointError(f"{reader.url} is corrupt: record {name!r} does not fit its place.")
        records[name] = Record(name, info.compress_size, info.CRC if checksummed else None, start, end)
    if "data.pkl" not in records:
        raise CorruptCheckpointError(f"{reader.url} is a zip file but not a torch checkpoint: it has no data.pkl.")
    # An empty record has the checksum 0, so a run of zeros in the directory would pass for one.
    if any(name in records and not records[name].size for name in ("data.pkl", "byteorder")):
        raise CorruptCheckpointError(f"{reader.url} is corrupt: its table of contents is damaged.")
    compressed = any(info.compress_type != zipfile.ZIP_STORED for info in infos)
    if compressed and stamp:
        raise CorruptCheckpointError(f"{reader.url} is corrupt: its table of contents is damaged.")
    return Directory(records, stamp, compressed)


def _diagnose(reader: Reader, error: Exception) -> str:
    if reader.size == 0:
        return "is empty."
    if reader.read(0, min(4, reader.size)) == b"PK\x03\x04":
        return f"is truncated or corrupt: its table of contents cannot be read ({error})."
    return "is not a torch checkpoint: it does not start like one."


class _TailFile(io.RawIOBase):
    """A file for `zipfile`, whose many small reads near the end cost one request."""

    def __init__(self, reader: Reader, tail: int) -> None:
        self._reader = reader
        self._position = 0
        self._tail_start = max(0, reader.size - tail)
        self._tail = reader.read(self._tail_start, reader.size - self._tail_start)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._reader.size)[whence]
        if position < 0:
            raise ValueError("an offset points before the file") if whence == io.SEEK_SET else OSError("short file")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        start = min(self._position, self._reader.size)
        end = self._reader.size if size < 0 else min(start + size, self._reader.size)
        if end - start > _LARGEST_DIRECTORY:
            raise ValueError("it claims an impossible size")
        self._position = end
        if start >= self._tail_start:
            return self._tail[start - self._tail_start : end - self._tail_start]
        return self._reader.read(start, end - start)

"""The list of a sharded checkpoint's files, written once every rank's are stored."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from zlib_ng.zlib_ng import crc32

from ..errors import CorruptCheckpointError
from ..storage import urls
from ..storage.base import Entry, Store
from .stamp import Stamp
from .styles import STYLES

MANIFEST = "async_ckpt_manifest.json"


@dataclass(frozen=True, slots=True)
class StoredFile:
    size: int
    crc32: int


@dataclass(frozen=True, slots=True)
class Shard:
    """Tells `Saver.save_shard` which rank is saving, and how the checkpoint's folder is laid out.

        Shard(rank=0, world_size=8, style="deepspeed", tag="global_step900")

    `tag` names the subfolder that holds the files.
    """

    rank: int
    world_size: int
    style: str  # one of `STYLES`
    tag: str
    move_pointer: bool = True
    root_files: Mapping[str, bytes] = field(default_factory=dict)  # rank 0's small files, beside the pointer
    index: Any = None  # JSON: this rank's share of DCP's metadata


def files_to_json(files: dict[str, StoredFile]) -> dict[str, Any]:
    return {name: {"size": file.size, "crc32": file.crc32} for name, file in sorted(files.items())}


def files_from_json(fields: dict[str, Any]) -> dict[str, StoredFile]:
    files = {name: StoredFile(file["size"], file["crc32"]) for name, file in fields.items()}
    for name, file in files.items():
        if not urls.is_safe_name(name):
            raise ValueError(f"the name {name!r} leaves the checkpoint's directory")
        if not (type(file.size) is type(file.crc32) is int and 0 <= file.size < 1 << 50 and 0 <= file.crc32 < 1 << 32):
            raise ValueError(f"the size or checksum of {name!r} is impossible")
    return files


@dataclass(frozen=True, slots=True)
class Manifest:
    stamp: Stamp
    style: str
    tag: str  # the folder name that was asked for
    world_size: int
    files: dict[str, StoredFile]  # by name, relative to the manifest
    last: tuple[str, ...] = ()  # of those: written last and deleted first, since stock readers cannot do without them

    def closed_by(self, last_files: Mapping[str, bytes]) -> "Manifest":
        stored = {name: StoredFile(len(data), crc32(data)) for name, data in last_files.items()}
        return replace(self, files=self.files | stored, last=tuple(last_files))

    def encode(self) -> bytes:
        fields = {"style": self.style, "tag": self.tag, "world_size": self.world_size}
        files = {"files": files_to_json(self.files)} | ({"last": self.last} if self.last else {})
        return json.dumps(self.stamp.fields() | fields | files, indent=1).encode()

    @classmethod
    def decode(cls, data: bytes, url: str) -> "Manifest":
        """Raises CorruptCheckpointError."""
        try:
            fields = json.loads(data)
            stamp = Stamp.from_fields(fields, url)
            style, tag, world_size = fields["style"], fields["tag"], fields["world_size"]
            if style not in list(STYLES) or not urls.is_safe_name(tag):
                raise ValueError("bad style or tag")
            if type(world_size) is not int or world_size < 1:
                raise ValueError("bad world size")
            files, last = files_from_json(fields["files"]), tuple(fields.get("last", ()))
            if not files.keys() >= set(last):
                raise ValueError("a last file is not among its files")
            return cls(stamp, style, tag, world_size, files, last)
        except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise CorruptCheckpointError(f"{url} is not a valid manifest: {cause}.") from None

    @classmethod
    def read(cls, store: Store, folder: str) -> "Manifest | None":
        url = urls.join(folder, MANIFEST)
        data = store.get(url)
        return None if data is None else cls.decode(data, url)

    def check_present(self, folder: str, listing: list[Entry]) -> None:
        """Raises CorruptCheckpointError unless every file is there with its size."""
        sizes = {urls.relative(entry.url, folder): entry.size for entry in listing}
        for name, file in self.files.items():
            if name not in sizes:
                raise CorruptCheckpointError(f"{urls.join(folder, name)} is missing.")
            if sizes[name] != file.size:
                raise CorruptCheckpointError(
                    f"{urls.join(folder, name)} has {sizes[name]} bytes, and its manifest says {file.size}."
                )

"""One rank's part of one save, as a folder in a tier.

Its `entry.json` is written last, so a folder without one is scrap. Whoever needs a folder holds a shared lock on it,
which a dead process gives up by itself.
"""

import base64
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, astuple, dataclass, replace
from typing import Any

from ..errors import CheckpointError
from ..format.manifest import Shard, StoredFile
from ..format.stamp import Stamp
from ..format.styles import DCP
from ..format.verify import has_sound_frame, verify_local
from ..storage import urls
from ..storage.local import LocalStore
from .slot_files import TierStore, is_in_slot

SUFFIX = ".spill"
ENTRY = "entry.json"
_UPLOADED = "uploaded"


@dataclass(frozen=True, slots=True)
class Origin:
    """The training run that made a save."""

    folder: str  # in the store
    run: str  # what the marker in that folder says
    follows_commit: bool  # so if the folder is empty, somebody has emptied it
    attempt: str
    number: int = 0  # of a rolling snapshot, which the next one replaces
    record: str = ""  # of its attempt, so that the run can go on while the store is down


@dataclass(frozen=True, slots=True)
class Spilled:
    folder: str
    url: str
    stamp: Stamp
    files: dict[str, StoredFile]  # by name; the name of a single file is empty
    shard: Shard | None
    origin: Origin | None = None
    is_copy: bool = False  # of an entry in another node's tier

    @property
    def rank(self) -> int:
        return self.shard.rank if self.shard else 0

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())

    @property
    def is_rolling(self) -> bool:
        return bool(self.origin and self.origin.number)

    def path(self, name: str) -> str:
        return path_in(self.folder, name)

    def encode(self) -> bytes:
        fields: dict[str, Any] = self.stamp.fields() | {
            "url": self.url,
            "files": {name: astuple(file) for name, file in self.files.items()},
        }
        if shard := self.shard:
            root_files = {name: base64.b64encode(data).decode() for name, data in shard.root_files.items()}
            fields["shard"] = {name: getattr(shard, name) for name in Shard.__dataclass_fields__}
            fields["shard"]["root_files"] = root_files
        if self.origin:
            fields |= {"origin": asdict(self.origin), "is_copy": self.is_copy}
        return json.dumps(fields).encode()

    @classmethod
    def decode(cls, data: bytes, folder: str) -> "Spilled | None":
        with suppress(AttributeError, KeyError, TypeError, ValueError, CheckpointError):
            fields = json.loads(data)
            shard = Shard(**fields["shard"]) if "shard" in fields else None
            if shard:
                root_files = {name: base64.b64decode(text) for name, text in shard.root_files.items()}
                shard = replace(shard, root_files=root_files)
            files = {name: StoredFile(*file) for name, file in fields["files"].items()}
            origin = Origin(**fields["origin"]) if "origin" in fields else None
            if all(name == "" or urls.is_safe_name(name) for name in files):
                stamp = Stamp.from_fields(fields, folder)
                return cls(folder, fields["url"], stamp, files, shard, origin, fields.get("is_copy", False))
        return None

    def write(self) -> None:
        LocalStore().put(os.path.join(self.folder, ENTRY), self.encode())

    @classmethod
    def read(cls, folder: str) -> "Spilled | None":
        with suppress(OSError), open(os.path.join(folder, ENTRY), "rb") as file:
            return cls.decode(file.read(), folder)
        return None

    def is_in_slot(self) -> bool:
        return any(is_in_slot(self.path(name)) for name in self.files)

    def is_present(self) -> bool:
        """Whether each file is there, with its size."""
        with suppress(CheckpointError):
            for name, expected in self.files.items():
                with closing(TierStore().open(self.path(name))) as reader:
                    if reader.size != expected.size:
                        return False
            return True
        return False

    def verify(self) -> None:
        """Raises CheckpointError."""
        for name, expected in self.files.items():
            verify_local(TierStore(), self.path(name), expected, concurrency=4)

    def has_sound_frames(self) -> bool:
        """Whether all is well but for the bytes that a load checks."""
        items = self.shard.index if self.shard and self.shard.style == DCP.name else ()
        for name, expected in self.files.items():
            starts = sorted(item["offset"] for item in items or () if item["file"] == name)
            with closing(TierStore().open(self.path(name))) as reader:
                if not has_sound_frame(reader, expected, starts or (0,)):
                    return False
        return True

    def is_uploaded(self) -> bool:
        return os.path.exists(os.path.join(self.folder, _UPLOADED))

    def mark_uploaded(self) -> None:
        with suppress(OSError), open(os.path.join(self.folder, _UPLOADED), "w"):
            pass

    def is_in_use(self) -> bool:
        with held(self.folder, alone=True) as is_ours:
            return not is_ours

    def discard(self) -> None:
        erase(self.folder)


def path_in(folder: str, name: str) -> str:
    return os.path.join(folder, "files", name or "checkpoint")


def erase(folder: str) -> None:
    with suppress(OSError):  # first, so that a kill leaves scrap
        os.unlink(os.path.join(folder, ENTRY))
    shutil.rmtree(folder, ignore_errors=True)


def lock(folder: str, alone: bool = False, wait: bool = True) -> int | None:
    """A descriptor that holds `folder` until it is closed; None if it is gone, or taken and not to be waited for."""
    with suppress(FileNotFoundError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_EX if alone else fcntl.LOCK_SH) | (0 if wait else fcntl.LOCK_NB))
            return descriptor
        except BlockingIOError:
            os.close(descriptor)
    return None


def unlock(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked loader worker may have the descriptor too
    os.close(descriptor)


@contextmanager
def held(folder: str, alone: bool = False, wait: bool = False) -> Iterator[bool]:
    descriptor = lock(folder, alone, wait)
    try:
        yield descriptor is not None
    finally:
        if descriptor is not None:
            unlock(descriptor)

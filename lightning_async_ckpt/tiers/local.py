"""Finished checkpoint files in a local directory: a queue while the store is slow, and a cache afterwards.

Each save of each rank has a folder there. Its `entry.json` is written last, so a folder without one
is scrap. Whoever uses a folder holds a lock on it, which a dead process gives up by itself.
"""

import base64
import fcntl
import json
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass, replace
from typing import Any

from ..errors import CheckpointError
from ..format.manifest import Shard, StoredFile
from ..format.stamp import Stamp
from ..storage.base import Store
from ..storage.local import LocalStore

_SUFFIX = ".spill"
_ENTRY = "entry.json"
_SIZE = "reserved"
_UPLOADED = "uploaded"
_HEADROOM = 1 << 20  # for an entry's small files and folders


@dataclass(frozen=True, slots=True)
class Spilled:
    folder: str
    url: str
    stamp: Stamp
    files: dict[str, StoredFile]  # by name; the name of a single file is empty
    shard: Shard | None

    def path(self, name: str) -> str:
        return os.path.join(self.folder, "files", name or "checkpoint")

    def write(self) -> None:
        fields: dict[str, Any] = self.stamp.fields() | {
            "url": self.url,
            "files": {name: astuple(file) for name, file in self.files.items()},
        }
        if shard := self.shard:
            root_files = {name: base64.b64encode(data).decode() for name, data in shard.root_files.items()}
            fields["shard"] = {name: getattr(shard, name) for name in Shard.__dataclass_fields__}
            fields["shard"]["root_files"] = root_files
        LocalStore().put(os.path.join(self.folder, _ENTRY), json.dumps(fields).encode())

    @classmethod
    def read(cls, folder: str) -> "Spilled | None":
        with suppress(OSError, KeyError, TypeError, ValueError, CheckpointError):
            with open(os.path.join(folder, _ENTRY), "rb") as file:
                fields = json.load(file)
            shard = Shard(**fields["shard"]) if "shard" in fields else None
            if shard:
                root_files = {name: base64.b64decode(text) for name, text in shard.root_files.items()}
                shard = replace(shard, root_files=root_files)
            files = {name: StoredFile(*file) for name, file in fields["files"].items()}
            return cls(folder, fields["url"], Stamp.from_fields(fields, folder), files, shard)
        return None

    def is_uploaded(self) -> bool:
        return os.path.exists(os.path.join(self.folder, _UPLOADED))

    def mark_uploaded(self) -> None:
        with suppress(OSError), open(os.path.join(self.folder, _UPLOADED), "w"):
            pass

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def lock(folder: str, wait: bool = False) -> int | None:
    """A descriptor that holds `folder` until it is closed; None if another holds it or it is gone."""
    with suppress(FileNotFoundError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            return descriptor
        except BlockingIOError:
            os.close(descriptor)
    return None


@contextmanager
def _held(folder: str, wait: bool = False) -> Iterator[bool]:
    descriptor = lock(folder, wait)
    try:
        yield descriptor is not None
    finally:
        if descriptor is not None:
            os.close(descriptor)


class LocalTier:
    def __init__(self, directory: str, limit: int) -> None:
        self.directory, self._limit = directory, limit
        # A finished entry never changes, so each is read once, and a save costs no more as the tier fills.
        self._finished: dict[str, Spilled] = {}
        self._sizes: dict[str, int] = {}
        self._refreshing = threading.Lock()

    def _refresh(self) -> tuple[list[Spilled], set[str]]:
        """The finished entries, and the other folders."""
        with self._refreshing:
            names = os.listdir(self.directory) if os.path.isdir(self.directory) else []
            folders = {f"{self.directory}/{name}" for name in names if name.endswith(_SUFFIX)}
            for folder in self._finished.keys() - folders:
                del self._finished[folder], self._sizes[folder]
            for folder in folders - self._finished.keys():
                if entry := Spilled.read(folder):
                    self._finished[folder], self._sizes[folder] = entry, _reserved(folder)
            return list(self._finished.values()), folders - self._finished.keys()

    def entries(self) -> list[Spilled]:
        """Oldest first."""
        return sorted(self._refresh()[0], key=lambda entry: entry.stamp.taken)

    def reserve(self, name: str, size: int) -> tuple[str, int] | None:
        """A new folder and its lock; None if `size` bytes do not fit even without the uploaded entries."""
        os.makedirs(self.directory, exist_ok=True)
        with _held(self.directory, wait=True):
            unfinished = self._refresh()[1]
            for folder in unfinished:
                if not os.path.exists(os.path.join(folder, _ENTRY)):
                    self._evict(folder)
            used = sum(self._sizes.copy().values()) + sum(map(_reserved, unfinished))
            excess = size - min(self._limit - used, shutil.disk_usage(self.directory).free - _HEADROOM)
            uploaded = (entry.folder for entry in self.entries() if entry.is_uploaded()) if excess > 0 else ()
            victims, freed = [], 0
            for folder in uploaded:
                victims.append(folder)
                if (freed := freed + _reserved(folder)) >= excess:
                    break
            folder = os.path.join(self.directory, name + _SUFFIX)
            if freed < excess or sum(map(self._evict, victims)) < excess or os.path.exists(folder):
                return None
            os.mkdir(folder)
            with open(os.path.join(folder, _SIZE), "w") as file:
                file.write(str(size))
            descriptor = lock(folder)
            assert descriptor is not None
            return folder, descriptor

    def _evict(self, folder: str) -> int:
        with _held(folder) as ours:
            size = _reserved(folder) if ours else 0
            if ours:
                shutil.rmtree(folder, ignore_errors=True)
            return size

    def forget(self, url: str, before: float, save_id: str | None = None) -> None:
        """Delete the copies of a checkpoint that has been removed, or replaced by the save `save_id`."""
        for entry in self._refresh()[0]:
            if entry.url == url and entry.stamp.taken < before and entry.stamp.save_id != save_id:
                self._evict(entry.folder)

    def left_behind(self) -> list[Spilled]:
        """The entries that still need uploading and that no process is working on."""
        entries = []
        for entry in self.entries():
            with _held(entry.folder) as free:
                if free and not entry.is_uploaded():
                    entries.append(entry)
        return entries

    def copies(self, save_id: str, name: str) -> list[tuple[Store, str]]:
        """The local files that may equal the stored file `name` of that save."""
        entries = [entry for entry in self.entries() if entry.stamp.save_id == save_id]
        return [(LocalStore(), entry.path(own)) for entry in entries for own in entry.files if own in ("", name)]


def _reserved(folder: str) -> int:
    with suppress(OSError, ValueError), open(os.path.join(folder, _SIZE)) as file:
        return int(file.read())
    return 0

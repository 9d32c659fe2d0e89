"""A node's directory of finished checkpoint files: a queue for the store, and the nearest place to resume from."""

import os
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress

from ..storage.base import Store
from .entry import ENTRY, SUFFIX, Origin, Spilled, erase, held, lock
from .slot_files import TierStore

_SIZE = "reserved"
_HEADROOM = 1 << 20  # for an entry's small files and folders
_UPLOADED_SAVES_KEPT = 2  # of one run


class LocalTier:
    def __init__(self, directory: str, limit: int = 0) -> None:
        self.directory, self._limit = directory, limit
        # A finished entry never changes, so each is read once, and a save costs no more as the tier fills.
        self._finished: dict[str, Spilled] = {}
        self._sizes: dict[str, int] = {}
        self._refreshing = threading.Lock()

    @classmethod
    def at(cls, url: str) -> "LocalTier | None":
        """If `url` is a directory that holds entries."""
        is_tier = os.path.isdir(url) and any(name.endswith(SUFFIX) for name in os.listdir(url))
        return cls(url) if is_tier else None

    def make(self) -> None:
        os.makedirs(self.directory, mode=0o700, exist_ok=True)

    def is_in_memory(self) -> bool:
        import psutil  # which the uploader need not load

        mounts = (each.mountpoint for each in psutil.disk_partitions(all=True) if each.fstype == "tmpfs")
        directory = os.path.realpath(TierStore().home_of_probes(self.directory))  # it may not exist yet
        above = (mount for mount in mounts if os.path.commonpath([mount, directory]) == mount)
        with suppress(OSError):
            return any(os.stat(mount).st_dev == os.stat(directory).st_dev for mount in above)
        return False

    def _refresh(self) -> tuple[list[Spilled], set[str]]:
        """The finished entries, and the other folders."""
        with self._refreshing:
            names = os.listdir(self.directory) if os.path.isdir(self.directory) else []
            folders = {f"{self.directory}/{name}" for name in names if name.endswith(SUFFIX)}
            for folder in self._finished.keys() - folders:
                del self._finished[folder], self._sizes[folder]
            others = set(filter(_is_own, folders - self._finished.keys()))
            for folder in others:
                if entry := Spilled.read(folder):
                    self._finished[folder], self._sizes[folder] = entry, reserved(folder)
            return list(self._finished.values()), others - self._finished.keys()

    def entries(self) -> list[Spilled]:
        """Oldest first."""
        return sorted(self._refresh()[0], key=lambda entry: entry.stamp.taken)

    def scrap(self) -> list[str]:
        """The folders that are being written, or whose writer has died."""
        return [folder for folder in self._refresh()[1] if not os.path.exists(os.path.join(folder, ENTRY))]

    def sweep(self) -> None:
        """Delete what dead processes have left unfinished."""
        with held(self.directory, alone=True, wait=True):
            for folder in self.scrap():
                with held(folder, alone=True) as is_ours:
                    if is_ours and not os.path.exists(os.path.join(folder, ENTRY)):  # it may have just been finished
                        erase(folder)

    def reserve(self, name: str, size: int, is_there: bool = False) -> tuple[str, int] | None:
        """A new folder and its lock; None if `size` bytes do not fit even without the uploaded entries.

        If it `is_there` already, in a slot, it counts towards the limit but needs no free space.
        """
        self.make()
        self.sweep()
        with held(self.directory, alone=True, wait=True):
            unfinished = self._refresh()[1]
            used = sum(self._sizes.copy().values()) + sum(map(reserved, unfinished))
            free = shutil.disk_usage(self.directory).free - _HEADROOM + size * is_there
            excess = size - min(self._limit - used, free)
            uploaded = (entry.folder for entry in self.entries() if entry.is_uploaded()) if excess > 0 else ()
            victims, freed = [], 0
            for folder in uploaded:
                victims.append(folder)
                if (freed := freed + reserved(folder)) >= excess:
                    break
            folder = os.path.join(self.directory, name + SUFFIX)
            if freed < excess or sum(map(self.evict, victims)) < excess or os.path.exists(folder):
                return None
            os.mkdir(folder, 0o700)
            with open(os.path.join(folder, _SIZE), "w") as file:
                file.write(str(size))
            descriptor = lock(folder)
            assert descriptor is not None
            return folder, descriptor

    def evict(self, folder: str) -> int:
        """Unless it is in use. Returns the bytes freed."""
        with held(folder, alone=True) as is_ours:
            size = reserved(folder) if is_ours else 0
            if is_ours:
                erase(folder)
            return size

    def evict_all(self, matches: Callable[[Spilled], object]) -> None:
        with suppress(OSError):
            for entry in filter(matches, self._refresh()[0]):
                self.evict(entry.folder)

    def forget(self, url: str, before: float, save_id: str | None = None) -> None:
        """Delete the copies of a checkpoint that has been removed, or replaced by the save `save_id`."""
        self.evict_all(lambda e: e.url == url and e.stamp.taken < before and e.stamp.save_id != save_id)

    def trim(self, origin: Origin) -> None:
        """Keep only the newest of a run's saves that the store has too."""
        own = [e for e in self.entries() if e.origin and e.origin.folder == origin.folder and e.is_uploaded()]
        old = list(dict.fromkeys(entry.stamp.save_id for entry in own))[:-_UPLOADED_SAVES_KEPT]
        self.evict_all(lambda entry: entry.stamp.save_id in old)

    def copies(self, save_id: str, url: str) -> list[tuple[Store, str]]:
        """The local files that may equal the stored file `url` of that save."""
        entries = [entry for entry in self.entries() if entry.stamp.save_id == save_id]
        names = [name for entry in entries for name in entry.files if not name or url.endswith(f"/{name}")]
        name = max(names, key=len, default=None)  # `a.pt` and `sub/a.pt` may both be there
        return [(TierStore(), entry.path(name)) for entry in entries if name is not None and name in entry.files]


def _is_own(folder: str) -> bool:
    """In a directory such as /dev/shm, anybody could offer a pickle to resume from."""
    with suppress(OSError):
        return os.lstat(folder).st_uid == os.geteuid() or not os.stat(os.path.dirname(folder)).st_mode & 0o002
    return False


def reserved(folder: str) -> int:
    with suppress(OSError, ValueError), open(os.path.join(folder, _SIZE)) as file:
        return int(file.read())
    return 0

"""Local and shared paths: write beside the target, fsync, then rename."""

import errno
import os
import stat
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice, takewhile

from ..errors import NotFoundError, ObjectChangedError, StoreError
from . import urls
from .base import Entry, Features, Pace, Part, Reader, Store, Unfinished, Upload

_CURES = {
    errno.ENOSPC: "Free some space there, or keep fewer checkpoints.",
    errno.EDQUOT: "Raise the quota, or keep fewer checkpoints.",
    errno.EACCES: "Give this user access, or choose another directory.",
    errno.EROFS: "Choose a writable directory.",
    errno.EISDIR: "A directory has that name: remove it or choose another name.",
    errno.EEXIST: "A file is in the way of that directory: remove it or choose another name.",
    errno.ENOTDIR: "A file is in the way of that directory: remove it or choose another name.",
}
_MOUNT_CURE = (
    "A mount that writes only in sequence and cannot rename, such as mountpoint-s3, cannot hold checkpoints. "
    "Give the bucket's URL instead."
)
_CURES |= dict.fromkeys((errno.ENOSYS, errno.ENOTSUP, errno.ESPIPE), _MOUNT_CURE)
_ABSENT = (FileNotFoundError, NotADirectoryError)


@contextmanager
def _explained(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except StoreError:
        raise
    except OSError as error:
        if error.errno == errno.ESTALE and action == "read":  # NFS, after a rename by another client
            raise ObjectChangedError(f"{path} was replaced while it was being read.") from None
        cure = _CURES.get(error.errno or 0, "")
        raise StoreError(f"cannot {action} {path}: {error.strerror or error}. {cure}".strip()) from None


def _sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network filesystems cannot
            raise
    finally:
        os.close(descriptor)


def _make_folder(folder: str) -> None:
    if not os.path.isdir(folder):
        _make_folder(urls.parent(folder))
        os.makedirs(folder, exist_ok=True)
        _sync_folder(urls.parent(folder))


class LocalStore(Store):
    can_link = True

    def home_of_probes(self, folder: str) -> str:
        return folder if os.path.lexists(folder) else self.home_of_probes(urls.parent(folder))

    def check(self, folder: str) -> Features:
        probe = urls.temporary_name(self.home_of_probes(folder))
        upload = _LocalUpload(probe)
        try:
            for offset in (1, 0):  # as parts arrive
                upload.write(Part(offset + 1, offset, 1, 0, [memoryview(b"p")]), lambda size: None)
            upload.commit()
            with suppress(StoreError):  # perhaps only hard links are missing
                self.create(probe, b"probe")
                return Features(exclusive_create=True)
            return Features()
        except StoreError as error:
            is_explained = any(cure in str(error) for cure in _CURES.values())
            raise error if is_explained else StoreError(f"{error} {_MOUNT_CURE}") from None
        finally:
            with suppress(StoreError):
                self.delete([upload.partial])
            self.delete([probe])

    def exists(self, url: str) -> bool:
        # gcsfuse and NFS keep the answer to `stat` for a minute.
        with _explained("list", urls.parent(url)), suppress(*_ABSENT):
            return urls.name(url) in os.listdir(urls.parent(url))
        return False

    def stat(self, url: str) -> Entry | None:
        entry = self._entry(url)
        return entry if entry and not entry.is_folder else None

    def _entry(self, path: str) -> Entry | None:
        with _explained("examine", path), suppress(*_ABSENT):
            status = os.stat(path)
            return Entry(path, status.st_size, status.st_mtime, stat.S_ISDIR(status.st_mode))
        return None

    def children(self, folder: str) -> list[Entry]:
        with _explained("list", folder), suppress(*_ABSENT):
            entries = (self._entry(urls.join(folder, name)) for name in sorted(os.listdir(folder)))
            return [entry for entry in entries if entry]
        return []

    def open(self, url: str) -> Reader:
        if self.stat(url) is None:
            raise NotFoundError(f"Checkpoint file not found: {url}")
        return _LocalReader(url)

    def create(self, url: str, data: bytes) -> None:
        partial = urls.temporary_name(urls.parent(url))
        self.put(partial, data)
        try:
            with _explained("create", url), suppress(FileExistsError):
                os.link(partial, url)
        finally:
            self.delete([partial])

    def begin(self, url: str, parts: int, features: Features, copying: bool = False) -> Upload:
        return _LocalUpload(url)

    def delete(self, urls: Sequence[str]) -> None:
        for path in urls:
            with _explained("delete", path), suppress(*_ABSENT):
                os.unlink(path)

    def prune(self, folder: str) -> None:
        for path, _, _ in os.walk(folder, topdown=False):
            with suppress(OSError):
                os.rmdir(path)

    def symlink(self, source: str, url: str) -> bool:
        partial = urls.temporary_name(urls.parent(url))
        try:
            os.symlink(os.path.relpath(source, urls.parent(url)), partial)
            os.replace(partial, url)
        except OSError:
            self.delete([partial])
            return False
        with _explained("link", url):
            _sync_folder(urls.parent(url))
        return True

    def is_link(self, url: str) -> bool:
        return os.path.islink(url)


class _LocalReader(Reader):
    is_local = True

    def __init__(self, path: str) -> None:
        self.url = path
        with _explained("read", path):
            try:
                self._descriptor = os.open(path, os.O_RDONLY)
            except FileNotFoundError:
                raise NotFoundError(f"Checkpoint file not found: {path}") from None
        self.size = os.fstat(self._descriptor).st_size

    def read_into(self, offset: int, views: Sequence[memoryview]) -> None:
        with _explained("read", self.url):
            for view in views:
                while view:
                    count = os.preadv(self._descriptor, [view], offset)
                    if not count:
                        raise ObjectChangedError(f"{self.url} shrank while it was being read.")
                    view, offset = view[count:], offset + count

    def close(self) -> None:
        os.close(self._descriptor)


def _next_batch(views: deque[memoryview]) -> list[memoryview]:
    """One large view, or many small ones."""
    return [views[0], *takewhile(lambda view: len(view) < 64 << 10, islice(views, 1, 512))]


class _LocalUpload(Upload):
    def __init__(self, path: str) -> None:
        self._path = path
        self.partial = urls.temporary_name(urls.parent(path))
        self.unfinished = Unfinished(path, self.partial)
        with _explained("write", path):
            # Another process may prune the folder between the two calls.
            for attempts_left in reversed(range(5)):
                try:
                    _make_folder(urls.parent(path))
                    # One descriptor for all parts: gcsfuse uploads the whole file at each close.
                    self._descriptor = os.open(self.partial, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666)
                    self._close = weakref.finalize(self, os.close, self._descriptor)
                    return
                except FileNotFoundError:
                    if not attempts_left:
                        raise

    def write(self, part: Part, pace: Pace) -> None:
        offset, views = part.offset, deque(filter(None, part.views))
        with _explained("write", self._path):
            while views:
                count = os.pwritev(self._descriptor, _next_batch(views), offset)
                pace(count)
                offset += count
                while views and count >= len(views[0]):
                    count -= len(views.popleft())
                if count:
                    views[0] = views[0][count:]

    def commit(self) -> None:
        with _explained("write", self._path):
            os.fsync(self._descriptor)
            self._close()
            os.replace(self.partial, self._path)
            _sync_folder(urls.parent(self._path))

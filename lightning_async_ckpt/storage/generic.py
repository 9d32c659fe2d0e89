"""Any other fsspec filesystem: write under a temporary name, then move."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, TypeVar

from fsspec import AbstractFileSystem

from ..errors import CheckpointError, NotFoundError, StoreError, TransientStoreError, UploadLostError
from . import urls
from .base import Entry, Features, Pace, Part, Reader, Store, Unfinished, Upload

T = TypeVar("T")


def _modified(info: dict[str, Any]) -> float:
    # fsspec leaves the name and type of this field to each filesystem.
    for key in ("mtime", "LastModified", "last_modified", "updated", "created"):
        value = info.get(key)
        if isinstance(value, datetime):
            return value.timestamp()
        if isinstance(value, int | float):
            return float(value)
    return 0.0


def _explained(action: str, url: str, request: Callable[[], T]) -> T:
    try:
        return request()
    except CheckpointError:
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise NotFoundError(f"Checkpoint file not found: {url}") from None
    except Exception as error:
        kind = TransientStoreError if isinstance(error, ConnectionError | TimeoutError) else StoreError
        raise kind(f"cannot {action} {url}: {type(error).__name__}: {error}.") from None


class FsspecStore(Store):
    def __init__(self, filesystem: AbstractFileSystem) -> None:
        self.fs = filesystem

    def path(self, url: str) -> str:
        """The filesystem's own name for `url`. fsspec documents `_strip_protocol` for this."""
        protocols = [self.fs.protocol] if isinstance(self.fs.protocol, str) else self.fs.protocol
        ours = urls.scheme(url) in protocols and type(self.fs).__name__ not in ("ArrowFSWrapper", "DirFileSystem")
        return str(self.fs._strip_protocol(url)) if ours else url.rpartition("://")[2]

    def call(self, action: str, url: str, request: Callable[[str], T]) -> T:
        self.fs.invalidate_cache()
        return self.retry(lambda: _explained(action, url, lambda: request(self.path(url))))

    def check(self, folder: str) -> Features:
        probe = urls.temporary_name(folder)
        self.put(probe, b"probe")
        self.get(probe)
        self.children(folder)
        self.delete([probe])
        return Features()

    def stat(self, url: str) -> Entry | None:
        with suppress(NotFoundError):
            info = self.call("examine", url, self.fs.info)
            if info["type"] != "directory":
                return Entry(url, info["size"], _modified(info))
        return None

    def children(self, folder: str) -> list[Entry]:
        try:
            if self.call("list", folder, self.fs.info)["type"] != "directory":
                return []
            infos = self.call("list", folder, lambda path: self.fs.ls(path, detail=True))
        except NotFoundError:
            return []
        named = ((info["name"].rstrip("/"), info) for info in infos)
        return [
            Entry(urls.join(folder, urls.name(name)), info["size"] or 0, _modified(info), info["type"] == "directory")
            for name, info in named
            if name != self.path(folder)
        ]

    def open(self, url: str) -> Reader:
        entry = self.stat(url)
        if entry is None:
            raise NotFoundError(f"Checkpoint file not found: {url}")
        return _FsspecReader(self, entry)

    def begin(self, url: str, parts: int, features: Features, copying: bool = False) -> Upload:
        return _FsspecUpload(self, url)

    def delete(self, urls: Sequence[str]) -> None:
        for url in urls:
            # `rm` would expand `*` and `[` in the name.
            with suppress(NotFoundError):
                self.call("delete", url, self.fs.rm_file)

    def prune(self, folder: str) -> None:
        for entry in self.children(folder):
            if entry.is_folder:
                self.prune(entry.url)
        if not self.children(folder) and self.stat(folder) is None:
            with suppress(StoreError):
                self.call("delete", folder, self.fs.rmdir)


class _FsspecReader(Reader):
    def __init__(self, store: FsspecStore, entry: Entry) -> None:
        self._store = store
        self.url, self.size = entry.url, entry.size

    def read_into(self, offset: int, views: Sequence[memoryview]) -> None:
        end = offset + sum(map(len, views))

        def fetch(path: str) -> bytes:
            if type(self._store.fs).__name__ == "ArrowFSWrapper":  # whose `cat_file` cannot seek to 0
                with self._store.fs.open(path, "rb", seekable=True) as file:
                    file.seek(offset)
                    return bytes(file.read(end - offset))
            return bytes(self._store.fs.cat_file(path, start=offset, end=end))

        data = memoryview(self._store.call("read", self.url, fetch))
        if len(data) != end - offset:
            raise StoreError(f"{self.url} shrank while it was being read.")
        for view in views:
            view[:], data = data[: len(view)], data[len(view) :]


class _FsspecUpload(Upload):
    parallel = False

    def __init__(self, store: FsspecStore, url: str) -> None:
        self._store, self._url = store, url
        self._partial = urls.temporary_name(urls.parent(url))
        self.unfinished = Unfinished(url, self._partial)
        store.call("create", urls.parent(url), lambda path: store.fs.makedirs(path, exist_ok=True))
        self._file = store.call("write", self._partial, lambda path: store.fs.open(path, "wb"))

    def _stream(self, request: Callable[[], object]) -> None:
        try:
            _explained("write", self._url, request)
        except TransientStoreError as error:  # a stream cannot repeat one write
            raise UploadLostError(str(error)) from None

    def write(self, part: Part, pace: Pace) -> None:
        pace(part.size)
        self._stream(lambda: self._file.write(b"".join(part.views)))

    def commit(self) -> None:
        self._stream(self._file.close)
        fs, target = self._store.fs, self._store.path(self._url)
        # The default `mv` expands patterns; one that a filesystem defines itself is a rename.
        move = fs.cp_file if type(fs).mv is AbstractFileSystem.mv else fs.mv
        self._store.call("move", self._partial, lambda path: move(path, target))
        if self._store.stat(self._partial):
            self._store.delete([self._partial])

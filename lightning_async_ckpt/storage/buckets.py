"""What the stores that keep objects in buckets have in common."""

import posixpath
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from ..errors import (
    CheckpointError,
    NotFoundError,
    ObjectChangedError,
    RequestRejectedError,
    SettingsError,
    StoreError,
    TransientStoreError,
)
from . import urls
from .base import Backend, Entry, Features, Pace, Part, Store, Upload
from .bodies import SingleUpload

TIMEOUTS = (10, 60)  # seconds to connect, and to read
CONNECTIONS = 512


def split(url: str) -> tuple[str, str]:
    """The bucket and the key."""
    bucket, _, key = url.partition("://")[2].partition("/")
    return bucket, key


def prefix_of(folder: str) -> str:
    key = split(folder)[1]
    return key and key + "/"


def bucket_url(url: str) -> str:
    return f"{urls.scheme(url)}://{split(url)[0]}"


def scatter(chunks: Iterable[bytes], views: Sequence[memoryview], url: str) -> None:
    """Fill `views` from a reply."""
    stream, chunk = iter(chunks), memoryview(b"")
    for view in views:
        while view:
            if not (chunk := chunk or memoryview(next(stream, b""))):
                raise TransientStoreError(f"the connection closed while reading {url}.")
            count = min(len(view), len(chunk))
            view[:count] = chunk[:count]
            view, chunk = view[count:], chunk[count:]
    next(stream, None)  # its end frees the connection


def refusal(status: int, what: str, url: str, cure: str, was_accepted: bool) -> StoreError:
    """By a reply's status. Credentials that `was_accepted` before have expired, and their source may renew them."""
    if status == 404:
        return NotFoundError(f"Checkpoint file not found: {url}")
    if status in (412, 416):
        return ObjectChangedError(f"{url} was replaced while it was being read.")
    if status in (401, 403):
        return (TransientStoreError if status == 401 and was_accepted else StoreError)(f"access denied: {what} {cure}")
    is_passing = status in (408, 429) or (status >= 500 and status != 501)
    return (TransientStoreError if is_passing else RequestRejectedError)(what)


def no_bucket(url: str) -> StoreError:
    return StoreError(f"the bucket {split(url)[0]!r} does not exist. Create it, or correct the URL.")


class BucketBackend(Backend):
    def canonical(self, scheme: str, rest: str) -> str:
        path = posixpath.normpath("/" + rest.strip("/"))
        if path == "/":
            raise SettingsError(f"{scheme}://{rest} names no bucket. Write it as {scheme}://bucket/folder.")
        return f"{scheme}:/{path}"

    def check_file_name(self, url: str) -> None:
        if urls.is_bucket(url):
            raise CheckpointError(f"{url} is a bucket. Name a file in it, such as {url}/model.ckpt.")


class BucketStore(Store):
    """An object appears whole when its upload ends, so nothing is ever moved."""

    @abstractmethod
    def _list(self, folder: str, recursive: bool) -> Iterator[Entry]: ...

    @abstractmethod
    def _send_whole(self, url: str, data: bytes, exclusive: bool = False) -> None:
        """With a checksum. If it is `exclusive`, an object that is there raises ObjectChangedError."""

    @abstractmethod
    def _begin_parts(self, url: str) -> Upload: ...

    @abstractmethod
    def _delete(self, url: str) -> None: ...

    def check(self, folder: str) -> Features:
        self.put(probe := urls.temporary_name(folder), b"first")
        try:
            next(self._list(folder, recursive=False), None)
            self.create(probe, b"second")
            return Features("md5", exclusive_create=self.get(probe) == b"first")
        finally:
            self.delete([probe])

    def children(self, folder: str) -> list[Entry]:
        return list(self._list(folder, recursive=False))

    def walk(self, folder: str) -> list[Entry]:
        return [entry for entry in self._list(folder, recursive=True) if not entry.is_folder]

    def put(self, url: str, data: bytes) -> None:
        self._send_whole(url, data)

    def create(self, url: str, data: bytes) -> None:
        with suppress(ObjectChangedError):
            self._send_whole(url, data, exclusive=True)

    def begin(self, url: str, parts: int, features: Features, copying: bool = False) -> Upload:
        def send(part: Part, pace: Pace) -> None:
            pace(part.size)
            self._send_whole(url, b"".join(part.views))

        return SingleUpload(send) if parts == 1 else self._begin_parts(url)

    def delete(self, urls: Sequence[str]) -> None:
        def delete_one(url: str) -> None:
            with suppress(NotFoundError):
                self._delete(url)

        with ThreadPoolExecutor(16) as pool:
            list((pool.map if len(urls) > 1 else map)(delete_one, urls))

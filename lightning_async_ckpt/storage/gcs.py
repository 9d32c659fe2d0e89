"""Google Cloud Storage, through its JSON API, with the credentials and the endpoint of a gcsfs filesystem."""

import json
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

import requests
from gcsfs.retry import is_retriable
from google.auth.exceptions import TransportError
from requests.adapters import HTTPAdapter

from .._util.units import MIB
from ..errors import (
    CheckpointError,
    NoAnswerError,
    NoCredentialsError,
    NotFoundError,
    ObjectChangedError,
    OutageError,
    RequestRejectedError,
    StoreError,
    TransientStoreError,
    UploadLostError,
)
from . import urls
from .base import Entry, Features, Pace, Part, Reader, Store, Unfinished, Upload
from .bodies import Body, md5_text
from .buckets import CONNECTIONS, TIMEOUTS, BucketStore, bucket_url, no_bucket, prefix_of, refusal, scatter, split
from .generic import FsspecStore

T = TypeVar("T")
_CURE = "Check `token` in storage_options or GOOGLE_APPLICATION_CREDENTIALS, and grant roles/storage.objectUser."
_MOST_SOURCES = 32  # of one compose request
_BINARY = "application/octet-stream"
_UPLOAD_ID = "async-ckpt-upload"  # in the metadata of a composed object


class _Layout(NamedTuple):
    is_zonal: bool = False
    is_hierarchical: bool = False


def _object(url: str) -> str:
    return f"/{quote(split(url)[1], safe='')}"


def _time(text: str) -> float:
    return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()


def _entry(url: str, resource: dict[str, Any]) -> Entry:
    return Entry(url, int(resource["size"]), _time(resource["updated"]))


class GcsStore(BucketStore):
    def __init__(self, filesystem: Any) -> None:
        self._fs, self._endpoint = filesystem, filesystem.base.removesuffix("/storage/v1/").rstrip("/")
        payer = filesystem.project if filesystem.requester_pays is True else filesystem.requester_pays
        self._session, self._accepted = requests.Session(), set[str]()
        self._session.params = {"userProject": payer} if payer else {}
        self._session.mount(self._endpoint, HTTPAdapter(pool_maxsize=CONNECTIONS))
        self._layouts: dict[str, _Layout] = {}
        self._searching = threading.Lock()  # for credentials

    def _authorized(self, headers: dict[str, str], url: str) -> dict[str, str]:
        try:
            self._fs.credentials.apply(headers)
        except Exception as error:  # whatever their source raises
            is_passing = is_retriable(error) or isinstance(error, TransportError)
            kind = (TransientStoreError if self._accepted else NoCredentialsError) if is_passing else StoreError
            raise kind(f"could not fetch credentials for {url}: {error}. {_CURE}") from None
        return headers

    def _search_for_credentials(self) -> None:
        """Without a `token`, gcsfs searches once, settles for none, and caches that filesystem. This mends it."""
        if self._searching.acquire(blocking=False):
            try:
                if self._fs.credentials.credentials is None:
                    self._fs.credentials.connect()
            finally:
                self._searching.release()

    def call(
        self,
        method: str,
        url: str,
        path: str = "",
        read: Callable[[requests.Response], T] = lambda reply: reply.json(),
        body: Callable[[], Any] | None = None,
        headers: dict[str, str] | None = None,
        resource: str = "o",
        **parameters: Any,
    ) -> T:
        """A request about `url`, to a `path` below a `resource` of its bucket. `read` is repeated with it."""
        api = (
            "upload/storage" if "uploadType" in parameters else "download/storage" if "alt" in parameters else "storage"
        )
        address = f"{self._endpoint}/{api}/v1/b/{quote(split(url)[0], safe='')}/{resource}{path}"

        def send() -> T:
            options: Any = {"params": parameters, "headers": self._authorized(dict(headers or {}), url), "stream": True}
            try:
                with self._session.request(method, address, data=body and body(), timeout=TIMEOUTS, **options) as reply:
                    if not reply.ok:
                        raise self._refusal(reply, method, url, is_about_bucket=not path)
                    self._accepted.add(method)
                    return read(reply)
            except CheckpointError:
                raise
            except OSError as error:
                raise NoAnswerError(
                    f"no answer from {self._endpoint} to {method} of {url} ({type(error).__name__}). Check the network."
                ) from None

        return self.retry(send)

    def _refusal(self, reply: requests.Response, method: str, url: str, is_about_bucket: bool) -> StoreError:
        status, message = reply.status_code, reply.reason
        with suppress(KeyError, TypeError, ValueError):
            message = reply.json()["error"]["message"]
        what = f"{status} on {method} of {url} ({message.rstrip('.')})."
        if status == 404 and is_about_bucket:
            return no_bucket(url)
        if status in (401, 403) and "Authorization" not in reply.request.headers and self._fs.credentials.token is None:
            self._search_for_credentials()
            return NoCredentialsError(f"found no credentials, and anonymous access is denied: {what} {_CURE}")
        if "Provided MD5 hash" in message:  # damaged on the way
            return TransientStoreError(what)
        return refusal(status, what, url, _CURE, bool(self._accepted))

    def _layout(self, url: str) -> _Layout:
        if (bucket := bucket_url(url)) not in self._layouts:
            try:
                found: Any = self.call("GET", url, resource="storageLayout", prefix=prefix_of(url) or None)
            except (OutageError, TransientStoreError):
                raise
            except RequestRejectedError:  # an emulator
                found = {}
            except StoreError:  # no bucket, or no right to list it. The caller's own request says so if it matters
                return _Layout()
            is_hierarchical = found.get("hierarchicalNamespace", {}).get("enabled", False)
            self._layouts[bucket] = _Layout(found.get("locationType") == "zone", is_hierarchical)
        return self._layouts[bucket]

    def _zonal(self, url: str) -> Store | None:
        """A zonal bucket has no compose and no MD5, and moves data only by gRPC. So gcsfs writes and reads there."""
        if not self._layout(url).is_zonal:
            return None
        options = self._fs.storage_options | {"finalize_on_close": True}  # or a listing shows a stale size
        return FsspecStore(type(self._fs)(*self._fs.storage_args, **options)).with_retry(self.retry)

    def check(self, folder: str) -> Features:
        if not (zonal := self._zonal(folder)):
            return super().check(folder)
        try:
            return zonal.check(folder)
        except StoreError as error:
            raise type(error)(
                f"{error} The bucket is zonal, which needs a gcsfs that supports those: upgrade it and leave "
                "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT on, or use a regional bucket."
            ) from None

    def keeps_deleted(self, folder: str) -> str | None:
        # Listings tell. Reading the bucket's settings would need more than roles/storage.objectUser.
        self.put(probe := urls.temporary_name(folder), b"probe")
        self.delete([probe])
        if list(self._items(folder, prefix=split(probe)[1], versions="true")):
            return "the bucket has object versioning. Delete noncurrent versions with a lifecycle rule"
        with suppress(RequestRejectedError):  # soft delete is off
            for item in self._items(folder, prefix=split(probe)[1], softDeleted="true"):
                days = round((_time(item["hardDeleteTime"]) - _time(item["softDeleteTime"])) / 86400)
                cure = f"gcloud storage buckets update gs://{split(folder)[0]} --clear-soft-delete"
                return f"soft delete keeps them for {days} days. Turn it off with `{cure}`"
        return None

    def resource(self, url: str) -> Any:
        if not split(url)[1]:
            raise NotFoundError(f"Checkpoint file not found: {url} is a bucket.")
        return self.call("GET", url, _object(url))

    def stat(self, url: str) -> Entry | None:
        with suppress(NotFoundError):
            return _entry(url, self.resource(url))
        return None

    def _list(self, folder: str, recursive: bool) -> Iterator[Entry]:
        return self._starting_with(bucket_url(folder), prefix=prefix_of(folder), delimiter=None if recursive else "/")

    def _pages(self, url: str, **parameters: Any) -> Iterator[Any]:
        while True:
            page: Any = self.call("GET", url, **parameters)
            yield page
            if not page.get("nextPageToken"):
                return
            parameters["pageToken"] = page["nextPageToken"]

    def _items(self, url: str, **parameters: Any) -> Iterator[Any]:
        return (item for page in self._pages(url, **parameters) for item in page.get("items", ()))

    def _starting_with(self, bucket: str, **parameters: Any) -> Iterator[Entry]:
        for page in self._pages(bucket, **parameters):
            for item in page.get("items", ()):
                if not item["name"].endswith("/"):
                    yield _entry(urls.join(bucket, item["name"]), item)
            for prefix in page.get("prefixes", ()):
                yield Entry(urls.join(bucket, prefix[:-1]), 0, 0.0, is_folder=True)

    def open(self, url: str) -> Reader:
        resource = self.resource(url)
        return zonal.open(url) if (zonal := self._zonal(url)) else _GcsReader(self, url, resource)

    def put(self, url: str, data: bytes) -> None:
        (zonal.put if (zonal := self._zonal(url)) else super().put)(url, data)

    def create(self, url: str, data: bytes) -> None:
        (zonal.create if (zonal := self._zonal(url)) else super().create)(url, data)

    def begin(self, url: str, parts: int, features: Features, copying: bool = False) -> Upload:
        return (zonal.begin if (zonal := self._zonal(url)) else super().begin)(url, parts, features, copying)

    def copy_whole(self, source: Reader, url: str) -> bool:
        if self._zonal(source.url) or self._zonal(url):
            return False
        path = f"{_object(source.url)}/rewriteTo/b/{quote(split(url)[0], safe='')}/o{_object(url)}"
        reply: Any = {}
        with suppress(NotFoundError, RequestRejectedError):
            while not reply.get("done"):  # between regions or storage classes, a large file takes several requests
                token = reply.get("rewriteToken")
                reply = self.call("POST", source.url, path, sourceGeneration=source.version, rewriteToken=token)
        return bool(reply.get("done"))

    def _send_whole(self, url: str, data: bytes, exclusive: bool = False) -> None:
        # The only form of a single request whose checksum the server checks before it commits.
        boundary, resource = uuid.uuid4().hex, json.dumps({"name": split(url)[1], "md5Hash": md5_text([data])})
        start = f"--{boundary}\r\nContent-Type: application/json\r\n\r\n{resource}\r\n"
        start += f"--{boundary}\r\nContent-Type: {_BINARY}\r\n\r\n"
        self.call(
            "POST",
            url,
            body=lambda: b"".join((start.encode(), data, f"\r\n--{boundary}--".encode())),
            headers={"Content-Type": f'multipart/related; boundary="{boundary}"'},
            uploadType="multipart",
            ifGenerationMatch=0 if exclusive else None,
        )

    def _begin_parts(self, url: str) -> Upload:
        return _ComposedUpload(self, url)

    def _delete(self, url: str) -> None:
        self.call("DELETE", url, _object(url), read=lambda reply: reply.content)

    def prune(self, folder: str) -> None:
        with suppress(StoreError):  # an empty folder does no harm
            if self._layout(folder).is_hierarchical:
                names = [item["name"] for item in self._items(folder, resource="folders", prefix=prefix_of(folder))]
                for name in sorted(names, reverse=True):
                    with suppress(RequestRejectedError, NotFoundError):  # it holds a file, or has gone
                        path = f"/{quote(name, safe='')}"
                        self.call("DELETE", folder, path, lambda reply: reply.content, resource="folders")

    def abort(self, upload: Unfinished) -> None:
        pieces = self._starting_with(bucket_url(upload.url), prefix=split(upload.token)[1])
        self.delete([piece.url for piece in pieces])


class _GcsReader(Reader):
    def __init__(self, store: GcsStore, url: str, resource: dict[str, Any]) -> None:
        self._store, self.url, self.size, self.version = store, url, int(resource["size"]), resource["generation"]

    def read_into(self, offset: int, views: Sequence[memoryview]) -> None:
        size = sum(map(len, views))

        def read(reply: requests.Response) -> None:
            if int(reply.headers.get("Content-Length", size)) != size:
                raise NotFoundError
            scatter(reply.iter_content(MIB), views, self.url)

        span = {"Range": f"bytes={offset}-{offset + size - 1}"}
        try:
            self._store.call("GET", self.url, _object(self.url), read, None, span, alt="media", generation=self.version)
        except NotFoundError:
            raise ObjectChangedError(f"{self.url} was replaced while it was being read.") from None


class _ComposedUpload(Upload):
    """One connection is slow, so each part is an object of its own until the server joins them."""

    def __init__(self, store: GcsStore, url: str) -> None:
        self._store, self._url = store, url
        self._stem = urls.temporary_name(urls.parent(url)).removesuffix("partial")
        self.unfinished = Unfinished(url, self._stem)
        self._id = uuid.uuid4().hex
        self._parts: dict[int, str] = {}

    def write(self, part: Part, pace: Pace) -> None:
        piece, expected = f"{self._stem}{part.number}.partial", md5_text(part.views)

        def check(reply: requests.Response) -> None:
            if reply.json()["md5Hash"] != expected:
                raise TransientStoreError(f"a part of {self._url} was damaged on its way.")

        body, headers = lambda: Body(part, pace), {"Content-Type": _BINARY}
        self._store.call("POST", self._url, "", check, body, headers, uploadType="media", name=split(piece)[1])
        self._parts[part.number] = piece

    def _compose(self, target: str, pieces: list[str]) -> str:
        request = {
            "sourceObjects": [{"name": split(piece)[1]} for piece in pieces],
            "destination": {"contentType": _BINARY, "metadata": {_UPLOAD_ID: self._id}},
            "deleteSourceObjects": True,  # for good; after a DELETE, soft delete would bill them for days
        }
        body, headers = lambda: json.dumps(request), {"Content-Type": "application/json"}
        try:
            self._store.call("POST", self._url, f"{_object(target)}/compose", body=body, headers=headers)
        except NotFoundError:
            if not self._has_composed(target):
                raise UploadLostError(f"a part of {self._url} was deleted before the commit.") from None
        return target

    def _has_composed(self, target: str) -> bool:
        """If a reply is lost, the repeated request finds its sources gone."""
        with suppress(NotFoundError):
            return bool(self._store.resource(target).get("metadata", {}).get(_UPLOAD_ID) == self._id)
        return False

    def commit(self) -> None:
        pieces = [self._parts[number] for number in sorted(self._parts)]
        with ThreadPoolExecutor(8) as pool:
            while len(pieces) > _MOST_SOURCES:
                groups = [pieces[at : at + _MOST_SOURCES] for at in range(0, len(pieces), _MOST_SOURCES)]
                names = [f"{self._stem}{len(pieces)}-{index}.partial" for index in range(len(groups))]
                pieces = list(pool.map(self._compose, names, groups))
        self._compose(self._url, pieces)
        with suppress(CheckpointError):  # for a server that has kept the sources. `gc` finds what stays
            self._store.abort(Unfinished(self._url, self._stem))

"""Azure Blob Storage, through its own client, with the credentials and the account of an adlfs filesystem."""

import inspect
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from typing import Any, TypeVar

import requests
from azure.core import MatchConditions
from azure.core.exceptions import AzureError, ClientAuthenticationError, HttpResponseError
from azure.core.pipeline.transport import RequestsTransport
from azure.storage.blob import BlobBlock, BlobPrefix, BlobServiceClient, generate_blob_sas
from fsspec.asyn import sync
from requests.adapters import HTTPAdapter

from .._util.units import MIB
from ..errors import (
    CheckpointError,
    NoAnswerError,
    NoCredentialsError,
    NotFoundError,
    ObjectChangedError,
    StoreError,
    TransientStoreError,
    UploadLostError,
)
from . import urls
from .base import Entry, Pace, Part, Reader, StoredRange, Upload
from .bodies import Body, md5, md5_text
from .buckets import CONNECTIONS, TIMEOUTS, BucketStore, bucket_url, no_bucket, prefix_of, refusal, scatter, split

T = TypeVar("T")
_CURE = (
    "Check the credentials in storage_options or the AZURE_STORAGE_* variables, and grant the role "
    "Storage Blob Data Contributor."
)
_LARGEST_READ = 4 * MIB  # the client buffers each reply
_SCOPE = "https://storage.azure.com/.default"


class _BlockingCredential:
    """adlfs keeps credentials for its event loop. Parts are sent by threads, which can yield to training."""

    def __init__(self, credential: Any, loop: Any) -> None:
        self.get_token = lambda *scopes, **options: sync(loop, credential.get_token, *scopes, **options)


def _credential(filesystem: Any) -> Any:
    credential = filesystem.service_client.credential
    if hasattr(credential, "account_key"):
        return {"account_name": credential.account_name, "account_key": credential.account_key}
    is_async = inspect.iscoroutinefunction(getattr(credential, "get_token", None))
    return _BlockingCredential(credential, filesystem.loop) if is_async else credential


def _is_folder(blob: Any) -> bool:
    """A hierarchical namespace lists its folders as blobs, and adlfs makes such blobs."""
    return "true" in map((blob.metadata or {}).get, ("hdi_isfolder", "Hdi_isfolder", "is_directory"))


class AzureStore(BucketStore):
    can_copy = True

    def __init__(self, filesystem: Any) -> None:
        self._filesystem, options = filesystem, filesystem.storage_options  # collecting it would close its credential
        session, self._accepted = requests.Session(), set[str]()
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(pool_maxsize=CONNECTIONS))
        timeouts = {"connection_timeout": TIMEOUTS[0], "read_timeout": TIMEOUTS[1]}
        timeouts = {name: options.get(name) or default for name, default in timeouts.items()}
        self._service = BlobServiceClient(
            filesystem.service_client.url,
            _credential(filesystem),
            transport=RequestsTransport(session=session, **timeouts),
            retry_total=0,
            max_single_get_size=_LARGEST_READ,
            max_chunk_get_size=_LARGEST_READ,
        )

    def _container(self, url: str) -> Any:
        return self._service.get_container_client(split(url)[0].partition("@")[0])

    def blob(self, url: str) -> Any:
        if not split(url)[1]:
            raise NotFoundError(f"Checkpoint file not found: {url} is a container.")
        return self._container(url).get_blob_client(split(url)[1])

    def as_source(self, url: str) -> dict[str, str]:
        """The server reads the source of a copy as any client would, so it needs a credential for that too."""
        blob = self.blob(url)
        address, credential = blob.url, blob.credential  # a SAS that was given as text is in the address
        if hasattr(credential, "get_token"):
            return {"source_url": address, "source_authorization": f"Bearer {credential.get_token(_SCOPE).token}"}
        signature = getattr(credential, "signature", "").lstrip("?")
        if key := getattr(credential, "account_key", None):
            expiry = datetime.now(timezone.utc) + timedelta(minutes=30)  # clocks may differ by 15
            names = credential.account_name, blob.container_name, blob.blob_name
            signature = generate_blob_sas(*names, account_key=key, permission="r", expiry=expiry)
        return {"source_url": f"{address.partition('?')[0]}?{signature}" if signature else address}

    def call(self, action: str, url: str, request: Callable[[], T]) -> T:
        def send() -> T:
            try:
                result = request()
            except CheckpointError:
                raise
            except (AzureError, OSError) as error:
                raise self._explain(error, action, url) from None
            self._accepted.add(action)
            return result

        return self.retry(send)

    def _explain(self, error: Exception, action: str, url: str) -> CheckpointError:
        if isinstance(cause := getattr(error, "inner_exception", None), CheckpointError):  # raised by our own body
            return cause
        status = error.status_code if isinstance(error, HttpResponseError) else None
        reason = str(error).partition("\n")[0].rstrip(".")
        if isinstance(error, ClientAuthenticationError) and not status:
            kind = TransientStoreError if self._accepted else NoCredentialsError
            return kind(f"could not fetch credentials for {url}: {reason}. {_CURE}")
        if not status or status < 300:
            host = self._service.primary_hostname
            return NoAnswerError(
                f"no answer from {host} to {action} {url} ({type(error).__name__}). Check the network."
            )
        code, what = getattr(error, "error_code", None), f"{status} on trying to {action} {url} ({reason})."
        if code == "ContainerNotFound":
            return no_bucket(url)
        if code == "BlobAlreadyExists":
            return ObjectChangedError(what)
        if code == "InvalidBlockList":  # another commit to this name has discarded the blocks
            return UploadLostError(what)
        if code in ("BlobArchived", "BlobBeingRehydrated"):
            return StoreError(
                f"{url} is archived: {what} Rehydrate it with `az storage blob set-tier --tier Hot`, which takes "
                "hours, and keep lifecycle rules from archiving checkpoints that a run may resume from."
            )
        if code == "Md5Mismatch" or "MD5" in reason:
            return TransientStoreError(what)
        return refusal(status, what, url, _CURE, bool(self._accepted))

    def _properties(self, url: str) -> Any:
        found = self.call("examine", url, self.blob(url).get_blob_properties)
        if _is_folder(found):
            raise NotFoundError(f"Checkpoint file not found: {url} is a folder.")
        return found

    def stat(self, url: str) -> Entry | None:
        with suppress(NotFoundError):
            found = self._properties(url)
            return Entry(url, found.size, found.last_modified.timestamp())
        return None

    def _list(self, folder: str, recursive: bool) -> Iterator[Entry]:
        container = self._container(folder)
        lister = container.list_blobs if recursive else container.walk_blobs
        seen = set()
        for blob in self.call("list", folder, lambda: list(lister(prefix_of(folder) or None, ["metadata"]))):
            url = urls.join(bucket_url(folder), blob.name.removesuffix("/"))
            if not (isinstance(blob, BlobPrefix) or _is_folder(blob) or blob.name.endswith("/")):
                yield Entry(url, blob.size, blob.last_modified.timestamp())
            elif url != folder and url not in seen:
                seen.add(url)
                yield Entry(url, 0, 0.0, is_folder=True)

    def open(self, url: str) -> Reader:
        return _AzureReader(self, url, self._properties(url))

    def _send_whole(self, url: str, data: bytes, exclusive: bool = False) -> None:
        blob = self.blob(url)
        self.call("write", url, lambda: blob.upload_blob(data, overwrite=not exclusive, validate_content=True))

    def _begin_parts(self, url: str) -> Upload:
        return _BlockUpload(self, url)

    def _delete(self, url: str) -> None:
        self.call("delete", url, self.blob(url).delete_blob)

    def prune(self, folder: str) -> None:
        with suppress(StoreError):  # a folder that has been filled again stays
            entries = list(self._list(folder, recursive=True))
            if all(entry.is_folder for entry in entries):
                for url in sorted([folder, *(entry.url for entry in entries)], reverse=True):
                    if self.stat(url) is None:
                        self.delete([url])


class _AzureReader(Reader):
    def __init__(self, store: AzureStore, url: str, properties: Any) -> None:
        self._store, self._blob = store, store.blob(url)
        self.url, self.size, self.version = url, properties.size, properties.etag

    def read_into(self, offset: int, views: Sequence[memoryview]) -> None:
        size, unchanged = sum(map(len, views)), {"etag": self.version, "match_condition": MatchConditions.IfNotModified}

        def read() -> None:
            scatter(self._blob.download_blob(offset, size, **unchanged).chunks(), views, self.url)

        self._store.call("read", self.url, read)


class _BlockUpload(Upload):
    """Blocks are invisible until their list is committed. Azure drops those that never are, after a week."""

    def __init__(self, store: AzureStore, url: str) -> None:
        self._store, self._url, self._blob = store, url, store.blob(url)
        self._token, self._numbers = uuid.uuid4().hex[:26], set[int]()
        self._source = ""  # of the copied blocks

    def _id(self, number: int) -> str:
        return f"{self._token}{number:06d}"

    def write(self, part: Part, pace: Pace) -> None:
        block, checksum = self._id(part.number), {"Content-MD5": md5_text(part.views)}

        def stage() -> None:
            self._blob.stage_block(block, Body(part, pace), part.size, headers=dict(checksum))

        self._store.call("write", self._url, stage)
        self._numbers.add(part.number)

    def copy(self, part: Part, source: StoredRange) -> bool:
        expected = md5(part.views) if part.views else None
        span = {"source_offset": source.offset, "source_length": part.size}
        self._source = source.url

        def stage() -> bool:
            # The server compares the MD5, so it does not matter what has become of the source.
            with suppress(HttpResponseError):
                request = self._store.as_source(source.url) | span
                reply = self._blob.stage_block_from_url(self._id(part.number), source_content_md5=expected, **request)
                return not expected or bool(reply.get("content_md5") == expected)
            return False

        if is_copied := self._store.call("copy into", self._url, stage):
            self._numbers.add(part.number)
        return is_copied

    def is_copy_of(self, version: str) -> bool:
        """Every write gives a blob a new ETag, so the source has not changed while the blocks were copied."""
        return self._store.open(self._source).version == version

    def commit(self) -> str:
        blocks = [BlobBlock(self._id(number)) for number in sorted(self._numbers)]
        return str(self._store.call("commit", self._url, lambda: self._blob.commit_block_list(blocks))["etag"])

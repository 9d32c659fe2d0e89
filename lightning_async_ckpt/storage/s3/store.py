"""The store interface on S3."""

import copy
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from email.utils import parsedate_to_datetime
from itertools import islice
from typing import Any

from lightning_async_ckpt.errors import (
    NotFoundError,
    ObjectChangedError,
    RequestRejectedError,
    StoreError,
    TransientStoreError,
    UploadLostError,
)

from .. import urls
from ..base import SMALL_FILE, Entry, Features, Pace, Part, Reader, Store, Unfinished, Upload, check_small
from ..bodies import Body, SingleUpload
from ..buckets import prefix_of, split
from ..retry import Retry
from .client import Client, DamagedInTransitError, NotImplementedByStoreError
from .internals import fill
from .options import S3Options
from .upload import MultipartUpload, Quirks, checksum_header, crc_header, write_part

_DELETE_BATCH = 1000


class S3Store(Store):
    can_copy = can_invite = True

    def __init__(self, options: S3Options) -> None:
        self._client = Client(options)
        self._quick_client = Client(options, impatient=True)  # a wrong endpoint must show in seconds
        self._quirks = Quirks()

    def _call(self, operation: str, url: str, **parameters: Any) -> Any:
        return self.retry(lambda: self._client.call(operation, url, **parameters))

    def connect(self) -> None:
        with self._client.explained("a connection", "the store"):
            self._client.connect()

    def _impatient(self) -> "S3Store":
        quick = copy.copy(self)
        quick._client = self._quick_client
        return quick

    def check(self, folder: str) -> Features:
        return self._impatient()._probe(folder)

    def check_access(self, folder: str) -> None:
        quick, probe = self._impatient(), urls.temporary_name(folder)
        quick.put(probe, b"probe")
        quick.delete([probe])

    def _probe(self, folder: str) -> Features:
        probe = urls.temporary_name(folder)
        try:
            self.put(probe, b"first")
        except NotFoundError:
            raise StoreError(f"the endpoint answered 404 to a write in {folder}. Check endpoint_url.") from None
        try:
            self._call("ListObjectsV2", folder, Prefix=prefix_of(folder), MaxKeys=1)
            try:
                self.create(probe, b"second")
                exclusive = self.get(probe) == b"first"
            except RequestRejectedError:
                exclusive = False
            use_crc = self._verifies_crc(probe)
            if not use_crc:
                self._probe_upload(probe, use_crc=False)
        except StoreError:
            with suppress(StoreError):
                self._client.call("DeleteObject", probe)
            raise
        self.delete([probe])
        return Features("crc32" if use_crc else "md5", exclusive)

    def _verifies_crc(self, probe: str) -> bool:
        """Whether the store takes right CRC32 headers, and notices wrong ones."""
        try:
            self._probe_upload(probe, use_crc=True)
        except StoreError:
            return False
        upload_id = self._call("CreateMultipartUpload", probe, ChecksumAlgorithm="CRC32")["UploadId"]
        wrong: dict[str, Any] = crc_header(1)

        def is_refused() -> bool:
            with suppress(DamagedInTransitError, RequestRejectedError):
                self._client.call("UploadPart", probe, UploadId=upload_id, PartNumber=1, Body=b"probe", **wrong)
                return False
            return True

        try:
            return self.retry(is_refused)
        finally:
            self.abort(Unfinished(probe, upload_id))

    def _probe_upload(self, probe: str, use_crc: bool) -> None:
        upload = MultipartUpload(self._client, self.retry, probe, use_crc, Quirks())
        try:
            upload.write(Part(1, 0, 5, zlib.crc32(b"probe"), [memoryview(b"probe")]), lambda size: None)
            upload.commit()
        except StoreError:
            assert upload.unfinished
            self.abort(upload.unfinished)
            raise

    def keeps_deleted(self, folder: str) -> str | None:
        # The replies tell, so it needs no right to read the bucket's settings. Suspended versioning says "null".
        probe = urls.temporary_name(folder)
        self.put(probe, b"probe")
        reply = self._call("DeleteObject", probe)
        if not reply.get("DeleteMarker") or reply.get("VersionId", "null") == "null":
            return None
        return "the bucket has versioning. Expire old versions with a lifecycle rule (NoncurrentVersionExpiration)"

    def stat(self, url: str) -> Entry | None:
        with suppress(NotFoundError):
            if split(url)[1]:
                head = self.retry(lambda: self._client.head(url))
                return Entry(url, head["ContentLength"], head["LastModified"].timestamp())
        return None

    def _list(self, folder: str, **parameters: Any) -> Iterator[Entry]:
        bucket = split(folder)[0]
        while True:
            page = self._call("ListObjectsV2", folder, Prefix=prefix_of(folder), **parameters)
            for item in page.get("Contents", ()):
                if not item["Key"].endswith("/"):
                    yield Entry(f"s3://{bucket}/{item['Key']}", item["Size"], item["LastModified"].timestamp())
            for item in page.get("CommonPrefixes", ()):
                yield Entry(f"s3://{bucket}/{item['Prefix'][:-1]}", 0, 0.0, is_folder=True)
            if not page.get("IsTruncated"):
                return
            parameters["ContinuationToken"] = page["NextContinuationToken"]

    def children(self, folder: str) -> list[Entry]:
        return list(self._list(folder, Delimiter="/"))

    def first_children(self, folder: str, count: int) -> list[Entry]:
        return list(islice(self._list(folder, Delimiter="/", MaxKeys=count), count))

    def now(self, folder: str) -> float:
        reply = self._call("ListObjectsV2", folder, Prefix=prefix_of(folder), MaxKeys=1)
        date = reply["ResponseMetadata"]["HTTPHeaders"].get("date")
        return parsedate_to_datetime(date).timestamp() if date else super().now(folder)

    def walk(self, folder: str) -> list[Entry]:
        return list(self._list(folder))

    def open(self, url: str) -> Reader:
        if not split(url)[1]:
            raise NotFoundError(f"Checkpoint file not found: {url} is a bucket.")
        head = self.retry(lambda: self._client.head(url))
        return _S3Reader(self._client, self.retry, url, head)

    def get(self, url: str, limit: int = SMALL_FILE) -> bytes | None:
        def fetch() -> bytes:
            reply = self._client.call("GetObject", url)
            with self._client.explained("GetObject", url), closing(reply["Body"]) as body:
                check_small(url, reply["ContentLength"], limit)
                return bytes(body.read())

        with suppress(NotFoundError):
            return self.retry(fetch)
        return None

    def put(self, url: str, data: bytes, **conditions: str) -> None:
        def send(use_crc: bool) -> None:
            checksum = checksum_header(Part(1, 0, len(data), zlib.crc32(data), [memoryview(data)]), use_crc)
            # Pointers and receipts are read back at once, which an archive storage class would forbid.
            self._call("PutObject", url, without=("StorageClass",), Body=data, **checksum, **conditions)

        try:
            send(self._quirks.refuses_md5)
        except NotImplementedByStoreError:
            send(use_crc=True)
            self._quirks.refuses_md5 = True

    def create(self, url: str, data: bytes) -> None:
        with suppress(ObjectChangedError):
            self.put(url, data, IfNoneMatch="*")

    def begin(self, url: str, parts: int, features: Features, copying: bool = False) -> Upload:
        quirks = self._quirks
        use_crc = features.integrity == "crc32" or quirks.refuses_md5

        def send_whole(part: Part, pace: Pace) -> None:
            checksum = checksum_header(part, use_crc)
            self.retry(lambda: self._client.call("PutObject", url, Body=Body(part, pace), **checksum))

        if parts == 1:
            return SingleUpload(send_whole)
        if copying and quirks.copies_only_with_md5 and not (quirks.refuses_copies or quirks.hides_md5):
            use_crc = False
        return MultipartUpload(self._client, self.retry, url, use_crc, quirks)

    def write_invited(self, invitation: Any, part: Part, pace: Pace) -> str:
        return write_part(self._client, self.retry, invitation, part, pace)

    def delete(self, urls: Sequence[str]) -> None:
        if len(urls) > 8:
            urls = [url for at in range(0, len(urls), _DELETE_BATCH) for url in self._delete_batch(urls, at)]
        with ThreadPoolExecutor(8) as pool:
            list((pool.map if len(urls) > 1 else map)(self._delete_one, urls))

    def _delete_batch(self, urls: Sequence[str], start: int) -> Sequence[str]:
        """Returns what is left to delete singly, since some stores reject the batch form."""
        batch = urls[start : start + _DELETE_BATCH]
        request = {"Objects": [{"Key": split(url)[1]} for url in batch], "Quiet": True}
        try:
            return batch if self._client.call("DeleteObjects", batch[0], Delete=request).get("Errors") else []
        except StoreError:
            return batch

    def _delete_one(self, url: str) -> None:
        with suppress(NotFoundError):
            self._call("DeleteObject", url)

    def unfinished(self, url: str) -> list[Unfinished]:
        key = split(url)[1]
        try:  # MinIO lists uploads only by exact key, and S3 Express only by folder
            uploads = self._call("ListMultipartUploads", url, Prefix=key).get("Uploads", ())
        except RequestRejectedError:
            uploads = self._call("ListMultipartUploads", url, Prefix=prefix_of(urls.parent(url))).get("Uploads", ())
        return [
            Unfinished(url, upload["UploadId"], upload["Initiated"].timestamp() if "Initiated" in upload else 0.0)
            for upload in uploads
            if upload["Key"] == key
        ]

    def abort(self, upload: Unfinished) -> None:
        with suppress(UploadLostError, NotFoundError):
            self._call("AbortMultipartUpload", upload.url, UploadId=upload.token)


class _S3Reader(Reader):
    def __init__(self, client: Client, retry: Retry, url: str, head: dict[str, Any]) -> None:
        self._client, self._retry = client, retry
        self.url, self.size, self.version = url, head["ContentLength"], head["ETag"]
        self._pinned = {"VersionId": head["VersionId"]} if client.is_version_aware and "VersionId" in head else {}

    def read_into(self, offset: int, views: Sequence[memoryview]) -> None:
        self._retry(lambda: self._fetch(offset, views))

    def _fetch(self, offset: int, views: Sequence[memoryview]) -> None:
        size = sum(map(len, views))
        reply = self._client.call("GetObject", self.url, Range=f"bytes={offset}-{offset + size - 1}", **self._pinned)
        with self._client.explained("GetObject", self.url), closing(reply["Body"]) as body:
            if reply["ETag"] != self.version:  # not by If-Match, which VAST refuses
                raise ObjectChangedError(f"{self.url} was replaced while it was being read.")
            if reply["ContentLength"] != size:
                raise ObjectChangedError(f"{self.url} changed, or the store ignores ranges.")
            if not fill(body, views):
                raise TransientStoreError(f"the connection closed while reading {self.url}.")

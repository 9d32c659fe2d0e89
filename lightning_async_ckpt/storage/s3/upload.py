"""Uploads whose bodies are read straight from memory views."""

import base64
import hashlib
import io
import time
import uuid
from collections import deque
from collections.abc import Iterable
from typing import Any

from ...errors import (
    NoAnswerError,
    NotFoundError,
    ObjectChangedError,
    RequestRejectedError,
    StoreError,
    UploadLostError,
)
from ..base import Pace, Part, StoredRange, Unfinished, Upload
from ..retry import Retry
from .client import Client, split

_TOKEN = "async-ckpt-upload"
_LARGEST_SEND = 2 << 20
_QUICK_SEND = 0.25  # seconds; a socket's timeout covers one whole send


def md5_header(views: Iterable[memoryview | bytes]) -> dict[str, str]:
    digest = hashlib.md5(usedforsecurity=False)
    for view in views:
        digest.update(view)
    return {"ContentMD5": base64.b64encode(digest.digest()).decode()}


def crc_header(crc: int) -> dict[str, str]:
    return {"ChecksumCRC32": base64.b64encode(crc.to_bytes(4, "big")).decode()}


class _Body:
    """A file-like view of a part. `read` hands out slices of the arena, so only the kernel copies."""

    def __init__(self, part: Part, pace: Pace) -> None:
        self._part, self._pace = part, pace
        self.seek(0)

    def __len__(self) -> int:
        return self._part.size

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> None:
        if (offset, whence) != (0, io.SEEK_SET):
            raise io.UnsupportedOperation("a part can only be rewound")
        self._views, self._position = deque(filter(None, self._part.views)), 0
        self._stride, self._read_at = 0, -_QUICK_SEND

    def read(self, size: int = -1) -> memoryview | bytes:
        """Its callers only send what they get, so on a fast link it returns far more than the `size` asked for."""
        now = time.monotonic()
        self._stride = min(2 * self._stride, _LARGEST_SEND) if now - self._read_at < _QUICK_SEND else max(size, 1)
        self._read_at = now
        pieces: list[memoryview] = []
        gathered = 0
        # Small records are joined, since a packet for each would be far slower. Large ones go as they are.
        while self._views and (size < 0 or not pieces or gathered + len(self._views[0]) <= size):
            view = self._views.popleft()
            if size >= 0 and len(view) > self._stride:
                self._views.appendleft(view[self._stride :])
                view = view[: self._stride]
            pieces.append(view)
            gathered += len(view)
        chunk = pieces[0] if len(pieces) == 1 else b"".join(pieces)
        self._position += len(chunk)
        self._pace(len(chunk))
        return chunk


class SingleUpload(Upload):
    """A file of one part, sent in one request at the commit."""

    def __init__(self, client: Client, retry: Retry, url: str, use_crc: bool) -> None:
        self._client, self._retry, self._url, self._use_crc = client, retry, url, use_crc

    def write(self, part: Part, pace: Pace) -> None:
        # A copy, since a streaming save reuses the memory once this returns.
        self._part = Part(1, 0, part.size, part.crc, [memoryview(b"".join(part.views))])
        self._pace = pace

    def commit(self) -> None:
        checksum: dict[str, Any] = crc_header(self._part.crc) if self._use_crc else md5_header(self._part.views)
        self._retry(lambda: self._client.call("PutObject", self._url, Body=_Body(self._part, self._pace), **checksum))


class MultipartUpload(Upload):
    def __init__(self, client: Client, retry: Retry, url: str, use_crc: bool, copy_quirks: set[str]) -> None:
        self._client, self._retry, self._url, self._use_crc = client, retry, url, use_crc
        self._copy_quirks = copy_quirks
        self._token = uuid.uuid4().hex
        self._parts: dict[int, dict[str, Any]] = {}
        self._sources: set[tuple[str, str]] = set()
        algorithm = {"ChecksumAlgorithm": "CRC32"} if use_crc else {}
        self._id = retry(lambda: self._create(algorithm))
        self.unfinished = Unfinished(url, self._id)

    def _create(self, algorithm: dict[str, Any]) -> str:
        try:
            reply = self._client.call("CreateMultipartUpload", self._url, Metadata={_TOKEN: self._token}, **algorithm)
        except NoAnswerError:
            self.may_have_twin = True
            raise
        return str(reply["UploadId"])

    def _call(self, operation: str, **parameters: Any) -> Any:
        return self._retry(lambda: self._client.call(operation, self._url, **parameters))

    def _record(self, part: Part, etag: str) -> None:
        checksum = crc_header(part.crc) if self._use_crc else {}
        self._parts[part.number] = {"PartNumber": part.number, "ETag": etag, **checksum}

    def write(self, part: Part, pace: Pace) -> None:
        request: dict[str, Any] = crc_header(part.crc) if self._use_crc else md5_header(part.views)
        request |= {"UploadId": self._id, "PartNumber": part.number}
        reply = self._retry(lambda: self._client.call("UploadPart", self._url, Body=_Body(part, pace), **request))
        self._record(part, reply["ETag"])

    def copy(self, part: Part, source: StoredRange) -> bool:
        if "refused" in self._copy_quirks:
            return False
        bucket, key = split(source.url)
        try:
            result = self._call(
                "UploadPartCopy",
                UploadId=self._id,
                PartNumber=part.number,
                CopySource={"Bucket": bucket, "Key": key},
                CopySourceRange=f"bytes={source.offset}-{source.offset + part.size - 1}",
                CopySourceIfMatch=source.version,
            )["CopyPartResult"]
            if self._use_crc and "ChecksumCRC32" not in result:
                raise RequestRejectedError("a copied part came without its checksum.")
        except (NotFoundError, ObjectChangedError):
            return False
        except UploadLostError:
            raise
        except StoreError as error:
            if self._use_crc and isinstance(error, RequestRejectedError):
                # MinIO copies parts only into uploads that declare no checksum.
                self._copy_quirks.add("needs md5")
                raise UploadLostError(str(error)) from None
            self._copy_quirks.add("refused")
            return False
        if self._use_crc and result["ChecksumCRC32"] != crc_header(part.crc)["ChecksumCRC32"]:
            return False
        self._sources.add((source.url, source.version))
        self._record(part, result["ETag"])
        return True

    def commit(self) -> str:
        # Not every store honours CopySourceIfMatch.
        for url, version in self._sources:
            if self._head(url).get("ETag", "").strip('"') != version.strip('"'):
                raise UploadLostError(f"{url} changed while parts were being copied from it.")
        parts = [self._parts[number] for number in sorted(self._parts)]
        try:
            reply = self._call("CompleteMultipartUpload", UploadId=self._id, MultipartUpload={"Parts": parts})
        except UploadLostError:
            # An earlier try may have succeeded, with only its reply lost.
            reply = self._head(self._url)
            if {name.lower(): value for name, value in reply.get("Metadata", {}).items()}.get(_TOKEN) != self._token:
                raise
        return str(reply["ETag"])

    def _head(self, url: str) -> Any:
        try:
            return self._retry(lambda: self._client.head(url))
        except NotFoundError:
            return {}

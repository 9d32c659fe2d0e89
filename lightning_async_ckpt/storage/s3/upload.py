"""Multipart uploads, with parts that are sent or copied on the server."""

import base64
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lightning_async_ckpt.errors import (
    NoAnswerError,
    NotFoundError,
    ObjectChangedError,
    RequestRejectedError,
    StoreError,
    UploadLostError,
)

from ..base import Pace, Part, StoredRange, Unfinished, Upload
from ..bodies import Body, md5, md5_text
from ..buckets import split
from ..retry import Retry
from .client import Client

_TOKEN = "async-ckpt-upload"


@dataclass(slots=True)
class Quirks:
    """What one store has shown that it cannot do."""

    refuses_md5: bool = False  # S3 Express
    copies_only_with_md5: bool = False  # MinIO
    hides_md5: bool = False  # an encrypted part's ETag is no checksum
    refuses_copies: bool = False


def md5_header(views: Iterable[memoryview | bytes]) -> dict[str, str]:
    return {"ContentMD5": md5_text(views)}


def crc_header(crc: int) -> dict[str, str]:
    return {"ChecksumCRC32": base64.b64encode(crc.to_bytes(4, "big")).decode()}


def checksum_header(part: Part, use_crc: bool) -> dict[str, Any]:
    return crc_header(part.crc) if use_crc else md5_header(part.views)


def write_part(client: Client, retry: Retry, invitation: Any, part: Part, pace: Pace) -> str:
    url, upload_id, use_crc = invitation
    request: dict[str, Any] = checksum_header(part, use_crc) | {"UploadId": upload_id, "PartNumber": part.number}
    return str(retry(lambda: client.call("UploadPart", url, Body=Body(part, pace), **request))["ETag"])


class MultipartUpload(Upload):
    def __init__(self, client: Client, retry: Retry, url: str, use_crc: bool, quirks: Quirks) -> None:
        self._client, self._retry, self._url, self._use_crc = client, retry, url, use_crc
        self._quirks = quirks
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

    def invitation(self) -> tuple[str, str, bool]:
        return self._url, self._id, self._use_crc

    def accept(self, part: Part, receipt: str) -> None:
        checksum = crc_header(part.crc) if self._use_crc else {}
        self._parts[part.number] = {"PartNumber": part.number, "ETag": receipt, **checksum}

    def write(self, part: Part, pace: Pace) -> None:
        self.accept(part, write_part(self._client, self._retry, self.invitation(), part, pace))

    def copy(self, part: Part, source: StoredRange) -> bool:
        if self._quirks.refuses_copies or (not part.views if self._use_crc else self._quirks.hides_md5):
            return False
        if self._client.version_in(source.url):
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
            if self._use_crc and isinstance(error, RequestRejectedError) and not self._quirks.refuses_md5:
                # MinIO copies parts only into uploads that declare no checksum.
                self._quirks.copies_only_with_md5 = True
                raise UploadLostError(str(error)) from None
            self._quirks.refuses_copies = True
            return False
        if self._use_crc and result["ChecksumCRC32"] != crc_header(part.crc)["ChecksumCRC32"]:
            return False
        if not self._use_crc and part.views and result["ETag"].strip('"') != md5(part.views).hex():
            self._quirks.hides_md5 = True
            return False
        self._sources.add((source.url, source.version))
        self.accept(part, result["ETag"])
        return True

    def is_copy_of(self, version: str) -> bool:
        tags = [self._parts[number]["ETag"].strip('"') for number in sorted(self._parts)]
        with suppress(ValueError):
            return version.strip('"') == f"{md5(map(bytes.fromhex, tags)).hex()}-{len(tags)}"
        return False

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

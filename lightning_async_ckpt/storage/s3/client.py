"""One S3 request at a time, with errors that name the cause and the cure."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import botocore.loaders
import botocore.session
import urllib3.exceptions
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from lightning_async_ckpt.errors import (
    CheckpointError,
    NoAnswerError,
    NoCredentialsError,
    NotFoundError,
    ObjectChangedError,
    RequestRejectedError,
    StoreError,
    TransientStoreError,
    UploadLostError,
)

from ..buckets import no_bucket, split
from . import sessions
from .options import S3Options

_EXPIRED = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "RequestExpired"}
_BAD_CREDENTIALS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "InvalidTokenId"}
_DAMAGED_IN_TRANSIT = {"BadDigest", "XAmzContentChecksumMismatch", "XAmzContentSHA256Mismatch", "IncompleteBody"}
_PASSING = {"SlowDown", "RequestTimeout", "InternalError", "OperationAborted", "ConditionalRequestConflict"}
_THROTTLED = {"Throttling", "ThrottlingException", "RequestLimitExceeded", "IDPCommunicationError"}  # STS, with 400
_FULL = {"XMinioStorageFull", "QuotaExceeded", "XMinioAdminBucketQuotaExceeded"}
_PERMISSIONS = {
    "GetObject": "s3:GetObject",
    "HeadObject": "s3:GetObject and s3:ListBucket",
    "ListObjectsV2": "s3:ListBucket",
    "DeleteObject": "s3:DeleteObject",
    "AbortMultipartUpload": "s3:AbortMultipartUpload",
    "ListMultipartUploads": "s3:ListBucketMultipartUploads",
    "AssumeRole": "sts:AssumeRole",
}
_FOR_OPTIONS = {"ACL": "s3:PutObjectAcl", "Tagging": "s3:PutObjectTagging"}
_VERSION = "?versionId="
_loader = cache(botocore.loaders.create_loader)  # or each connection would parse megabytes of JSON again
_CREDENTIAL_CURE = "Check the key and secret in storage_options, the AWS_* variables or the profile."


class DamagedInTransitError(TransientStoreError):
    """The store found that a body does not match its checksum."""


class NotImplementedByStoreError(RequestRejectedError):
    """It lacks a feature that the request uses."""


def _send_empty_body_at_once(request: Any, **_: Any) -> None:
    """A store may answer it with no `100 Continue`. Older botocore then hangs in the connection's next request."""
    if request.headers.get("Content-Length") == "0":
        request.headers.pop("Expect", None)


class Client:
    def __init__(self, options: S3Options, impatient: bool = False) -> None:
        self._options = options
        self._impatient = impatient
        self._lock = threading.Lock()
        self._connection: Any = None
        self._accepted_before = False
        self.is_version_aware = options.version_aware

    def connect(self) -> Any:
        with self._lock:
            if self._connection is None:
                session = botocore.session.Session(profile=self._options.profile)
                session.register_component("data_loader", _loader(session.get_config_variable("data_path")))
                session.register("before-send.s3", _send_empty_body_at_once)
                lent = {} if self._options.session is None else sessions.credentials(self._options.session)
                if self._options.role:
                    lent = self._assume_role(session)
                self._connection = session.create_client("s3", config=self._config(), **(self._options.client | lent))
            return self._connection

    def _assume_role(self, session: Any) -> sessions.Credentials:
        """When these expire, the connection is made again."""
        config = Config(retries={"total_max_attempts": 1}, proxies=self._options.config.get("proxies"))
        sts = session.create_client("sts", self._options.client.get("region_name"), config=config)
        given = sts.assume_role(**self._options.role)["Credentials"]
        names = {"aws_access_key_id": "AccessKeyId", "aws_secret_access_key": "SecretAccessKey"}
        return {name: given[own] for name, own in (names | {"aws_session_token": "SessionToken"}).items()}

    def version_in(self, url: str) -> str:
        return url.partition(_VERSION)[2] if self.is_version_aware else ""

    def _config(self) -> Config:
        config = {"connect_timeout": 20, "read_timeout": 60} | self._options.config
        if self._impatient:
            config |= {"connect_timeout": 4, "read_timeout": 8}
        ours: dict[str, Any] = {
            "retries": {"total_max_attempts": 1},
            "max_pool_connections": 512,
            # Every body has a CRC32 or MD5 header already; hashing it again would cost most of the CPU.
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
            "s3": {"payload_signing_enabled": False, **self._options.config.get("s3", {})},
        }
        if self._options.anonymous:
            ours["signature_version"] = UNSIGNED
        return Config(**(config | ours))

    def call(self, operation: str, url: str, *, without: tuple[str, ...] = (), **parameters: Any) -> Any:
        """Send one request about `url`, with the user's options that it takes, less those `without`."""
        bucket, key = split(url)
        with self.explained(operation, url):
            connection = self.connect()
            accepted = connection.meta.service_model.operation_model(operation).input_shape.members
            options = dict(self._options.request)
            options |= {f"CopySource{name}": value for name, value in options.items() if "SSECustomer" in name}
            options |= {"Bucket": bucket, "Key": key}
            if version := self.version_in(url):
                if operation in ("PutObject", "CreateMultipartUpload"):
                    raise StoreError(f"{url} names one version of a file, which cannot be written.")
                options |= {"Key": key.partition(_VERSION)[0], "VersionId": version}
            without = (*without, "ChecksumAlgorithm")
            options = {name: value for name, value in options.items() if name in accepted and name not in without}
            if "Metadata" in parameters:
                parameters["Metadata"] = options.get("Metadata", {}) | parameters["Metadata"]
            reply = getattr(connection, botocore.xform_name(operation))(**(options | parameters))
        self._accepted_before = True
        return reply

    @contextmanager
    def explained(self, operation: str, url: str) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except exceptions.ClientError as error:
            raise self._refusal(error, error.operation_name or operation, url) from None
        except exceptions.SSLError as error:
            kind = TransientStoreError if self._accepted_before else StoreError
            raise kind(f"TLS failed on {operation} of {url}: {error}. Check the endpoint's certificate.") from None
        except (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError) as error:
            if isinstance(cause := error.kwargs.get("error"), CheckpointError):  # raised by our own body
                raise cause from None
            raise self._unreachable(error, operation, url) from None
        except (OSError, urllib3.exceptions.HTTPError, botocore.parsers.ResponseParserError) as error:
            raise self._unreachable(error, operation, url) from None
        except exceptions.CredentialRetrievalError as error:
            raise TransientStoreError(f"could not fetch credentials for {url}: {error}.") from None
        except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
            self._connection = None
            kind = TransientStoreError if self._accepted_before else NoCredentialsError
            raise kind(f"found no complete credentials for {url}. {_CREDENTIAL_CURE}") from None
        except RuntimeError as error:
            if "still expired" not in str(error):  # botocore has no class for it
                raise
            self._connection = None
            raise TransientStoreError(
                f"the credentials for {url} were refreshed, and are still expired. Check their source, and the clock."
            ) from None
        except (exceptions.BotoCoreError, ValueError, TypeError) as error:
            raise StoreError(f"cannot send {operation} for {url}: {error}. Check the URL and options.") from None

    def _unreachable(self, error: Exception, operation: str, url: str) -> StoreError:
        endpoint = self._connection.meta.endpoint_url if self._connection else "the endpoint"
        return NoAnswerError(
            f"no answer from {endpoint} to {operation} of {url} ({type(error).__name__}). "
            "Check endpoint_url and the network."
        )

    def head(self, url: str) -> Any:
        try:
            return self.call("HeadObject", url)
        except (NotFoundError, TransientStoreError):
            raise
        except StoreError:
            # A reply to HEAD has no body, so only a GET tells the cause, such as an expired token.
            with suppress(ObjectChangedError):
                self.call("GetObject", url, Range="bytes=0-0")["Body"].close()
            raise TransientStoreError(f"the store refused HeadObject of {url}, though it allows GetObject.") from None

    def _refusal(self, error: exceptions.ClientError, operation: str, url: str) -> StoreError:
        details = error.response.get("Error", {})
        code, status = details.get("Code", ""), error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        what = f"{code or status} on {operation} of {url} ({str(details.get('Message', '')).rstrip('.')})."
        if code in _EXPIRED or code in _BAD_CREDENTIALS:
            # A new connection reads the credential sources again, and something may have renewed them.
            self._connection = None
            kind = TransientStoreError if code in _EXPIRED or self._accepted_before else StoreError
            return kind(f"the store rejected the credentials: {what} {_CREDENTIAL_CURE}")
        if code == "NoSuchBucket":
            return no_bucket(url)
        if code in ("NoSuchUpload", "InvalidPart"):
            return UploadLostError(what)
        if code == "InvalidRange":  # `head` asked for the first byte of an empty file, or a file has shrunk
            return ObjectChangedError(f"{url} was replaced while it was being read.")
        if status == 404:
            return NotFoundError(f"Checkpoint file not found: {url}")
        if status == 412:
            return ObjectChangedError(f"{url} was replaced while it was being read.")
        if code in _FULL:
            return StoreError(f"the store is full: {what} Free some space, or keep fewer checkpoints.")
        if code == "InvalidObjectState":  # with status 403
            return StoreError(
                f"{url} is archived: {what} Restore it with `aws s3api restore-object`, "
                "and keep lifecycle rules from archiving checkpoints that a run may resume from."
            )
        if status in (401, 403):
            for_options = (needed for name, needed in _FOR_OPTIONS.items() if name in self._options.request)
            permission = _PERMISSIONS.get(operation) or " and ".join(["s3:PutObject", *for_options])
            return StoreError(f"access denied: {what} Grant {permission} there, and check the credentials.")
        if code in _DAMAGED_IN_TRANSIT:
            return DamagedInTransitError(what)
        if code in _PASSING | _THROTTLED or status in (200, 408, 429) or (status >= 500 and status != 501):
            return TransientStoreError(what)
        return (NotImplementedByStoreError if status == 501 else RequestRejectedError)(what)

"""S3's place in the registry. It imports botocore only when a store is opened."""

import pickle
import re
from collections.abc import Callable, Mapping
from typing import Any

from ..base import Store
from ..buckets import BucketBackend
from ..filesystems import is_pyarrow
from . import options, sessions

_ACCESS_POINT = re.compile(r"^arn:[\w-]+:s3[\w-]*:[\w-]*:\d+:(outpost[/:][\w-]+[/:])?accesspoint/")


class S3Backend(BucketBackend):
    kind, schemes = "s3", ("s3", "s3a")

    def canonical(self, scheme: str, rest: str) -> str:
        # An ARN may have colons in place of its slashes, and is then one name like any bucket's.
        return super().canonical("s3", _ACCESS_POINT.sub(lambda arn: arn[0].replace("/", ":"), rest))

    def filesystem(self, url: str, storage_options: Mapping[str, Any]) -> Any:
        import fsspec

        return fsspec.filesystem("s3", **storage_options)  # not by the URL, in which `?` and `::` are only text

    def describe(self, filesystem: Callable[[], Any]) -> bytes:
        fs = filesystem()
        return pickle.dumps(options.from_pyarrow(fs) if is_pyarrow(fs) else options.from_s3fs(fs))

    def open(self, payload: bytes) -> Store:
        from .store import S3Store

        return S3Store(pickle.loads(payload))

    def lend_credentials(self) -> Any:
        return sessions.lend()

    def borrow_credentials(self, lent: Any) -> None:
        sessions.borrow(lent)

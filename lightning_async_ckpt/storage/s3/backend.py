"""S3's place in the registry. It imports botocore only when a store is opened."""

import pickle
import posixpath
from collections.abc import Callable, Mapping
from typing import Any

from ...errors import CheckpointError, SettingsError
from ..base import Backend, Store
from ..filesystems import is_pyarrow
from . import options, sessions


class S3Backend(Backend):
    kind, schemes = "s3", ("s3", "s3a")

    def canonical(self, scheme: str, rest: str) -> str:
        path = posixpath.normpath("/" + rest.strip("/"))
        if path == "/":
            raise SettingsError(f"{scheme}://{rest} names no bucket. Write it as s3://bucket/folder.")
        return "s3:/" + path

    def filesystem(self, url: str, storage_options: Mapping[str, Any]) -> Any:
        import fsspec

        return fsspec.filesystem("s3", **storage_options)  # not by the URL, in which `?` and `::` are only text

    def check_file_name(self, url: str) -> None:
        if url.count("/") < 3:
            raise CheckpointError(f"{url} is a bucket. Name a file in it, such as {url}/model.ckpt.")

    def describe(self, filesystem: Callable[[], Any]) -> bytes | None:
        fs = filesystem()
        found = options.from_pyarrow(fs) if is_pyarrow(fs) else options.from_s3fs(fs)
        return pickle.dumps(found) if found else None

    def open(self, payload: bytes) -> Store:
        from .store import S3Store

        return S3Store(pickle.loads(payload))

    def lend_credentials(self) -> Any:
        return sessions.lend()

    def borrow_credentials(self, lent: Any) -> None:
        sessions.borrow(lent)

"""Which back end serves a scheme, and the one spelling of each place."""

import os
import pickle
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from .._util.text import unquoted
from ..errors import SettingsError
from ..settings import Place
from . import urls
from .base import Backend, Store
from .clouds import AzureBackend, GcsBackend
from .filesystems import as_fsspec, is_pyarrow, portable, schemes_of
from .local import LocalStore
from .s3.backend import S3Backend

_BY_KIND: dict[str, Backend] = {}
_BY_SCHEME: dict[str, Backend] = {}
_CLOUDS = "s3a?|gc?s|az|abfss?"
_LOST_SLASH = re.compile(f"({_CLOUDS}):/(?!/)", re.IGNORECASE)
_MANGLED_URL = re.compile(f"(^|/)\\W*({_CLOUDS}):|^\\W*({_CLOUDS})//|^[^/]*://", re.IGNORECASE)


def register(backend: Backend) -> None:
    _BY_KIND[backend.kind] = backend
    _BY_SCHEME.update(dict.fromkeys(backend.schemes, backend))


def backend_of(url: str) -> Backend:
    return _BY_SCHEME.get(urls.scheme(url), _FSSPEC)


def as_url(place: Place) -> str | None:
    """The URL that `place` was meant to be, or None for a path. Raises SettingsError for what is neither."""
    text = unquoted(os.fspath(place))
    if _LOST_SLASH.match(text):  # pathlib drops one
        text = text.replace(":/", "://", 1)
    if urls.scheme(text):
        return text
    if _MANGLED_URL.search(text):
        raise SettingsError(
            f"{os.fspath(place)!r} looks like a mistyped URL, and would be a folder on the local disk. "
            "Write it as a string such as 's3://bucket/run', not as a Path."
        )
    return None


def canonical(place: Place) -> str:
    """`s3://bucket/key`, an absolute path, or another URL without its last slash."""
    url = as_url(place) or os.fspath(place)
    scheme = urls.scheme(url)
    return backend_of(url).canonical(scheme, url[len(scheme) + 3 :] if scheme else url)


@dataclass(frozen=True, slots=True)
class StoreSpec:
    """All that another process needs to open a store. It holds credentials, so it travels only by socket."""

    kind: str
    payload: bytes = field(default=b"", repr=False)

    @classmethod
    def of(cls, url: str, filesystem: Callable[[], Any]) -> "StoreSpec":
        """From the first back end that can serve the user's `filesystem`."""
        for backend in (backend_of(url), _FSSPEC):
            if (payload := backend.describe(filesystem)) is not None:
                return cls(backend.kind, payload)
        return cls(_PROCESS_LOCAL.kind, _PROCESS_LOCAL.describe(filesystem))

    @property
    def backend(self) -> Backend:
        return _BY_KIND[self.kind]

    def open(self) -> Store:
        return _open(self, os.getpid(), tuple(pair for pair in os.environ.items() if pair[0].startswith("AWS_")))


@lru_cache(maxsize=16)
def _open(spec: StoreSpec, pid: int, variables: object) -> Store:
    """A forked child must not share its parent's connections, and a corrected AWS_* variable must take effect."""
    return spec.backend.open(spec.payload)


class _LocalBackend(Backend):
    kind, schemes = "local", ("", "file", "local")

    def canonical(self, scheme: str, rest: str) -> str:
        return os.path.abspath(os.path.expanduser(rest))

    def describe(self, filesystem: Callable[[], Any]) -> bytes:
        return b""

    def open(self, payload: bytes) -> Store:
        return LocalStore()


class _FsspecBackend(Backend):
    kind = "fsspec"

    def describe(self, filesystem: Callable[[], Any]) -> bytes | None:
        return portable(as_fsspec(filesystem()))

    def open(self, payload: bytes) -> Store:
        from .generic import FsspecStore

        return FsspecStore(pickle.loads(payload))


class _ProcessLocalBackend(Backend):
    kind, crosses_processes = "process-local", False

    def __init__(self) -> None:
        self._filesystems: dict[bytes, Any] = {}

    def describe(self, filesystem: Callable[[], Any]) -> bytes:
        key = str(id(fs := filesystem())).encode()
        self._filesystems[key] = fs
        return key

    def open(self, payload: bytes) -> Store:
        from .generic import FsspecStore

        fs = self._filesystems[payload]
        backend = _FSSPEC if is_pyarrow(fs) else _BY_SCHEME.get((*schemes_of(fs), "")[0], _FSSPEC)
        return backend.store_on(fs) or FsspecStore(as_fsspec(fs))


_FSSPEC, _PROCESS_LOCAL = _FsspecBackend(), _ProcessLocalBackend()
for _backend in (_LocalBackend(), S3Backend(), GcsBackend(), AzureBackend(), _FSSPEC, _PROCESS_LOCAL):
    register(_backend)

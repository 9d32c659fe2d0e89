"""Which store serves a URL, with which credentials."""

import os
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal

from ..errors import SettingsError
from . import urls
from .base import Store
from .local import LocalStore
from .s3 import options as s3_options

# Filesystems that only this process can use, by id. Their uploader runs in a thread.
_PROCESS_LOCAL: dict[bytes, Any] = {}


@dataclass(frozen=True, slots=True)
class StoreSpec:
    """All that another process needs to open a store. It holds credentials, so it travels only by socket."""

    kind: Literal["local", "s3", "fsspec", "process-local"]
    payload: bytes = field(default=b"", repr=False)

    def open(self) -> Store:
        return _open(self, os.getpid(), tuple(pair for pair in os.environ.items() if pair[0].startswith("AWS_")))


@lru_cache(maxsize=16)
def _open(spec: StoreSpec, pid: int, variables: object) -> Store:
    """A forked child must not share its parent's connections, and a corrected AWS_* variable must take effect."""
    if spec.kind == "local":
        return LocalStore()
    if spec.kind == "s3":
        from .s3.store import S3Store

        return S3Store(pickle.loads(spec.payload))
    from .generic import FsspecStore

    return FsspecStore(pickle.loads(spec.payload) if spec.kind == "fsspec" else _PROCESS_LOCAL[spec.payload])


class Access:
    """The user's `storage_options` or `filesystem`."""

    def __init__(self, storage_options: Mapping[str, Any] | None = None, filesystem: Any = None) -> None:
        self._options = dict(storage_options or {})
        self._filesystem = _unwrap(filesystem)
        self._schemes = _schemes(self._filesystem)
        self._mounts: dict[str, Access] = {}

    def mount(self, folder: str, other: "Access") -> None:
        """Let `other` serve `folder`, and all of its scheme if the user has given no options of their own."""
        if scheme := urls.scheme(folder):
            self._mounts[folder if self._options or self._filesystem is not None else f"{scheme}:/"] = other

    def locate(self, place: str | os.PathLike[str]) -> str:
        """The canonical URL of `place`. A relative path lies on the given filesystem; an absolute one is local."""
        text = os.fspath(place)
        if self._schemes and not os.path.isabs(text) and ":/" not in text:
            return self.on_filesystem(text)
        return urls.canonical(text)

    def on_filesystem(self, path: str) -> str:
        """The canonical URL of a path that is known to lie on the given filesystem."""
        return urls.canonical(f"{self._schemes[0]}://{path}" if self._schemes and not urls.scheme(path) else path)

    def filesystem(self, url: str) -> Any:
        """An fsspec filesystem for `url`, for code that wants one."""
        fs = self._native(url)
        if _is_pyarrow(fs):
            from fsspec.implementations.arrow import ArrowFSWrapper

            return ArrowFSWrapper(fs)
        return fs

    def _native(self, url: str) -> Any:
        import fsspec

        scheme = urls.scheme(url)
        for folder, other in self._mounts.items():
            if urls.is_inside(url + "/", folder):
                return other._native(url)
        if scheme in self._schemes:
            return self._filesystem
        if not scheme:
            return fsspec.filesystem("file")
        try:
            if scheme == "s3":
                return fsspec.filesystem("s3", **self._options)
            return fsspec.core.url_to_fs(url, **self._options)[0]
        except (ImportError, KeyError, TypeError, ValueError) as error:
            raise SettingsError(f"Cannot open {url}: {error}. Check the URL's scheme and storage_options.") from None

    def spec(self, url: str) -> StoreSpec:
        if not urls.scheme(url):
            return StoreSpec("local")
        if urls.scheme(url) == "s3":
            fs = self._native(url)
            options = s3_options.from_pyarrow(fs) if _is_pyarrow(fs) else s3_options.from_s3fs(fs)
            if options:
                return StoreSpec("s3", pickle.dumps(options))
        return _fsspec_spec(self.filesystem(url))

    def store(self, url: str) -> Store:
        return self.spec(url).open()


def _fsspec_spec(fs: Any) -> StoreSpec:
    try:
        payload = pickle.dumps(fs)
        if b"__main__" not in payload and b"fsspec.implementations.memory" not in payload:
            return StoreSpec("fsspec", payload)
    except (pickle.PicklingError, AttributeError, TypeError):
        pass
    key = str(id(fs)).encode()
    _PROCESS_LOCAL[key] = fs
    return StoreSpec("process-local", key)


def _is_pyarrow(fs: Any) -> bool:
    return hasattr(fs, "open_output_stream") and hasattr(fs, "type_name") and not hasattr(fs, "protocol")


def _unwrap(fs: Any) -> Any:
    """Take off pyarrow's wrapper around an fsspec filesystem."""
    if _is_pyarrow(fs):
        return getattr(getattr(fs, "handler", None), "fs", fs)
    if fs is not None and not hasattr(fs, "protocol"):
        raise SettingsError(f"filesystem must be an fsspec or pyarrow filesystem, not {type(fs).__name__}.")
    return fs


def _schemes(fs: Any) -> tuple[str, ...]:
    """The URL schemes that mean this filesystem; none if it is the local one."""
    if fs is None:
        return ()
    names = fs.type_name.replace("::", "-") if _is_pyarrow(fs) else fs.protocol
    schemes = (names,) if isinstance(names, str) else tuple(names)
    if "gcs" in schemes and "gs" not in schemes:
        schemes += ("gs",)
    return () if {"file", "local"} & set(schemes) else schemes

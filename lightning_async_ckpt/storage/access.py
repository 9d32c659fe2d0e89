"""Which store serves a URL, with which credentials."""

import os
from collections.abc import Mapping
from typing import Any

from ..errors import SettingsError
from ..settings import Place
from . import urls
from .base import Store
from .filesystems import as_fsspec, same_store, schemes_of, unwrap
from .registry import StoreSpec, as_url, backend_of, canonical


class Access:
    """The user's `storage_options` or `filesystem`."""

    def __init__(self, storage_options: Mapping[str, Any] | None = None, filesystem: Any = None) -> None:
        self._options = dict(storage_options or {})
        self._filesystem, self._root = unwrap(filesystem)
        self._schemes = schemes_of(self._filesystem)
        self._mounts: dict[str, Access] = {}

    @property
    def has_remote_filesystem(self) -> bool:
        return bool(self._schemes)

    def mount(self, folder: str, other: "Access") -> None:
        """Let `other` serve `folder`, and all of its scheme if the user has given no options of their own."""
        if urls.scheme(folder):
            self._mounts[folder] = other

    def locate(self, place: Place) -> str:
        """The canonical URL of `place`. A relative path lies on the given filesystem; an absolute one is local."""
        text = os.fspath(place)
        if self._root and urls.scheme(text) in ("subtree", "dir"):  # the wrapper's own
            return self.on_filesystem(text.partition("://")[2])
        if as_url(text) or os.path.isabs(text):
            return canonical(text)
        for folder, other in self._mounts.items():  # whose owner writes its paths without a scheme
            own = folder.partition("://")[2].removeprefix(other._root)
            if "/" in text and text.partition("/")[0] == own.partition("/")[0]:
                return other.on_filesystem(text)
        return self.on_filesystem(text)

    def on_filesystem(self, path: str) -> str:
        """The canonical URL of a path that is known to lie on the given filesystem."""
        is_bare = self._schemes and not urls.scheme(path)
        return canonical(f"{self._schemes[0]}://{self._root}{path}" if is_bare else path)

    def filesystem(self, url: str) -> Any:
        """An fsspec filesystem for `url`, for code that wants one."""
        return as_fsspec(self._native(url))

    def _native(self, url: str) -> Any:
        import fsspec

        scheme, has_options = urls.scheme(url), self._options or self._filesystem is not None
        for folder, other in reversed(self._mounts.items()):
            if urls.is_within(url, folder) or (urls.scheme(folder) in same_store(scheme) and not has_options):
                return other._native(url)
        if scheme in self._schemes:
            return self._filesystem
        if not scheme:
            return fsspec.filesystem("file")
        try:
            return backend_of(url).filesystem(url, self._options)
        except SettingsError:
            raise
        except (ImportError, KeyError, TypeError, ValueError) as error:
            raise SettingsError(f"Cannot open {url}: {error}. Check the URL's scheme and storage_options.") from None

    def spec(self, url: str) -> StoreSpec:
        return StoreSpec.of(url, lambda: self._native(url))

    def store(self, url: str) -> Store:
        return self.spec(url).open()

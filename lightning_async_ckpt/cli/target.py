"""The store that a command works on."""

import os

import fsspec.config

from ..errors import NotFoundError
from ..storage import urls
from ..storage.access import Access
from ..storage.base import Store
from ..storage.retry import Retry
from ..storage.s3.options import S3Options
from ..storage.s3.store import S3Store

_PATIENCE = 5.0  # someone is watching, and a wrong endpoint should show soon


def open_target(place: str) -> tuple[Store, str]:
    access = Access()
    url = access.locate(place)
    store = access.store(url)
    store.with_retry(Retry(_PATIENCE)).children(url)
    return store, url


def require_something(store: Store, url: str) -> None:
    """A mistyped path must not pass for a tidy one."""
    if not (store.stat(url) or store.children(url) or os.path.isdir(url) or urls.is_bucket(url)):
        raise NotFoundError(f"There is nothing at {url}. Check the path.")


def open_store(url: str) -> Store:
    # s3fs would only read fsspec's configuration, and importing it takes longer than all that `status` does.
    is_plain_s3 = urls.scheme(url) == "s3" and not fsspec.config.conf.get("s3")
    store = S3Store(S3Options()) if is_plain_s3 else Access().store(url)
    return store.with_retry(Retry(_PATIENCE))

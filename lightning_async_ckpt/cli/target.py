"""The store that a command works on."""

from ..storage.access import Access
from ..storage.base import Store
from ..storage.retry import Retry

_PATIENCE = 5.0  # someone is watching, and a wrong endpoint should show soon


def open_target(place: str) -> tuple[Store, str]:
    access = Access()
    url = access.locate(place)
    store = access.store(url)
    store.with_retry(Retry(_PATIENCE)).children(url)
    return store, url


def open_store(url: str) -> Store:
    return Access().store(url).with_retry(Retry(_PATIENCE))

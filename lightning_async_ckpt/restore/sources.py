"""The places that a stored file's bytes can come from, nearest first."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Protocol, TypeVar

from .._util.reporting import log
from ..errors import CheckpointError
from ..storage.base import Reader, Store

T = TypeVar("T")


class Source(Protocol):
    """Somewhere nearer than the store, such as the node's tier."""

    def copies(self, save_id: str, url: str) -> Iterable[tuple[Store, str]]:
        """The files that may equal the stored file `url` of that save."""


@dataclass(frozen=True, slots=True)
class Sources:
    store: Store
    concurrency: int = 32
    nearer: Sequence[Source] = ()

    def read(self, stored: Reader, save_id: str | None, action: Callable[[Reader], T]) -> T:
        """Run `action`, which must check what it reads, on each copy of `stored` until one serves."""
        for store, url in (copy for source in self.nearer if save_id for copy in source.copies(save_id, stored.url)):
            try:
                with closing(store.open(url)) as copy:
                    result = action(copy)
            except CheckpointError as error:
                log.warning("The local copy of %s does not match it, so it is downloaded: %s", stored.url, error)
            else:
                log.info("Read %s from its local copy, %s.", stored.url, url)
                return result
        return action(stored)

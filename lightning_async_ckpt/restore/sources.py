"""The places that a stored file's bytes can come from, nearest first."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TypeVar

from .._util.reporting import log
from ..errors import CheckpointError
from ..storage.base import Reader, Store
from ..tiers.local import LocalTier

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Sources:
    store: Store
    concurrency: int = 32
    nearer: Sequence[LocalTier] = ()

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

"""`keep_every` in Ray's storage. Ray removes whatever it has heard of, so a milestone is a copy that it has not."""

import re
import threading

from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt.commit import retention
from lightning_async_ckpt.commit.copies import copy_checkpoint
from lightning_async_ckpt.errors import CheckpointError, redact
from lightning_async_ckpt.format import catalog
from lightning_async_ckpt.lineage.attempts import Claim
from lightning_async_ckpt.lineage.line import Line
from lightning_async_ckpt.lineage.names import RAY_CHECKPOINT, RAY_MILESTONE
from lightning_async_ckpt.storage import urls
from lightning_async_ckpt.storage.base import Store


def is_copy(url: str) -> bool:
    return urls.name(urls.parent(url)).startswith(RAY_MILESTONE)


def original_of(name: str) -> str:
    """`name` is relative to the run's folder."""
    return re.sub(f"^{RAY_MILESTONE}", RAY_CHECKPOINT, name)


class Milestones:
    """On rank 0. Ray's upload threads call it, so training does not wait."""

    def __init__(self, store: Store, line: Line, claim: Claim) -> None:
        self._store, self._line, self._claim, self._lock = store, line, claim, threading.Lock()

    def consider(self, url: str) -> None:
        """Once `url` is committed, and before Ray hears of it."""
        try:
            with self._lock:
                self._copy_if_due(url)
        except CheckpointError as error:  # not worth the attempt, since the next checkpoint takes its place
            log.error("Could not keep %s as a milestone: %s", redact(url), error)

    def _copy_if_due(self, url: str) -> None:
        store, folder = self._store, self._claim.folder
        found = catalog.examine(store, url)
        if not (found and (stamp := found.stamp) and self._line.is_milestone(stamp.step or 0, stamp.taken)):
            return
        name = urls.relative(url, folder).replace(RAY_CHECKPOINT, RAY_MILESTONE, 1)
        copy_checkpoint(store, found, store, urls.join(folder, name))
        for obsolete in self._line.commit(name, stamp.step or 0, 1, stamp.taken):
            self._claim.check(store)
            retention.remove(store, urls.join(folder, obsolete))

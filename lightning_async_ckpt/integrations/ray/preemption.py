"""Ray's preemption notice, and the checkpoints that were committed but never reached Ray."""

import re
import time
from collections.abc import Callable

import ray.train

from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt.commit import retention
from lightning_async_ckpt.errors import CheckpointError
from lightning_async_ckpt.format import catalog
from lightning_async_ckpt.storage import urls
from lightning_async_ckpt.storage.base import Store

_OUR_FOLDER = re.compile(r"checkpoint_[\d_-]+_[0-9a-f]{6}_\d{6}")
_LOOK_SECONDS = 1.0


def unregistered(store: Store, folder: str, name: str, latest: catalog.Checkpoint | None) -> list[str]:
    """The callback's committed checkpoints that are newer than Ray's `latest`, newest first."""
    folders = [entry.url for entry in store.children(folder) if _OUR_FOLDER.fullmatch(urls.name(entry.url))]
    # A folder's name is that of its attempt, and a count. Earlier ones of the same attempt need no look.
    known = urls.parent(latest.url) if latest else ""
    later = [url for url in folders if url.rpartition("_")[0] != known.rpartition("_")[0] or url > known]
    found = filter(None, (catalog.examine(store, urls.join(url, name)) for url in later))
    newer = [each for each in found if each.state == "committed" and each.taken > (latest.taken if latest else 0)]
    return [each.url for each in sorted(newer, key=lambda each: each.taken, reverse=True)]


def remove_superseded(store: Store, checkpoints: list[str], by: str) -> None:
    """Only if `store` itself has the checkpoint `by`, whatever the tiers have."""
    try:
        if (successor := catalog.examine(store, by)) and successor.state == "committed":
            for url in checkpoints:
                retention.remove(store, url)
    except CheckpointError as error:  # not worth the attempt
        log.warning("Could not remove a checkpoint that Ray never heard of: %s", error)


class PreemptionWatch:
    """Ray's call is a barrier, so the ranks agree to make it about once a second."""

    def __init__(self, broadcast: Callable[[int], int]) -> None:
        self._broadcast, self._ask = broadcast, getattr(ray.train, "get_preemption_info", None)
        self._stride = self._steps_left = 1
        self._asked_at = time.monotonic()

    def has_new_notice(self) -> bool:
        """On every rank, after each step."""
        self._steps_left -= 1
        if self._ask is None or self._steps_left:
            return False
        if self._ask() is not None:
            self._ask = None
            return True
        now, before = time.monotonic(), self._asked_at
        stride = min(int(self._stride * _LOOK_SECONDS / max(now - before, 1e-6)), 2 * self._stride)
        self._stride = self._steps_left = self._broadcast(max(1, stride))
        self._asked_at = now
        return False

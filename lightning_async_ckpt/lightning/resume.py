"""`ckpt_path="last"`, on any store."""

import re
from typing import Any

from .. import catalog
from ..errors import CorruptCheckpointError
from ..reporting import log
from ..saver import Saver
from ..storage import urls
from .formats import is_a


def find_last(saver: Saver, trainer: Any) -> list[str]:
    """What to try, in order: the newest "last" checkpoint, then, in case it is bad, all others from new to old."""
    lasts: set[str] = set()
    others: set[str] = set()
    for callback in trainer.checkpoint_callbacks:
        if is_a(callback, "OnExceptionCheckpoint"):
            lasts.add(saver.access.locate(callback.ckpt_path))
        elif is_a(callback, "ModelCheckpoint"):
            folder = saver.access.locate(callback.dirpath)
            for entry in saver.store(folder).children(folder):
                if entry.url.endswith(callback.FILE_EXTENSION):
                    is_last = re.match(callback.CHECKPOINT_NAME_LAST, urls.name(entry.url))
                    (lasts if is_last else others).add(entry.url)

    def newest_first(paths: set[str]) -> list[catalog.Checkpoint]:
        found = (catalog.examine(saver.store(url), url) for url in sorted(paths))
        return sorted(filter(None, found), key=lambda checkpoint: checkpoint.taken, reverse=True)

    candidates = newest_first(lasts)
    if not candidates:
        return []
    candidates = candidates[:1] + sorted(
        candidates[1:] + newest_first(others), key=lambda checkpoint: checkpoint.taken, reverse=True
    )
    whole = [checkpoint.url for checkpoint in candidates if checkpoint.state == "committed"]
    if not whole and any(checkpoint.state == "corrupt" for checkpoint in candidates):
        problem = next(checkpoint.problem for checkpoint in candidates if checkpoint.state == "corrupt")
        raise CorruptCheckpointError(f"{problem} There is no other whole checkpoint to resume from.")
    if candidates[0].state != "committed" and whole:
        log.warning("%s Falling back to %s.", candidates[0].problem, whole[0])
    return whole

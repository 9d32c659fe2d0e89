"""Make an empty folder a run of its own, which begins at the copy of one checkpoint."""

from dataclasses import replace

from ..errors import CheckpointError
from ..format import catalog
from ..storage import urls
from ..storage.base import Store
from . import attempts
from .record import Record
from .rollback import Point


def check_vacant(store: Store, folder: str) -> None:
    last = attempts.newest(store, folder)
    entries = store.children(folder)
    if last.is_rollback and last.origin:  # an unfinished fork may be made again
        copy = catalog.examine(store, urls.join(folder, last.origin))
        if copy is None or copy.state != "committed":
            own = (urls.BOOKKEEPING, last.origin.partition("/")[0])
            entries = [entry for entry in entries if not urls.name(entry.url).startswith(own)]
    if entries or store.stat(folder):
        raise CheckpointError(f"{folder} is not empty. Give the fork a new folder.")


def record_for(store: Store, folder: str, point: Point) -> Record:
    """It is written before the copy, so that a job refuses a fork which has not finished."""
    check_vacant(store, folder)
    attempt = 1 + max(attempts.newest(store, folder).attempt, point.saved.attempt)
    return replace(point.record, attempt=attempt, line=attempt, rollback=attempt, damaged={})

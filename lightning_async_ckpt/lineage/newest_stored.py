"""Find a run's newest stored checkpoint in a few requests, however many files the run has."""

from dataclasses import dataclass

from ..format import styles
from ..storage import urls
from ..storage.base import Entry, Store
from . import listing, names
from .line import Line
from .pulse import Pulse
from .record import Record

_ONE_PAGE, _AT_ONCE = 300, 16


@dataclass(frozen=True, slots=True)
class Stored:
    name: str
    step: int
    attempt: int
    committed: float  # by the store's clock


def is_checkpoint(entry: Entry) -> bool:
    """A milestone in Ray's storage is only a copy of one."""
    name = urls.name(entry.url)
    return bool(names.path_of(name)) and not name.startswith(names.RAY_MILESTONE)


def _order(name: str) -> tuple[int, str]:
    child = name.partition("/")[0]
    return names.step_in(child) or 0, child


def _if_committed(store: Store, folder: str, name: str, step: int, attempt: int) -> Stored | None:
    url = urls.join(folder, name)
    files = map(store.stat, [url, *(urls.join(url, pointer) for pointer in sorted(styles.POINTERS))])
    return next((Stored(name, step, attempt, file.modified) for file in files if file), None)


def by_heartbeat(store: Store, folder: str, record: Record, pulse: Pulse) -> Stored | None:
    """Of those that the newest attempt has named, and those that it may have stored since it last did."""
    named = sorted(pulse.newest, key=lambda save: (save[2], save[1]), reverse=True)
    known = next(filter(None, (_if_committed(store, folder, *save) for save in named)), None)
    if known and pulse.ending in ("finished", "notice"):
        return known
    entries = store.first_children(folder, _ONE_PAGE)
    if not known:
        is_cut_short = len(entries) == _ONE_PAGE and named
        return among(store, folder, record, store.children(folder) if is_cut_short else entries, everywhere=bool(named))
    later = [entry for entry in entries if _order(urls.name(entry.url)) > _order(known.name)]
    found = among(store, folder, record, later, everywhere=False)
    return found if found and (found.attempt, found.step) > (known.attempt, known.step) else known


def among(store: Store, folder: str, record: Record, entries: list[Entry], everywhere: bool = True) -> Stored | None:
    """It opens the likeliest first, and unless it is to look `everywhere`, only those."""
    entries = sorted(filter(is_checkpoint, entries), key=lambda e: (e.modified, _order(urls.name(e.url))), reverse=True)
    paths = [path for entry in entries if (path := names.path_of(urls.name(entry.url)))]
    for at in range(0, len(paths) if everywhere else 1, _AT_ONCE):
        for saved in Line(record, listing.examine_all(store, folder, paths[at : at + _AT_ONCE])).candidates():
            if found := _if_committed(store, folder, saved.name, saved.step or _order(saved.name)[0], saved.attempt):
                return found
    return None


def at_start(store: Store, folder: str, record: Record) -> Stored | None:
    """The checkpoint at which the current line begins, if it lies in the run's folder."""
    start = [record.start.place] if record.start and urls.is_safe_name(record.start.place) else []
    for saved in listing.examine_all(store, folder, [record.origin] if record.origin else start):
        return _if_committed(store, folder, saved.name, saved.step, saved.attempt)
    return None

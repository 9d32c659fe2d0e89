"""Read from a store what a `Line` needs to know."""

import hashlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace

from ..errors import CorruptCheckpointError
from ..format import catalog
from ..format.directory import read_directory
from ..storage import urls
from ..storage.base import Entry, Store
from . import attempts
from .line import Line, Saved
from .record import Record

_AT_ONCE = 16


def saved_in(store: Store, folder: str, record: Record) -> list[Saved]:
    entries = catalog.newest_first(store, folder, ".ckpt")
    matches = filter(None, (catalog.CONTINUOUS.fullmatch(urls.name(entry.url)) for entry in entries))
    steps = {match[0]: int(match[1]) for match in matches}
    # A long run has many milestones, which need no request.
    milestones = [Saved(name, steps[name], attempt) for name, attempt in record.milestones.items() if name in steps]
    others = examine_all(store, folder, [name for name in steps if name not in record.milestones])
    return milestones + [replace(saved, step=steps[saved.name]) for saved in others]


def examine_all(store: Store, folder: str, names: Iterable[str]) -> list[Saved]:
    def examine(name: str) -> Saved | None:
        found = catalog.examine(store, urls.join(folder, name))
        if found is None or found.state == "uncommitted":
            return None
        step, attempt = (found.stamp.step or 0, found.stamp.attempt) if found.stamp else (0, 0)
        return Saved(name, step, attempt, found.taken, problem=found.problem)

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(filter(None, pool.map(examine, names)))


def set_aside(store: Store, files: list[Entry]) -> Iterator[tuple[str, str]]:
    """Why retention leaves a checkpoint alone, and its URL, for each run that has a record among `files`."""
    records = {urls.parent(entry.url) for entry in files}
    for folder in sorted(urls.parent(url) for url in records if urls.name(url) == attempts.FOLDER):
        record = attempts.newest(store, folder)
        line = Line(record, saved_in(store, folder, record))
        reasons = {saved.name: "abandoned line" for saved in line.abandoned()}
        reasons |= {saved.name: "damaged" for saved in line.damaged()}
        reasons |= {name: "starting point" for name in record.start_names if line.find(name)}
        yield from ((reason, urls.join(folder, name)) for name, reason in sorted(reasons.items()))


def fingerprint(store: Store, url: str) -> str | None:
    """The same for every copy of a checkpoint. None if its table of contents does not identify it."""
    found = catalog.examine(store, url)
    if found and found.stamp:
        return found.stamp.save_id
    if found is None or found.state != "committed":
        return None
    # Stock writers leave no id. Any file with tensors in it has their checksums.
    for file in sorted(found.files, key=lambda file: (-file.size, file.url))[:1]:
        with suppress(CorruptCheckpointError), closing(store.open(file.url)) as reader:
            checksums = [record.crc for record in read_directory(reader).records.values()]
            return None if None in checksums else hashlib.sha256(repr(checksums).encode()).hexdigest()[:32]
    return None

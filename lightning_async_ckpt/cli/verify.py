"""`verify`."""

from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from ..errors import CorruptCheckpointError, NoCheckpointError, NotFoundError, ObjectChangedError
from ..format import catalog
from ..format.styles import is_stamped
from ..format.verify import Progress, verify_archive, verify_bytes
from ..settings import Settings
from ..storage import urls
from ..storage.base import Store
from .ls import describe, title
from .output import FOUND_PROBLEM, OK, Result, progress_bar, table
from .target import open_target

_FILES_AT_ONCE = 4


def run(arguments: Namespace) -> Result:
    store, url = open_target(arguments.url)
    checkpoints = list(catalog.find_all(store, url))
    if not checkpoints:
        raise NoCheckpointError(f"There are no checkpoints in {url}.")
    concurrency = max(1, Settings.read().concurrency // _FILES_AT_ONCE)
    entries = []
    with progress_bar("Verifying", sum(found.size for found in checkpoints)) as bar:
        pool = ThreadPoolExecutor(_FILES_AT_ONCE)
        try:
            started = [
                [pool.submit(check) for check in _checks(store, found, concurrency, bar.update)]
                for found in checkpoints
            ]
            for found, checks in zip(checkpoints, started, strict=True):
                verdict, problem = _judge(store, found, [check.result for check in checks])
                entries.append(describe(found) | {"verdict": verdict, "problem": problem})
        finally:
            pool.shutdown(cancel_futures=True)
    rows = [(entry["verdict"], title(entry), entry["problem"] or "") for entry in entries]
    # A save that is still running is nothing wrong, unless it is the one that was asked about.
    bad = any(e["verdict"] == "corrupt" or (e["verdict"] == "uncommitted" and e["url"] == url) for e in entries)
    return Result(entries, table(rows), FOUND_PROBLEM if bad else OK)


def require_sound(store: Store, found: catalog.Checkpoint) -> None:
    """Reads every byte. Raises CorruptCheckpointError."""
    concurrency = max(1, Settings.read().concurrency // _FILES_AT_ONCE)
    with progress_bar("Verifying", found.size) as bar, ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        list(pool.map(lambda check: check(), _checks(store, found, concurrency, bar.update)))


def _checks(store: Store, found: catalog.Checkpoint, concurrency: int, tick: Progress) -> list[Callable[[], object]]:
    """Each returns False if its file has no checksums."""
    if found.state != "committed":
        return []
    if found.manifest and found.folder:
        return [
            partial(verify_bytes, store, urls.join(found.folder, name), expected, concurrency, tick)
            for name, expected in found.manifest.files.items()
        ]
    archives = [file.url for file in found.files if found.kind == "file" or file.url.endswith(catalog.SUFFIXES)]
    checks: list[Callable[[], object]] = [partial(verify_archive, store, url, concurrency, tick) for url in archives]
    return [*checks, lambda: all(is_stamped(file.url) for file in found.files)]


def _judge(store: Store, found: catalog.Checkpoint, results: list[Callable[[], object]]) -> tuple[str, str | None]:
    if found.state != "committed":
        return found.state, found.problem
    try:
        if False in [result() for result in results]:
            return "unchecked", "Another program wrote it, without checksums for all of its bytes."
    except (CorruptCheckpointError, NotFoundError, ObjectChangedError) as error:
        now = catalog.examine(store, found.url)
        if not isinstance(error, CorruptCheckpointError) and (now is None or now.stamp != found.stamp):
            return "unchecked", "It was replaced or removed while it was being read."
        return "corrupt", str(error)
    return "ok", None

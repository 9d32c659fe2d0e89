"""Copy a whole checkpoint, within a store or between two."""

import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from ..errors import CheckpointError
from ..format import catalog, styles
from ..format.catalog import Checkpoint
from ..format.manifest import MANIFEST
from ..storage import urls
from ..storage.base import Entry, Store
from ..storage.copying import copy_file
from ..storage.heartbeat import Heartbeat

_FILES_AT_ONCE = 4


def copy_checkpoint(
    source: Store, found: Checkpoint, store: Store, url: str, on_progress: Callable[[int], object] = lambda size: None
) -> None:
    """The copy at `url` is committed by its last file, as a save is."""
    elsewhere = None if urls.scheme(found.url) == urls.scheme(url) else source
    files = found.files if found.kind == "file" else source.walk(found.url)
    targets = {file: url + file.url.removeprefix(found.url) for file in files}
    targets = {file: target for file, target in targets.items() if urls.BOOKKEEPING not in target.removeprefix(url)}

    def turn(file: Entry) -> int:
        name = urls.relative(file.url, found.url) if file.url != found.url else ""
        is_last = name in styles.POINTERS or name in (found.manifest.last if found.manifest else ())
        return 3 if name == styles.FOLDER.pointer else 2 if is_last else int(name != MANIFEST)

    def copy_one(file: Entry) -> None:
        copy_file(store, file.url, targets[file], elsewhere)
        on_progress(file.size)

    heartbeat, has_failed = Heartbeat(store, urls.parent(url), uuid.uuid4().hex, list(targets.values())), True
    pool = ThreadPoolExecutor(_FILES_AT_ONCE)
    try:
        for link in source.children(found.url) if found.has_tags else ():
            if source.is_link(link.url):  # stock Lightning needs a folder of the tag's name
                store.put(urls.join(url, urls.name(link.url), styles.PLACEHOLDER), b"")
        for now in range(4):
            list(pool.map(copy_one, [file for file in targets if turn(file) == now]))
        has_failed = False
    finally:
        pool.shutdown(cancel_futures=True)
        heartbeat.stop(may_have_litter=has_failed)
    copied = catalog.examine(store, url)
    if copied is None or copied.require_whole().stamp != found.stamp:
        raise CheckpointError(f"{found.url} was replaced or removed while it was being copied. Try again.")

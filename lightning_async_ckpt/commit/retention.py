"""Remove and link whole checkpoints, single-file or sharded."""

import itertools
import posixpath
import uuid
from contextlib import suppress

from ..errors import CheckpointError, CorruptCheckpointError, NotFoundError
from ..format import catalog, styles
from ..format.manifest import MANIFEST, Manifest
from ..storage import urls
from ..storage.base import Store
from ..storage.copying import copy_file
from ..storage.heartbeat import Heartbeat
from . import in_place, pointer
from .receipts import FAILED


def remove(store: Store, url: str, last_save_id: str | None = None) -> None:
    """Remove the checkpoint at `url`, sparing what faster ranks have stored there for saves after `last_save_id`."""
    if url == "/" or urls.is_bucket(url):
        raise CheckpointError(f"{url} is a whole bucket or disk, not a checkpoint.")
    if store.is_link(url) or store.stat(url):
        store.delete([url])
        return
    files = [entry.url for entry in store.walk(url) if not _is_spared(urls.relative(entry.url, url), last_save_id)]
    # The pointer goes first, so that readers see the checkpoint whole or not at all.
    pointers = [file for file in files if urls.relative(file, url) in styles.POINTERS]
    store.delete(pointers)
    if (manifest_url := urls.join(url, MANIFEST)) in files:  # which marks a folder of stock files as ours until the end
        files.append(files.pop(files.index(manifest_url)))
        with suppress(CorruptCheckpointError):
            manifest = Manifest.read(store, url)
            store.delete([urls.join(url, name) for name in (manifest.last if manifest else ())])
    links = [entry.url for entry in store.children(url) if entry.is_folder and store.is_link(entry.url)]
    store.delete([*links, *(file for file in files if file not in pointers)])
    store.prune(url)


def _is_spared(name: str, last_save_id: str | None) -> bool:
    match = styles.SAVE_ID.search(name)
    if not (match and last_save_id):
        return False
    run, number = last_save_id.split("-")
    # Other ranks may still be waiting to hear of a failure.
    return match.group(1) == run and (int(match.group(2)) > int(number) or urls.name(name) == FAILED)


def link(store: Store, source: str, url: str) -> None:
    """Make `url` show the checkpoint at `source`: a symbolic link where there are any, and a copy elsewhere."""
    if not store.symlink(source, url):
        copy(store, source, url)


def keep_aside(store: Store, url: str, save_id: str) -> str | None:
    """Copy a checkpoint at `url`, unless it is the save `save_id`, to a free name. Returns that name."""
    found = catalog.examine(store, url)
    if found is None or found.state != "committed" or (found.stamp and found.stamp.save_id == save_id):
        return None
    stem, suffix = posixpath.splitext(url)
    names = (f"{stem}-v{version}{suffix}" for version in itertools.count(1))
    free = next(name for name in names if not (store.stat(name) or store.children(name)))
    copy(store, url, free)
    return free


def copy(store: Store, source: str, url: str) -> None:
    if store.stat(source):
        _copy_files(store, urls.parent(url), {source: url})
        return
    for style in styles.STYLES.values():
        name = style.current_folder(store, source)
        if name is not None and (manifest := Manifest.read(store, urls.descend(source, name))):
            _copy_sharded(store, source, name, manifest, url)
            return
    raise NotFoundError(f"Checkpoint file not found: {source}")


def _copy_files(store: Store, home: str, targets: dict[str, str]) -> None:
    heartbeat, failed = Heartbeat(store, home, uuid.uuid4().hex, list(targets.values())), True
    try:
        for source, target in targets.items():
            copy_file(store, source, target)
        failed = False
    finally:
        heartbeat.stop(may_have_litter=failed)


def _copy_sharded(store: Store, source: str, name: str, manifest: Manifest, url: str) -> None:
    style, save_id, folder = styles.STYLES[manifest.style], manifest.stamp.save_id, urls.descend(source, name)
    target = styles.fresh_folder(manifest.tag, save_id) if name in (manifest.tag, "") else name
    _copy_files(store, url, {urls.join(folder, file): urls.join(url, target, file) for file in manifest.files})
    scripts = [] if style.in_place else [entry.url for entry in store.children(source) if entry.url.endswith(".py")]
    root_files = {urls.name(script): store.get(script) or b"" for script in scripts}
    content = style.moved_pointer(style.read_pointer(store, source) or b"", target)
    if style.in_place:
        in_place.take_claim(store, url, save_id)
    previous = pointer.publish(store, url, target, manifest, root_files, content)
    if style.in_place:
        in_place.move_in(store, url, target, manifest, save_id)
        store.delete([styles.claim_on(url, manifest.tag)])
        store.prune(urls.join(url, urls.BOOKKEEPING))
    pointer.retire(store, url, target, manifest, previous)

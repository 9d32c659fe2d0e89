"""The one write that makes a sharded checkpoint's files current.

Atomicity has its home here. A save writes into a folder that no committed checkpoint uses. The
format's own pointer (DeepSpeed's `latest`, DCP's `.metadata`) is a single small file, so replacing
it moves every reader, stock or ours, from one whole folder to another.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from ..errors import CheckpointError, CorruptCheckpointError, StoreError
from ..format.manifest import MANIFEST, Manifest
from ..format.styles import LIGHTNING_TAG, PLACEHOLDER, SET_ASIDE, STYLES, Style, is_stamped, tag_of
from ..storage import urls
from ..storage.base import Store
from ..storage.copying import copy_file
from ..storage.retry import Retry


def publish(
    store: Store, url: str, folder_name: str, manifest: Manifest, root_files: Mapping[str, bytes], pointer: bytes | None
) -> str | None:
    """Commit `folder_name`, whose files are all stored. Returns the folder that was current until now."""
    folder, style = urls.descend(url, folder_name), STYLES[manifest.style]
    if not manifest.files:
        raise StoreError(f"no rank gave it a file, and an empty checkpoint must not replace {url}.")
    previous = None
    with suppress(CorruptCheckpointError):
        previous = style.current_folder(store, url)
    store.put(urls.join(folder, MANIFEST), manifest.encode())
    for name, data in root_files.items():
        store.put(urls.join(folder if style.in_place else url, name), data)
    _keep_tag_folder(store, url, folder_name, manifest)
    copies = sorted(manifest.files.keys() & style.beside_pointer)
    if previous is None:
        _copy_beside_pointer(store, url, folder_name, copies)
    if pointer is not None:
        with _without_copies(store, url, style, previous, [] if previous is None else copies):
            _move_pointer(store, urls.join(url, style.pointer), pointer, folder)
    if previous is not None:
        _copy_beside_pointer(store, url, folder_name, copies)
    return previous


def _copy_beside_pointer(store: Store, url: str, folder_name: str, names: list[str]) -> None:
    for name in names:
        source = urls.join(url, folder_name, name) if folder_name else urls.join(url, name + SET_ASIDE)
        copy_file(store, source, urls.join(url, name))


@contextmanager
def _without_copies(store: Store, url: str, style: Style, previous: str | None, names: list[str]) -> Iterator[None]:
    """Two files cannot change at once. A stock reader that finds one missing stops, where it would mix two saves."""
    for name in names:
        file = urls.join(url, name)
        if previous == "" and store.stat(file):  # of a stock checkpoint, so there is no other copy
            copy_file(store, file, file + SET_ASIDE)
        store.delete([file])
    try:
        yield
    except CheckpointError:
        brief = store.with_retry(Retry(5))
        with suppress(CheckpointError):
            if names and (current := style.current_folder(brief, url)) is not None:
                _copy_beside_pointer(brief, url, current, names)
        raise


def _move_pointer(store: Store, url: str, content: bytes, folder: str) -> None:
    once = store.with_retry(Retry(0, passes_on=True))

    def move() -> None:
        # Between two tries another job may have replaced this save and begun to delete it.
        if once.stat(urls.join(folder, MANIFEST)) is None:
            raise StoreError(f"another job replaced {folder} during its commit.")
        once.put(url, content)

    store.retry(move)


def retire(store: Store, url: str, folder_name: str, manifest: Manifest, previous: str | None) -> None:
    """Delete what the committed `folder_name` has replaced: earlier saves under its tag, and itself once moved in."""
    run, style = manifest.stamp.save_id.partition("-")[0], STYLES[manifest.style]
    _link_tag(store, url, folder_name, manifest)
    entries, copies = store.children(url), manifest.files.keys() & style.beside_pointer
    # They are missing where an uploader has died just after it moved the pointer.
    _copy_beside_pointer(store, url, folder_name, sorted(copies - {urls.name(entry.url) for entry in entries}))
    for entry in entries:
        name = urls.name(entry.url)
        if not entry.is_folder:
            is_stock_shard = previous == "" and not (style.in_place or is_stamped(name))
            if is_stock_shard or name in {copy + SET_ASIDE for copy in copies}:
                store.delete([entry.url])
            continue
        if tag_of(name) != manifest.tag or store.is_link(entry.url) or (name == folder_name and not style.in_place):
            continue
        # A folder that never was current may be another job's, about to be.
        if name in (previous, folder_name) or _is_earlier_save_of(store, entry.url, run, manifest.stamp.taken):
            store.delete([urls.join(entry.url, MANIFEST)])
            store.delete([file.url for file in store.walk(entry.url) if urls.name(file.url) != PLACEHOLDER])
            store.prune(entry.url)
    _link_tag(store, url, folder_name, manifest)


def _link_tag(store: Store, url: str, folder_name: str, manifest: Manifest) -> None:
    """Scripts open `<tag>/<file>` by name. Where there are links, that leads to the current folder."""
    tag = urls.join(url, manifest.tag)
    if not (store.can_link and STYLES[manifest.style].has_tags) or folder_name == manifest.tag:
        return
    placeholder = urls.join(tag, PLACEHOLDER)
    if not store.is_link(tag):
        if any(entry.url != placeholder for entry in store.children(tag)):
            return
        store.delete([placeholder])
        store.prune(tag)
    if not store.symlink(urls.join(url, folder_name), tag):
        _keep_tag_folder(store, url, folder_name, manifest)


def _keep_tag_folder(store: Store, url: str, folder_name: str, manifest: Manifest) -> None:
    """Stock Lightning loads only where a folder of its tag's name exists."""
    if manifest.tag == LIGHTNING_TAG != folder_name and not store.is_link(urls.join(url, LIGHTNING_TAG)):
        store.put(urls.join(url, LIGHTNING_TAG, PLACEHOLDER), b"The file `latest` names the current folder.\n")


def _is_earlier_save_of(store: Store, folder: str, run: str, taken: float) -> bool:
    with suppress(CorruptCheckpointError):
        if other := Manifest.read(store, folder):
            return other.stamp.save_id.startswith(f"{run}-") and other.stamp.taken < taken
    return False

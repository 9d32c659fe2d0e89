"""Where a sharded checkpoint's files lie, and the one write that makes them current.

Atomicity has its home here. A save writes into a folder that no committed checkpoint uses. The
format's own pointer (DeepSpeed's `latest`, DCP's `.metadata`) is a single small file, so replacing
it moves every reader, stock or ours, from one whole folder to another.
"""

import re
from collections.abc import Mapping
from contextlib import suppress

from ..errors import CorruptCheckpointError, StoreError
from ..storage import urls
from ..storage.base import Store
from ..storage.copying import copy_file
from ..storage.retry import Retry
from .manifest import MANIFEST, Manifest

LATEST = "latest"
DCP_METADATA = ".metadata"
DCP_EXTRAS = "meta.pt"
POINTERS = {"deepspeed": LATEST, "dcp": DCP_METADATA}
LIGHTNING_TAG = "checkpoint"
DCP_TAG = "shards"
PLACEHOLDER = "see_latest.txt"

SAVE_ID = re.compile(r"([0-9a-f]{12})-(\d+)")


def fresh_folder(tag: str, save_id: str) -> str:
    return f"{tag}-{save_id}"


def tag_of(folder_name: str) -> str:
    return re.sub(f"-{SAVE_ID.pattern}$", "", folder_name)


def current_folder(store: Store, url: str, style: str) -> str | None:
    """The name of the folder that the pointer selects; "" for stock DCP, which has none; None without a pointer."""
    pointer = urls.join(url, POINTERS[style])
    data = store.get(pointer, limit=4096 if style == "deepspeed" else 1 << 30)
    if data is None:
        return None
    if style == "dcp":
        # Searching the bytes spares unpickling them.
        match = re.search(f"({DCP_TAG}-{SAVE_ID.pattern})/".encode(), data)
        return match.group(1).decode() if match else ""
    name = data.decode(errors="replace").strip()
    if not urls.is_safe_name(name):
        raise CorruptCheckpointError(f"{pointer} does not name a folder inside {url}: {name[:80]!r}.")
    return name


def publish(
    store: Store, url: str, folder_name: str, manifest: Manifest, root_files: Mapping[str, bytes], pointer: bytes | None
) -> str | None:
    """Commit `folder_name`, whose files are all stored. Returns the folder that was current until now."""
    folder = urls.join(url, folder_name)
    previous = None
    with suppress(CorruptCheckpointError):
        previous = current_folder(store, url, manifest.style)
    store.put(urls.join(folder, MANIFEST), manifest.encode())
    for name, data in root_files.items():
        store.put(urls.join(url, name), data)
    if manifest.tag == LIGHTNING_TAG != folder_name:
        # Stock Lightning loads only where a folder of this name exists.
        store.put(urls.join(url, LIGHTNING_TAG, PLACEHOLDER), b"The file `latest` names the current folder.\n")
    if DCP_EXTRAS in manifest.files:
        copy_file(store, urls.join(folder, DCP_EXTRAS), urls.join(url, DCP_EXTRAS))
    if pointer is not None:
        _move_pointer(store, urls.join(url, POINTERS[manifest.style]), pointer, folder)
    return previous


def _move_pointer(store: Store, url: str, content: bytes, folder: str) -> None:
    once = store.with_retry(Retry(0, passes_on=True))

    def move() -> None:
        # Between two tries another job may have replaced this save and begun to delete it.
        if once.stat(urls.join(folder, MANIFEST)) is None:
            raise StoreError(f"another job replaced {folder} during its commit.")
        once.put(url, content)

    store.retry(move)


def retire(store: Store, url: str, folder_name: str, manifest: Manifest, previous: str | None) -> None:
    """Delete what the committed `folder_name` has replaced: earlier saves under the same tag."""
    run = manifest.stamp.save_id.partition("-")[0]
    for entry in store.children(url):
        name = urls.name(entry.url)
        if not entry.is_folder:
            if previous == "" and name.endswith(".distcp"):
                store.delete([entry.url])
            continue
        is_rival = name != folder_name and tag_of(name) == manifest.tag
        # A folder that never was current may be another job's, about to be.
        if is_rival and (name == previous or _is_earlier_save_of(store, entry.url, run, manifest.stamp.taken)):
            store.delete([urls.join(entry.url, MANIFEST)])
            store.delete([file.url for file in store.walk(entry.url) if urls.name(file.url) != PLACEHOLDER])
            store.prune(entry.url)


def _is_earlier_save_of(store: Store, folder: str, run: str, taken: float) -> bool:
    with suppress(CorruptCheckpointError):
        if other := Manifest.read(store, folder):
            return other.stamp.save_id.startswith(f"{run}-") and other.stamp.taken < taken
    return False

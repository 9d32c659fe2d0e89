"""Keep a folder's files directly in it, under their own names, without ever mixing two saves.

The first save to a folder writes there at once. Any other writes to a subfolder and commits that, and then its files
are copied to their places. Until that is done, our readers follow the pointer to the subfolder, and stock readers stop
at a missing file. Only the save that the folder's claim names may touch the places.
"""

from contextlib import suppress

from ..errors import CheckpointError, CorruptCheckpointError, StoreError
from ..format.manifest import MANIFEST, Manifest
from ..format.styles import FOLDER, FOLDER_TAG, claim_on
from ..storage import urls
from ..storage.base import Store
from ..storage.copying import copy_file
from ..storage.heartbeat import Heartbeat


def holds_claim(store: Store, url: str, save_id: str) -> bool:
    return store.get(claim_on(url, FOLDER_TAG)) == save_id.encode()


def require_claim(store: Store, url: str, save_id: str) -> None:
    if not holds_claim(store, url, save_id):
        raise StoreError(f"another save has taken {url} over.")


def take_claim(store: Store, url: str, save_id: str) -> None:
    """A save that is still writing in place stops before its next file."""
    store.put(claim_on(url, FOLDER_TAG), save_id.encode())


def move_in(store: Store, url: str, subfolder: str, manifest: Manifest, save_id: str) -> None:
    """Copy the committed `subfolder` to its place. It can be repeated, and leaves the subfolder to `retire`."""
    names = [*(name for name in manifest.files if name not in manifest.last), MANIFEST, *manifest.last]
    old = manifest
    with suppress(CorruptCheckpointError):
        old = Manifest.read(store, url) or manifest
    heartbeat, failed = None, True
    try:
        require_claim(store, url, save_id)
        heartbeat = Heartbeat(store, url, f"{save_id}.move", [urls.join(url, name) for name in names])
        for stale in ({*old.last, *manifest.last}, old.files.keys() | manifest.files.keys()):
            store.delete([urls.join(url, name) for name in sorted(stale)])
        for emptied in {name.partition("/")[0] for name in old.files if "/" in name}:
            store.prune(urls.join(url, emptied))
        for name in names:
            copy_file(store, urls.join(url, subfolder, name), urls.join(url, name))
            require_claim(store, url, save_id)
        store.put(urls.join(url, FOLDER.pointer), FOLDER.pointer_to("", []))
        failed = False
    except CheckpointError as error:
        raise StoreError(
            f"its files are whole in {urls.join(url, subfolder)}, where this package finds them, but could not be "
            f"moved up for other programs: {error}"
        ) from None
    finally:
        if heartbeat:
            heartbeat.stop(may_have_litter=failed)

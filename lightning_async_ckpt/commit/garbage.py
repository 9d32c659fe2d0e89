"""Find what dead saves have left in a store. Only what provably came from this package counts."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass

from ..errors import CorruptCheckpointError, NotFoundError
from ..format import catalog, styles
from ..format.directory import read_directory
from ..format.manifest import MANIFEST, Manifest
from ..storage import heartbeat, urls
from ..storage.base import Entry, Store, Unfinished
from .patience import follower_patience
from .receipts import FAILED, RECEIPT, Receipt

LEAST_AGE = 6 * heartbeat.PERIOD


@dataclass(frozen=True, slots=True)
class Leftover:
    url: str
    reason: str
    size: int = 0
    upload: Unfinished | None = None


def find(store: Store, folder: str, age: float, now: float, files: list[Entry] | None = None) -> list[Leftover]:
    """In an order that is safe to delete in: what proves that a leftover is ours comes after it.

    `files` is `store.walk(folder)`, if the caller has it.
    """
    files = store.walk(folder) if files is None else files
    return list(_Search(store, folder, files, now - max(age, LEAST_AGE), now).leftovers())


def delete(store: Store, leftovers: list[Leftover]) -> None:
    for leftover in leftovers:
        if leftover.upload:
            store.abort(leftover.upload)
        else:
            store.delete([leftover.url])
    for folder in {urls.parent(leftover.url) for leftover in leftovers if leftover.reason in _SHARDED}:
        store.prune(folder)


_UNCOMMITTED, _REPLACED, _NOTES = _SHARDED = "shard of a failed save", "shard of a replaced save", "note of a dead save"


class _Search:
    def __init__(self, store: Store, folder: str, files: list[Entry], cutoff: float, now: float) -> None:
        self._store, self._folder, self._files, self._cutoff, self._now = store, folder, files, cutoff, now
        markers = [file for file in self._files if heartbeat.is_marker(file.url)]
        self._targets = {marker: heartbeat.read_targets(store, marker.url) for marker in markers}
        live = [marker for marker in markers if not self._is_old(marker)]
        self._busy_folders = {urls.parent(marker.url) for marker in live}
        self._busy_files = {url for marker in live for url in self._targets[marker]}

    def _is_old(self, file: Entry) -> bool:
        return 0 < file.modified <= self._cutoff  # 0 where the store tells no time

    def leftovers(self) -> Iterator[Leftover]:
        for root, files in self._sharded_checkpoints().items():
            found = list(self._of_sharded(root, files)) if root not in self._busy_folders else []
            if all(self._is_old(file) and not self._is_awaited(file) for file, _ in found):
                yield from (Leftover(file.url, reason, file.size) for file, reason in found)
        beside_running = self._busy_folders | set(map(urls.parent, self._busy_files))
        for file in self._files:
            if urls.is_temporary(file.url) and self._is_old(file) and urls.parent(file.url) not in beside_running:
                yield Leftover(file.url, "temporary file", file.size)
        for marker, targets in self._targets.items():
            if self._is_old(marker) and not self._busy_files.intersection(targets):
                yield from self._of_marker(marker, targets)

    def _of_marker(self, marker: Entry, targets: list[str]) -> Iterator[Leftover]:
        for url in targets:
            for upload in self._store.unfinished(url):
                # One that began after our process had died is another program's.
                if upload.started <= marker.modified + 2 * heartbeat.PERIOD:
                    yield Leftover(url, "abandoned upload", upload=upload)
        yield Leftover(marker.url, "marker of a dead upload", marker.size)

    def _sharded_checkpoints(self) -> dict[str, list[Entry]]:
        roots = set()
        for file in self._files:
            folder = urls.parent(file.url)
            if f"/{urls.BOOKKEEPING}/" in file.url:
                roots.add(file.url.rpartition(f"/{urls.BOOKKEEPING}/")[0])
            elif urls.name(file.url) == styles.FOLDER.pointer:
                roots.add(folder)
            elif urls.name(file.url) == MANIFEST or styles.tag_of(folder) != folder:
                roots.add(urls.parent(folder))
        # Where the search starts inside a checkpoint, it has not seen whether a save is running there.
        roots = {root for root in roots if urls.is_inside(root + "/", self._folder)}
        files: dict[str, list[Entry]] = defaultdict(list)
        for file in self._files:
            root = urls.parent(file.url)
            while root not in roots and urls.is_inside(root, self._folder) and root != "/":
                root = urls.parent(root)
            if root in roots and not urls.is_temporary(file.url):
                files[root].append(file)
        return files

    def _is_awaited(self, file: Entry) -> bool:
        """Whether a rank may still be watching this receipt. It would take its removal for a commit."""
        if not (f"/{urls.BOOKKEEPING}/" in file.url and urls.name(file.url).startswith(RECEIPT)):
            return False
        data = self._store.get(file.url)
        if data is None or self._store.stat(urls.join(urls.parent(file.url), FAILED)):
            return False
        with suppress(KeyError, TypeError, ValueError):
            return self._now < file.modified + follower_patience(Receipt.decode(data).patience) + LEAST_AGE
        return False

    def _of_sharded(self, root: str, files: list[Entry]) -> Iterator[tuple[Entry, str]]:
        folders: dict[str, list[Entry]] = defaultdict(list)  # the files directly in `root` are under ""
        for file in files:
            name, is_below, _ = urls.relative(file.url, root).partition("/")
            folders[name if is_below else ""].append(file)
        notes, direct = folders.pop(urls.BOOKKEEPING, []), folders.pop("", [])
        staged = [name for name in folders if styles.tag_of(name) == styles.FOLDER_TAG != name]
        marks = {urls.join(root, styles.FOLDER.pointer), styles.claim_on(root, styles.FOLDER_TAG)}
        try:
            if staged or any(file.url in marks for file in files):
                found = list(self._of_stock_files(root, folders, staged, direct, notes))
            else:
                found = list(self._of_shards(root, folders, notes))
        except CorruptCheckpointError:
            return  # which folder is the good one is then for a person to say
        yield from found
        yield from ((note, _NOTES) for note in notes)

    def _of_stock_files(
        self, root: str, folders: dict[str, list[Entry]], staged: list[str], direct: list[Entry], notes: list[Entry]
    ) -> Iterator[tuple[Entry, str]]:
        current = styles.FOLDER.current_folder(self._store, root)
        yield from ((file, _UNCOMMITTED) for name in staged if name != current for file in folders[name])
        if current is None and catalog.was_begun_in_place(self._store, root, notes):
            markers = [file for file in direct if heartbeat.is_marker(file.url)]
            rest = [*direct, *(file for name in folders.keys() - staged for file in folders[name])]
            rest = [file for file in rest if not urls.relative(file.url, root).startswith(urls.BOOKKEEPING)]
            # The folder was empty when that save began. If anything was written after its end, another program's is.
            ended = max(file.modified for file in (*notes, *markers)) + 2 * heartbeat.PERIOD
            if all(file.modified <= ended for file in rest):
                yield from ((file, _UNCOMMITTED) for file in rest)

    def _of_shards(self, root: str, folders: dict[str, list[Entry]], notes: list[Entry]) -> Iterator[tuple[Entry, str]]:
        current = {style.current_folder(self._store, root) for style in styles.STYLES.values()}
        manifests = {name: Manifest.read(self._store, urls.join(root, name)) for name in folders}
        in_use = [manifest for name, manifest in manifests.items() if manifest and name in current]
        unsettled = {urls.name(urls.parent(note.url)) for note in notes}
        for name in sorted(folders.keys() - current):
            if manifest := manifests[name]:
                if any(new.tag == manifest.tag and new.stamp.taken > manifest.stamp.taken for new in in_use):
                    listed = {urls.join(root, name, file) for file in (MANIFEST, *manifest.files)}
                    yield from ((file, _REPLACED) for file in folders[name] if file.url in listed)
                continue
            is_dead = styles.tag_of(name) != name or any(new.tag == name for new in in_use)
            for file in folders[name]:
                save_id = self._save_id(file, name)
                if save_id and (is_dead or save_id in unsettled):
                    yield file, _UNCOMMITTED

    def _save_id(self, file: Entry, folder_name: str) -> str | None:
        """The sharded save that wrote `file`, if one did."""
        if not styles.is_stamped(file.url):
            return (
                folder_name.removeprefix(f"{styles.DCP_TAG}-") if styles.tag_of(folder_name) == styles.DCP_TAG else None
            )
        with suppress(CorruptCheckpointError, NotFoundError), closing(self._store.open(file.url)) as reader:
            stamp = read_directory(reader).stamp
            if stamp and styles.SAVE_ID.fullmatch(stamp.save_id):
                return stamp.save_id
        return None

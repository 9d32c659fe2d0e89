"""What a store holds: which paths are checkpoints, of what kind, and whether they look whole."""

import math
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Literal

from ..errors import CorruptCheckpointError, NoCheckpointError, NotFoundError
from ..storage import urls
from ..storage.base import Entry, Store
from . import styles
from .directory import is_legacy_pickle, read_directory
from .manifest import MANIFEST, Manifest
from .stamp import Order, Stamp

SUFFIXES = (".ckpt", ".pt", ".pth")
CONTINUOUS = re.compile(r"continuous-(\d+)(?:-v\d+)?\.ckpt")
SAME_SAVE: Order = (math.inf,)
_AT_ONCE = 16


@dataclass(frozen=True, slots=True)
class Checkpoint:
    url: str
    kind: str  # "file", the name of a style, or "sharded" until a pointer tells which
    state: Literal["committed", "uncommitted", "corrupt"]
    size: int
    modified: float
    stamp: Stamp | None = None  # None if another program wrote it
    problem: str | None = None
    folder: str | None = None  # the URL of a sharded checkpoint's current files
    manifest: Manifest | None = None
    files: list[Entry] = field(default_factory=list)

    @property
    def taken(self) -> float:
        return self.stamp.taken if self.stamp else self.modified

    @property
    def has_tags(self) -> bool:
        return self.kind in styles.STYLES and styles.STYLES[self.kind].has_tags

    def require_whole(self) -> "Checkpoint":
        if self.state != "committed":
            raise CorruptCheckpointError(self.problem or "")
        return self


def examine(store: Store, url: str) -> Checkpoint | None:
    """Look at tables of contents and sizes, not at checksums. None if `url` is no checkpoint."""
    if entry := store.stat(url):
        return _examine_file(store, entry)
    return _examine_sharded(store, url, store.children(url))


def _examine_sharded(store: Store, url: str, listing: list[Entry]) -> Checkpoint | None:
    children = {urls.name(child.url): child for child in listing}
    # A folder of stock files has its manifest before it gets the `latest` that may be among them.
    is_unfinished = styles.FOLDER.pointer not in children and MANIFEST in children and _is_of_stock_files(store, url)
    for style in () if is_unfinished else styles.STYLES.values():
        if (pointer := children.get(style.pointer)) and not pointer.is_folder:
            found = Checkpoint(url, style.name, "committed", 0, pointer.modified)
            try:
                return examine_folder(store, found, style.current_folder(store, url) or "")
            except CorruptCheckpointError as error:
                return replace(found, state="corrupt", problem=str(error))
    if not (is_unfinished or urls.BOOKKEEPING in children):
        return None
    files = store.walk(url)
    if not is_unfinished and _is_stock_under_overwrite(store, url, files):
        return None
    size, modified = sum(file.size for file in files), max((file.modified for file in files), default=0.0)
    problem = f"{url} was never committed: its save is still running, or it failed."
    return Checkpoint(url, "sharded", "uncommitted", size, modified, problem=problem)


def _is_of_stock_files(store: Store, url: str) -> bool:
    with suppress(CorruptCheckpointError):
        return bool((manifest := Manifest.read(store, url)) and manifest.style == styles.FOLDER.name)
    return True


def _is_stock_under_overwrite(store: Store, url: str, files: list[Entry]) -> bool:
    """Another program's folder stays what it is until a save of ours, which writes in a subfolder, commits."""
    is_claimed = any(file.url == styles.claim_on(url, styles.FOLDER_TAG) for file in files)
    own = (urls.name(file.url) for file in files if urls.parent(file.url) == url)
    has_files = any(not name.startswith(urls.BOOKKEEPING) for name in own)
    return is_claimed and has_files and not was_begun_in_place(store, url, files)


def was_begun_in_place(store: Store, url: str, files: list[Entry]) -> bool:
    """Whether a save that has not committed found `url` empty, and began to write directly in it."""
    notes = (file.url for file in files if urls.is_inside(file.url, urls.join(url, urls.BOOKKEEPING)))
    return any(urls.name(note) == styles.DECISION and store.get(note) == styles.HERE.encode() for note in notes)


def _examine_file(store: Store, entry: Entry) -> Checkpoint | None:
    found = Checkpoint(entry.url, "file", "committed", entry.size, entry.modified, files=[entry])
    try:
        with closing(store.open(entry.url)) as reader:
            try:
                return replace(found, stamp=read_directory(reader).stamp)
            except CorruptCheckpointError as error:
                return found if is_legacy_pickle(reader) else replace(found, state="corrupt", problem=str(error))
    except NotFoundError:
        return None


def examine_folder(store: Store, found: Checkpoint, name: str) -> Checkpoint:
    """Complete `found` from one of its folders. Raises CorruptCheckpointError."""
    folder = urls.descend(found.url, name)
    manifest = Manifest.read(store, folder)
    files = store.walk(folder)
    if manifest:
        manifest.check_present(folder, files)
        if manifest.style == styles.FOLDER.name:  # whole checkpoints may lie in it too
            files = [file for file in files if urls.relative(file.url, folder) in manifest.files]
    elif styles.tag_of(name) != name or found.kind == styles.FOLDER.name:
        raise CorruptCheckpointError(f"{folder} has lost its manifest.")
    elif not any(file.url.endswith((".pt", ".distcp")) for file in files):
        raise CorruptCheckpointError(f"{folder}, which its pointer names, holds no checkpoint files.")
    size, stamp = sum(file.size for file in files), manifest.stamp if manifest else None
    return replace(found, size=size, stamp=stamp, folder=folder, manifest=manifest, files=files)


def subfolder(found: Checkpoint, name: str, kind: str) -> Checkpoint:
    """The shards in a folder of stock files, as a checkpoint of their own style."""
    folder = urls.join(found.folder or found.url, name)
    files = [file for file in found.files if urls.is_inside(file.url, folder)]
    if not files:
        raise NoCheckpointError(f"{found.url} has no {name}.")
    size = sum(file.size for file in files)
    return replace(found, url=folder, kind=kind, size=size, folder=folder, manifest=None, files=files)


def extras_of(found: Checkpoint) -> str:
    """The `meta.pt` that surely belongs to these shards, also after a crash in an overwrite."""
    assert found.folder
    file, present = urls.join(found.folder, styles.DCP_EXTRAS), {entry.url for entry in found.files}
    return file + styles.SET_ASIDE if file not in present and file + styles.SET_ASIDE in present else file


def order_at(store: Store, url: str, unless: str) -> Order:
    """How new the whole checkpoint at `url` is: least if there is none, and SAME_SAVE if it is the save `unless`."""
    found = examine(store, url)
    if found is None or found.state != "committed":
        return ()
    if found.stamp is None:
        return 0, 0, found.modified
    return SAME_SAVE if found.stamp.save_id == unless else found.stamp.order


def find_all(store: Store, url: str, at_once: int = _AT_ONCE) -> Iterator[Checkpoint]:
    """The checkpoint at `url`, or all below it."""
    # The listing comes first: a policy for `folder/*` forbids asking whether `folder` is a file.
    listing = store.children(url)
    if found := _examine_sharded(store, url, listing) if listing else examine(store, url):
        yield from _with_other_tags(store, found)
        # A run's folder may hold the final model as well as the checkpoints.
        for entry in listing if found.kind in (styles.FOLDER.name, "sharded") else ():
            if entry.is_folder and store.stat(urls.join(entry.url, styles.FOLDER.pointer)):
                yield from find_all(store, entry.url, at_once)
        return

    def below(entry: Entry) -> list[Checkpoint | None]:
        if entry.is_folder:
            return list(find_all(store, entry.url, at_once=max(1, at_once // len(folders))))
        return [_examine_file(store, entry)] if entry.url.endswith(SUFFIXES) else []

    listing = [entry for entry in listing if not urls.name(entry.url).startswith(urls.BOOKKEEPING)]
    folders = [entry for entry in listing if entry.is_folder]
    with ThreadPoolExecutor(at_once) as pool:
        yield from filter(None, chain.from_iterable(pool.map(below, listing)))


def newest_first(store: Store, folder: str, suffix: str, depth: int = 0) -> list[Entry]:
    """What may be checkpoints, to `depth` levels below `folder`, by the time of their commits. It only lists."""
    entries = store.children(folder)
    if any(entry.is_folder and (depth or entry.url.endswith(suffix)) for entry in entries):
        entries = store.walk(folder) + [entry for entry in entries if entry.is_folder and store.is_link(entry.url)]
    commits = (
        replace(entry, url=urls.parent(entry.url)) if urls.name(entry.url) in styles.POINTERS else entry
        for entry in entries
    )
    found = {
        entry.url: entry
        for entry in commits
        if entry.url.endswith(suffix)
        and urls.is_inside(entry.url, folder)
        and urls.relative(entry.url, folder).count("/") <= depth
    }
    return sorted(found.values(), key=lambda entry: (entry.modified, len(entry.url), entry.url), reverse=True)


def _with_other_tags(store: Store, found: Checkpoint) -> Iterator[Checkpoint]:
    """`found`, and the DeepSpeed checkpoints that were committed beside it under other tags."""
    yield found
    if not found.has_tags or found.folder is None:
        return
    for entry in store.children(found.url):
        name = urls.name(entry.url)
        is_other = entry.is_folder and styles.tag_of(name) != styles.tag_of(urls.name(found.folder))
        if is_other and store.stat(urls.join(entry.url, MANIFEST)):
            try:
                yield examine_folder(store, found, name)
            except CorruptCheckpointError as error:
                yield Checkpoint(found.url, found.kind, "corrupt", 0, 0.0, problem=str(error), folder=entry.url)


def find_deepspeed(store: Store, url: str, tag: str | None) -> Checkpoint:
    """The whole DeepSpeed checkpoint that `latest` names, or the newest one saved under `tag`."""
    unopened = Checkpoint(url, styles.DEEPSPEED.name, "committed", 0, 0.0)
    listing = store.children(url)
    holds_stock_files = any(urls.name(entry.url) in (styles.FOLDER.pointer, MANIFEST) for entry in listing)
    found = _examine_sharded(store, url, listing) if tag is None or holds_stock_files else None
    if found and holds_stock_files:
        shards = tag or styles.DEEPSPEED.current_folder(store, found.require_whole().folder or url)
        return subfolder(found.require_whole(), shards or "DeepSpeed shards", styles.DEEPSPEED.name)
    if tag is None:
        if found and found.has_tags:
            return found.require_whole()
        universal = store.get(urls.join(url, "latest_universal"), limit=4096)
        if universal and urls.is_safe_name(name := universal.decode(errors="replace").strip()):
            return examine_folder(store, unopened, name)
        hint = found.problem if found and found.problem else "Name the folder that holds the file `latest`."
        raise NoCheckpointError(f"There is no DeepSpeed checkpoint at {url}. {hint}")
    names = [urls.name(entry.url) for entry in listing if entry.is_folder]
    ours = [name for name in names if tag in (name, styles.tag_of(name)) and Manifest.read(store, urls.join(url, name))]
    # A folder without a manifest is stock DeepSpeed's, unless a save of ours has claimed it.
    if not ours and (tag not in names or store.stat(styles.claim_on(url, tag))):
        raise NoCheckpointError(f"There is no committed DeepSpeed checkpoint with the tag {tag!r} at {url}.")
    return max((examine_folder(store, unopened, name) for name in ours or [tag]), key=lambda found: found.taken)

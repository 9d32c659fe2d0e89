"""A store as it will be once it has caught up with the tiers. Every search and every load works on it unchanged."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from ..format.manifest import MANIFEST, Manifest
from ..format.styles import STYLES, fresh_folder
from ..storage import urls
from ..storage.base import SMALL_FILE, Entry, Features, Reader, Store, Upload
from ..storage.memory import MemoryReader
from ..storage.retry import Retry
from .survey import Held, TierSave

Open = Callable[[list[Held], str, str], Reader]
"""Given the copies of a part, a file's name in it, and the URL that it stands for."""


@dataclass(slots=True)
class TierView:
    files: dict[str, tuple[Entry, Callable[[], Reader]]] = field(default_factory=dict)
    unreachable: list[str] = field(default_factory=list)  # folders that are listed from the tiers alone

    def add(self, save: TierSave, open_file: Open) -> None:
        """Over any older save at its path."""
        url, stamp, shard = save.first.url, save.first.stamp, save.first.shard

        def show(path: str, size: int, opener: Callable[[str], Reader]) -> None:
            self.files[path] = Entry(path, size, stamp.taken), partial(opener, path)

        folder = urls.join(url, fresh_folder(shard.tag, stamp.save_id)) if shard else url
        parts = [save.parts[rank] for rank in sorted(save.parts)]
        for copies in parts:
            for name, file in copies[0].entry.files.items():
                show(urls.join(folder, name) if name else url, file.size, partial(open_file, copies, name))
        if shard:
            entries, style = [copies[0].entry for copies in parts], STYLES[shard.style]
            files = {name: file for entry in entries for name, file in entry.files.items()}
            indexes = [entry.shard and entry.shard.index for entry in entries]
            last = style.last_files(shard.root_files, indexes)
            manifest = Manifest(stamp, shard.style, shard.tag, len(parts), files).closed_by(last)
            small = {urls.join(folder, name): data for name, data in (last | {MANIFEST: manifest.encode()}).items()}
            if shard.move_pointer:
                small[urls.join(url, style.pointer)] = style.pointer_to(urls.name(folder), indexes)
            for path, data in small.items():
                show(path, len(data), partial(MemoryReader, data=memoryview(data)))

    def over(self, store: Store) -> Store:
        return _ViewedStore(store, self) if self.files else store


class _ViewedStore(Store):
    def __init__(self, store: Store, view: TierView) -> None:
        self._store, self._files, self._view = store, view.files, view
        self.retry, self.can_link, self.can_copy = store.retry, store.can_link, store.can_copy

    def with_retry(self, retry: Retry) -> Store:
        return _ViewedStore(self._store.with_retry(retry), self._view)

    def _answers(self, url: str) -> bool:
        return not any(urls.is_within(url, folder) for folder in self._view.unreachable)

    def _below(self, folder: str) -> dict[str, Entry]:
        return {url: entry for url, (entry, _) in self._files.items() if urls.is_inside(url, folder)}

    def stat(self, url: str) -> Entry | None:
        if url in self._files:
            return self._files[url][0]
        return self._store.stat(url) if self._answers(url) and not self._below(url) else None

    def children(self, folder: str) -> list[Entry]:
        found = {entry.url: entry for entry in (self._store.children(folder) if self._answers(folder) else ())}
        for url, entry in self._below(folder).items():
            child = urls.join(folder, urls.relative(url, folder).partition("/")[0])
            found[child] = entry if child == url else Entry(child, 0, 0.0, is_folder=True)
        return list(found.values())

    def walk(self, folder: str) -> list[Entry]:
        stored = {entry.url: entry for entry in (self._store.walk(folder) if self._answers(folder) else ())}
        return list((stored | self._below(folder)).values())

    def open(self, url: str) -> Reader:
        return self._files[url][1]() if url in self._files else self._store.open(url)

    def get(self, url: str, limit: int = SMALL_FILE) -> bytes | None:
        return super().get(url, limit) if url in self._files else self._store.get(url, limit)

    def is_link(self, url: str) -> bool:
        return self._store.is_link(url)

    def home_of_probes(self, folder: str) -> str:
        return self._store.home_of_probes(folder)

    def check(self, folder: str) -> Features:
        return self._store.check(folder)

    def put(self, url: str, data: bytes) -> None:
        self._store.put(url, data)

    def create(self, url: str, data: bytes) -> None:
        self._store.create(url, data)

    def begin(self, url: str, parts: int, features: Features, copying: bool = False) -> Upload:
        return self._store.begin(url, parts, features, copying)

    def delete(self, urls: Sequence[str]) -> None:
        self._store.delete(urls)

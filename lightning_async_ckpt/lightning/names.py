"""Which checkpoint names are taken, known without asking the store on the training thread."""

from ..saver import Saver
from ..storage import urls


class Names:
    def __init__(self, saver: Saver) -> None:
        self._saver = saver
        self._depths: dict[str, int] = {}
        self._taken: set[str] = set()

    def survey(self, folder: str, depth: int) -> bool:
        """List `folder` and `depth` levels below it. Returns whether it holds anything."""
        self._depths[folder] = max(depth, self._depths.get(folder, 0))
        store, level, found = self._saver.store(folder), [folder], set()
        for _ in range(depth + 1):
            entries = [entry for parent in level for entry in store.children(parent)]
            found |= {entry.url for entry in entries if not urls.name(entry.url).startswith(urls.BOOKKEEPING)}
            level = [entry.url for entry in entries if entry.is_folder]
        self._taken |= found
        return bool(found)

    def add(self, url: str) -> None:
        self._taken.add(url)

    def discard(self, url: str) -> None:
        self._taken.discard(url)

    def __contains__(self, url: str) -> bool:
        if url in self._taken:
            return True
        for folder, depth in self._depths.items():
            if urls.is_inside(url, folder) and urls.relative(url, folder).count("/") <= depth:
                return False
        store = self._saver.store(url)  # a subclass names its files in a way of its own
        return bool(store.stat(url) or store.children(url))

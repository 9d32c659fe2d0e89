"""Which checkpoint names are taken, known without asking a remote store on the training thread."""

import threading
import time
import weakref
from contextlib import suppress

from lightning_async_ckpt.core.saver import Saver
from lightning_async_ckpt.errors import CheckpointError
from lightning_async_ckpt.storage import urls

_FRESH_SECONDS = 3.0
_PATIENCE_SECONDS = 0.25

_IN_PROCESS: "weakref.WeakSet[Names]" = weakref.WeakSet()


class Names:
    def __init__(self, saver: Saver) -> None:
        self._saver = saver
        self._depths: dict[str, int] = {}
        self._listed: set[str] = set()
        self._own: dict[str, bool] = {}  # written or removed by this run, which the store may not show yet
        self._listed_at, self._period = time.monotonic(), _FRESH_SECONDS
        self._lister: threading.Thread | None = None
        self._worth_waiting_until = 0.0
        _IN_PROCESS.add(self)

    def survey(self, folder: str, depth: int) -> bool:
        """List `folder` and `depth` levels below it. Returns whether it holds anything."""
        found = self._list(folder, depth)
        if urls.scheme(folder):
            self._depths[folder] = max(depth, self._depths.get(folder, 0))
            self._listed |= found
        return bool(found)

    def _list(self, folder: str, depth: int) -> set[str]:
        store, level, found = self._saver.store(folder), [folder], set()
        for _ in range(depth + 1):
            entries = [entry for parent in level for entry in store.children(parent)]
            found |= {entry.url for entry in entries if not urls.name(entry.url).startswith(urls.BOOKKEEPING)}
            level = [entry.url for entry in entries if entry.is_folder]
        return found

    def refresh(self) -> None:
        """In the background, and only now and then: another job may be saving in the same folder."""
        now = time.monotonic()
        if self._depths and not self._lister and now - self._listed_at > self._period:
            # After a long gap, a save right behind this call had better see the new list.
            self._worth_waiting_until = now + _PATIENCE_SECONDS * (now - self._listed_at > self._period + 1)
            self._lister = threading.Thread(target=self._list_again, daemon=True)
            self._lister.start()

    def _list_again(self) -> None:
        started = time.monotonic()
        with suppress(CheckpointError):  # a save will report an outage
            self._listed = {url for folder, depth in list(self._depths.items()) for url in self._list(folder, depth)}
        self._listed_at = time.monotonic()
        self._period, self._lister = max(_FRESH_SECONDS, 100 * min(self._listed_at - started, 1.0)), None

    def add(self, url: str) -> None:
        self._own[url] = True
        for other in list(_IN_PROCESS):  # runs at once in one process need not wait for a listing
            other._listed.add(url)

    def discard(self, url: str) -> None:
        self._own[url] = False
        for other in list(_IN_PROCESS):
            other._listed.discard(url)

    def is_own(self, url: str) -> bool:
        return url in self._own

    def __contains__(self, url: str) -> bool:
        if url in self._own:
            return self._own[url]
        for folder, depth in self._depths.items():
            if urls.is_inside(url, folder) and urls.relative(url, folder).count("/") <= depth:
                if lister := self._lister:
                    lister.join(max(0.0, self._worth_waiting_until - time.monotonic()))
                return url in self._listed
        store = self._saver.store(url)  # a local folder, or a subclass that names its files in a way of its own
        return bool(store.stat(url) or store.children(url))

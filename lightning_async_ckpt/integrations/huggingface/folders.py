"""Find, rotate and fetch folders of stock files."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from lightning_async_ckpt.checkpointer.saving.run import TrainingRun
from lightning_async_ckpt.core.saver import Saver
from lightning_async_ckpt.core.ticket import Ticket
from lightning_async_ckpt.distributed.nodes import node_scratch
from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.format import catalog
from lightning_async_ckpt.format.stamp import Stamp
from lightning_async_ckpt.restore.files import download_folder
from lightning_async_ckpt.settings import Place
from lightning_async_ckpt.storage import urls
from lightning_async_ckpt.storage.base import Store
from lightning_async_ckpt.storage.registry import as_url

_AT_ONCE = 16
_ZERO_RANK = re.compile(r"zero_pp_rank_(\d+)_")


class NumberedFolders:
    """A script's own checkpoints, such as `checkpoint-500`, on the rank that lists and removes them.

    One that another program wrote counts once it has `last_file`.
    """

    def __init__(self, run: TrainingRun, folder: str, prefix: str, last_file: str) -> None:
        self._run, self.folder, self._prefix, self._last_file = run, folder, prefix, last_file
        self.whole: dict[str, Stamp | None] = {}  # by URL, oldest first
        self.spared: set[str] = set()  # which neither count towards the limit, nor go
        self._pending: deque[tuple[Ticket, int | None, str | None]] = deque()
        self._best: str | None = None  # the newest best one that was committed

    def url(self, number: int) -> str:
        return urls.join(self.folder, f"{self._prefix}{number}")

    def number_of(self, url: str) -> int | None:
        match = re.fullmatch(rf"{re.escape(self._prefix)}(\d+)", urls.name(url))
        return int(match[1]) if match and urls.parent(url) == self.folder else None

    def survey(self) -> None:
        saver = self._run.saver
        with saver.waiting_for(f"the list of {self.folder}"), ThreadPoolExecutor(_AT_ONCE) as pool:
            store = saver.store(self.folder)
            named = [entry.url for entry in store.children(self.folder) if self.number_of(entry.url) is not None]
            found = [each for each in pool.map(partial(self._examine, store), named) if each]
        self.whole = {url: stamp for _, _, url, stamp in sorted(found, key=lambda each: each[:2])}

    def _examine(self, store: Store, url: str) -> tuple[float, int, str, Stamp | None] | None:
        found, number = catalog.examine(store, url), self.number_of(url) or 0
        if found and found.state != "committed":
            return None
        if found and found.stamp:
            return found.stamp.taken, number, url, found.stamp
        last = store.stat(urls.join(url, self._last_file))
        return (last.modified, number, url, None) if last else None

    def highest_first(self) -> list[str]:
        return sorted(self.whole, key=lambda url: self.number_of(url) or 0, reverse=True)

    def __contains__(self, url: str) -> bool:
        return url in self.whole or any(ticket.url == url for ticket, _, _ in self._pending)

    def follow(self, ticket: Ticket, limit: int | None, best: str | None = None) -> None:
        """Once the save has committed, the oldest folders beyond `limit` go, but never itself or the `best`."""
        self._pending.append((ticket, limit, best))
        ticket.callbacks.append(self._rotate)
        self._rotate()

    def _rotate(self, *_: Ticket) -> None:
        """In the order of the saves, though a later one may commit first."""
        while self._pending and self._pending[0][0].state != "pending":
            ticket, limit, best = self._pending.popleft()
            if ticket.state == "committed":
                self.whole.pop(ticket.url, None)
                self.whole[ticket.url] = None
                self.spared.discard(ticket.url)
                self._best = best if best in self.whole else self._best
                if limit and limit > 0:
                    self.keep(limit, {ticket.url, self._best})

    def keep(self, limit: int, staying: set[str | None]) -> None:
        staying = staying | {ticket.url for ticket, _, _ in self._pending}
        counted = [url for url in self.whole if url not in self.spared]
        for url in [url for url in counted if url not in staying][: max(0, len(counted) - limit)]:
            del self.whole[url]
            self._run.remove(url)


def place_in_run(saver: Saver, place: Place, output_dir: Place, folder: str) -> str | None:
    """The URL that a path in the script's `output_dir` stands for, if the run is kept in `folder`."""
    url, root = (saver.access.locate(as_url(each) or os.path.abspath(each)) for each in (place, output_dir))
    return urls.descend(folder, urls.relative(url, root)) if urls.is_within(url, root) else None


def exists(saver: Saver, url: str) -> bool:
    return bool(saver.store(url).children(url))


@contextmanager
def fetched(saver: Saver, ranks: Ranks, url: str, wanted: Callable[[str], bool] = lambda name: True) -> Iterator[Path]:
    """On every rank: a verified local copy of a folder, which the ranks of a node share.

    A ZeRO partition goes only to the node of its rank.
    """
    with node_scratch(ranks) as (folder, is_maker):
        elsewhere = []

        def is_mine(name: str) -> bool:
            if not (match := _ZERO_RANK.search(name)):
                return is_maker and wanted(name)
            elsewhere.append(name)
            return int(match[1]) % ranks.count == ranks.rank

        def download() -> None:
            with saver.waiting_for(f"{url} to load"):
                download_folder(saver.sources(url), url, str(folder), is_mine, link=True)

        ranks.together(download)
        for name in elsewhere if is_maker else ():  # DeepSpeed looks whether they are all there
            if not os.path.lexists(folder / name):
                (folder / name).touch()
        ranks.barrier()
        yield folder

"""The records of a run in its store. The job that has written the last one owns the run."""

import re
from dataclasses import dataclass

from ..errors import OvertakenError
from ..storage import urls
from ..storage.base import Entry, Store
from ..storage.registry import StoreSpec
from .record import Record

FOLDER = f"{urls.BOOKKEEPING}.attempts"
_NAME = re.compile(r"([1-9]\d*)\.json")


def _url(folder: str, attempt: int) -> str:
    return urls.join(folder, FOLDER, f"{attempt}.json")


def read(store: Store, folder: str, attempt: int) -> Record | None:
    data = store.get(url := _url(folder, attempt))
    return None if data is None else Record.decode(data, url)


def numbers_of(files: list[Entry]) -> list[int]:
    return sorted(int(name[1]) for file in files if (name := _NAME.fullmatch(urls.name(file.url))))


def newest(store: Store, folder: str) -> Record:
    attempt = max(numbers_of(store.children(urls.join(folder, FOLDER))), default=0)
    return (read(store, folder, attempt) if attempt else None) or Record()


@dataclass(frozen=True, slots=True)
class Claim:
    """One job's title to a run. Every commit and removal in that store checks it first."""

    spec: StoreSpec
    folder: str
    record: Record
    is_written: bool = True  # if not, the store was down at the start, and the first check writes it

    def write(self, store: Store, is_exclusive: bool) -> None:
        """Raises OvertakenError if another job has been quicker."""
        last = newest(store, self.folder)
        # A job that began while the store was down may have a higher number than a rollback that it has not seen.
        if last.attempt < self.record.attempt and last.rollback <= self.record.rollback:
            url = _url(self.folder, self.record.attempt)
            (store.create if is_exclusive else store.put)(url, self.record.encode().encode())
        self._compare(store)

    def check(self, store: Store) -> None:
        """Raises OvertakenError."""
        if self.is_written:
            self._compare(store)
        else:
            self.write(store, is_exclusive=False)

    def _compare(self, store: Store) -> None:
        last = newest(store, self.folder)
        if last.is_rollback and last.owner != self.record.owner:
            raise OvertakenError(
                f"the run in {self.folder} has been rolled back to {last.origin}, from {last.host}. This job stops, "
                "and has deleted nothing since. Start it again, and it goes on from there."
            )
        if last.attempt and last.owner != self.record.owner:
            raise OvertakenError(
                f"a job on {last.host} has taken over the run in {self.folder}, as attempt {last.attempt}. This one "
                "stops, and has deleted nothing since. If both are meant to train, give each a folder of its own."
            )

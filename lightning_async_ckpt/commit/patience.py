"""How long a rank waits for the others."""

import time
from collections.abc import Callable, Iterator

from ..storage import heartbeat, urls
from ..storage.base import Store

Grace = Callable[[], float | None]
"""None while the job runs. Once it is ending, the seconds to wait for ranks that show no sign of life."""


def follower_patience(seconds: float) -> float:
    """Longer than rank 0 waits, so that its verdict is the one that counts."""
    return seconds * 1.25 + 2


class Patience:
    def __init__(self, store: Store, url: str, save_id: str, rank: int, timeout: float, grace: Grace) -> None:
        self._store, self._url, self._save_id, self._rank = store, url, save_id, rank
        self._timeout, self._grace = timeout, grace
        self.seconds = timeout  # the limit that ran out
        self._beats: set[tuple[str, float]] = set()
        self._looked = self._last_sign = 0.0

    def polls(self, first_pause: float, longest_pause: float) -> Iterator[None]:
        """Yields whenever it is time for a look, and once more after the time is up."""
        started, pause = time.monotonic(), first_pause
        while True:
            expired = self._has_passed(self._timeout, started) or self._are_others_gone()
            yield
            if expired:
                return
            self._store.retry.sleep(pause)
            pause = min(pause * 1.5, longest_pause)

    def _has_passed(self, seconds: float, since: float) -> bool:
        self.seconds = seconds
        return time.monotonic() - since >= (follower_patience(seconds) if self._rank else seconds)

    def _are_others_gone(self) -> bool:
        """A rank that has not handed over its snapshot by now never will. One that is uploading has a heartbeat."""
        grace, now = self._grace(), time.monotonic()
        if grace is None:
            return False
        if not self._last_sign or now - self._looked > min(grace, heartbeat.PERIOD) / 2:
            names = ((urls.name(entry.url), entry.modified) for entry in self._store.children(self._url))
            beats = {
                (name, modified)
                for name, modified in names
                if heartbeat.is_marker(name) and f".{self._save_id}." in name and name.split(".")[-2] != str(self._rank)
            }
            if beats != self._beats or not self._last_sign:
                self._last_sign = now
            self._beats, self._looked = beats, now
        return self._has_passed(max(grace, 2.5 * heartbeat.PERIOD) if self._beats else grace, self._last_sign)

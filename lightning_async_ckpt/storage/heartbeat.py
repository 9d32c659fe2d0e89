"""A small file that tells `gc` which uploads are ours, and whether their process still lives."""

import json
import threading
from contextlib import suppress

from ..errors import CheckpointError, CorruptCheckpointError
from . import urls
from .base import Store
from .retry import Retry

PERIOD = 10.0
_PREFIX, _SUFFIX = f"{urls.BOOKKEEPING}.", ".running"


def is_marker(url: str) -> bool:
    return urls.name(url).startswith(_PREFIX) and url.endswith(_SUFFIX)


def read_targets(store: Store, marker: str) -> list[str]:
    """The files that the marker's process was uploading."""
    with suppress(CorruptCheckpointError, KeyError, TypeError, ValueError):
        names = json.loads(store.get(marker) or b"")["files"]
        return [urls.join(urls.parent(marker), name) for name in names if urls.is_safe_name(name)]
    return []


class Heartbeat:
    def __init__(self, store: Store, folder: str, name: str, targets: list[str]) -> None:
        self._url, self._targets = urls.join(folder, _PREFIX + name + _SUFFIX), targets
        self._content = json.dumps({"files": [urls.relative(url, folder) for url in targets]}).encode()
        store.put(self._url, self._content)
        self._store = store.with_retry(Retry(3))
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._thread.start()

    def _beat(self) -> None:
        while not self._stopped.wait(PERIOD):
            with suppress(CheckpointError):
                self._store.put(self._url, self._content)

    def stop(self, may_have_litter: bool) -> None:
        """The marker stays, for `gc`, if an unfinished upload does."""
        self._stopped.set()
        self._thread.join()
        with suppress(CheckpointError):
            if not (may_have_litter and any(map(self._store.unfinished, self._targets))):
                self._store.delete([self._url])

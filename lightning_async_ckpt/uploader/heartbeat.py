"""A small file that tells `gc` which uploads are ours, and whether their process still lives."""

import json
import threading
from contextlib import suppress

from ..errors import CheckpointError
from ..storage import urls
from ..storage.base import Store
from ..storage.retry import Retry

SUFFIX = ".running"
PERIOD = 10.0


class Heartbeat:
    def __init__(self, store: Store, folder: str, name: str, targets: list[str]) -> None:
        self._url = urls.join(folder, f"{urls.BOOKKEEPING}.{name}{SUFFIX}")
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

    def stop(self, leave_for_gc: bool) -> None:
        self._stopped.set()
        self._thread.join()
        if not leave_for_gc:
            with suppress(CheckpointError):
                self._store.delete([self._url])

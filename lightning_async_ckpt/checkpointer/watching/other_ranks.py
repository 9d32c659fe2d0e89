"""What the ranks' hang watches tell each other. They use the process group's store, since a collective would hang."""

import threading
import time
from contextlib import suppress

from lightning_async_ckpt._util.torch_internals import rendezvous_store

_STOP_SECONDS = 1.0


class OtherRanks:
    """A request may block behind one of the training thread, so `exchange` leaves it to a thread of its own."""

    def __init__(self, count: int, attempt: int) -> None:
        self._count, self._key = count, f"lightning-async-ckpt/{attempt}"
        self.signs_of_life = 0  # from the others, between two steps
        self._own_signs = 0
        self._request: threading.Thread | None = None

    def exchange(self, is_busy: bool) -> None:
        """So that ranks which wait while one validates alone do not take that for a hang."""
        if self._count > 1 and not (self._request and self._request.is_alive()):
            self._request = threading.Thread(target=self._exchange, args=(int(is_busy),), daemon=True)
            self._request.start()

    def _exchange(self, signs: int) -> None:
        with suppress(RuntimeError, ValueError):  # the store's host, or the process group, has gone
            total = rendezvous_store().add(f"{self._key}/busy", signs)
            self._own_signs += signs
            self.signs_of_life = total - self._own_signs

    def wait_until_all_may_exit(self) -> None:
        """A launcher ends all ranks when the first exits, so each waits for the others' saves."""
        with suppress(RuntimeError, ValueError):
            store, key = rendezvous_store(), f"{self._key}/hung"
            store.add(key, 1)
            while store.add(key, 0) < self._count:
                time.sleep(0.1)

    def close(self) -> None:
        if self._request and self._request is not threading.current_thread():
            self._request.join(_STOP_SECONDS)

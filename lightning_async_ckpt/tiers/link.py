"""Notes and bytes between the ranks' background threads, over a gloo group that training never waits for."""

import atexit
import itertools
import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..errors import CheckpointError

Note = dict[str, Any]
PATIENCE_SECONDS = 60.0
_NOTE_SIZE = 4096
_NOTES, _NEVER_SENT = 0, 1  # tags


class PeerLostError(CheckpointError):
    """Another rank has died, or does not answer."""


class Link:
    """Make it on every rank. `on_note` is called from one thread, and must not block."""

    def __init__(self, on_note: Callable[[Note], None]) -> None:
        self.rank = dist.get_rank()
        self._neighbour = (self.rank + 1) % dist.get_world_size()
        self._group: Any = dist.new_group(backend="gloo", timeout=timedelta(seconds=PATIENCE_SECONDS))
        self._tags, self._busy, self.is_closed = itertools.count(), set[int](), False
        threading.Thread(target=self._listen, args=(on_note,), daemon=True, name="async-ckpt-peers").start()
        atexit.register(self.close)

    def _listen(self, on_note: Callable[[Note], None]) -> None:
        inbox = bytearray(_NOTE_SIZE)
        with suppress(RuntimeError, ValueError):
            while not self.is_closed:
                work: Any = dist.irecv(_tensor(inbox), group=self._group, tag=_NOTES)
                work.wait(timedelta(days=3650))
                on_note(json.loads(inbox))

    def tell(self, rank: int, **note: Any) -> None:
        """Raises PeerLostError, as `ask` and `answer` do."""
        text = bytearray(json.dumps(note | {"from": self.rank}).encode().ljust(_NOTE_SIZE))
        self._transfer(rank, lambda: dist.send(_tensor(text), rank, self._group, _NOTES))

    def ask(self, rank: int, reply: memoryview, **note: Any) -> None:
        """Fill `reply` with what that rank passes to `answer`."""
        tag = 2 + next(self._tags) % (1 << 30)
        self.tell(rank, tag=tag, size=len(reply), **note)
        self._transfer(rank, lambda: dist.recv(_tensor(reply), rank, self._group, tag))

    def answer(self, question: Note, data: memoryview) -> None:
        rank = question["from"]
        self._transfer(rank, lambda: dist.send(_tensor(data), rank, self._group, question["tag"]))

    def _transfer(self, rank: int, action: Callable[[], object]) -> None:
        self._busy.add(thread := threading.get_ident())
        try:
            if self.is_closed:
                raise ValueError("this rank is ending")
            action()
        except (RuntimeError, ValueError) as error:
            raise PeerLostError(f"rank {rank} does not answer ({str(error)[:200]}).") from None
        finally:
            self._busy.discard(thread)

    def close(self) -> None:
        """It needs no other rank. A thread that returned from gloo while Python ends would abort the process."""
        if self.is_closed:
            return
        self.is_closed = True
        atexit.unregister(self.close)
        # Gloo has no way to cancel a wait, but one that times out closes every connection of its group.
        with suppress(RuntimeError, ValueError):
            work: Any = dist.irecv(_tensor(bytearray(1)), self._neighbour, self._group, _NEVER_SENT)
            work.wait(timedelta(milliseconds=1))
        deadline = time.monotonic() + 2
        while self._busy and time.monotonic() < deadline:
            time.sleep(0.01)


def _tensor(data: bytearray | memoryview) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)

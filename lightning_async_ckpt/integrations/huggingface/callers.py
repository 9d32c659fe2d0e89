"""Scripts call `save_state` on every rank, or on rank 0 alone. A collective would hang the second kind."""

import hashlib
import pickle
import time
from collections import Counter

from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt._util.torch_internals import rendezvous_store
from lightning_async_ckpt.core.operations import new_run_id
from lightning_async_ckpt.distributed.ranks import Ranks

PATIENCE_SECONDS = 10.0


class Callers:
    """Make it on every rank. The others' small files reach rank 0 through the job's rendezvous store."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._job = ranks, ranks.gather(new_run_id())[0]
        self._saves: Counter[str] = Counter()
        self._missed: list[str] = []  # the keys for which rank 0 has waited in vain

    def collect(self, url: str, files: dict[str, bytes]) -> list[dict[str, bytes]] | None:
        if self._ranks.count == 1:
            return [files]
        self._saves[url] += 1
        save = hashlib.sha256(f"{self._job} {url} {self._saves[url]}".encode()).hexdigest()
        store, keys = rendezvous_store(), [f"lightning-async-ckpt/{save}/{rank}" for rank in range(self._ranks.count)]
        if self._ranks.rank:
            store.set(keys[self._ranks.rank], pickle.dumps(files))
            return None
        is_alone = bool(self._missed) and not store.check(self._missed)
        deadline = time.monotonic() + PATIENCE_SECONDS * (not is_alone)
        while not (have_come := store.check(keys[1:])) and time.monotonic() < deadline:
            time.sleep(0.001)
        if not (have_come or is_alone):
            log.warning("Not every rank has called save_state, so the checkpoint has only rank 0's RNG state.")
        self._missed = [] if have_come else keys[1:]
        others = [pickle.loads(store.get(key)) for key in keys[1:] if have_come]
        for key in keys[1:] if have_come else ():
            store.delete_key(key)
        return [files, *others]

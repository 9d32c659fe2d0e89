"""Check a folder before training, on every rank that will write there."""

import time

from lightning_async_ckpt.commit.rendezvous import name_ranks
from lightning_async_ckpt.core.saver import Saver
from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.errors import CheckpointError
from lightning_async_ckpt.storage import urls
from lightning_async_ckpt.storage.base import Features
from lightning_async_ckpt.storage.folder_names import check_folder_name


class NotSharedError(CheckpointError):
    """The ranks see different directories under one path."""


def check_folder(saver: Saver, ranks: Ranks, folder: str, on_all: bool) -> None:
    """On every rank. Only rank 0 probes what the store can do, so that a large job does not press it."""

    def probe() -> Features:
        check_folder_name(folder, saver.access.store)
        saver.check(folder)
        return saver.features[folder]

    features = ranks.from_first(probe)
    if on_all and ranks.count > 1:
        ranks.together(lambda: saver.check(folder, features) if ranks.rank else None)
        if not urls.scheme(folder):
            _check_shared(saver, ranks, folder)


def _check_shared(saver: Saver, ranks: Ranks, folder: str) -> None:
    store = saver.store(folder)

    def place_marker() -> str:
        store.put(path := urls.temporary_name(store.home_of_probes(folder)), b"")
        return path

    marker = ranks.from_first(place_marker)
    deadline = time.monotonic() + 5  # a network filesystem may take a moment
    while (
        not (seen := any(e.url == marker for e in store.children(urls.parent(marker)))) and time.monotonic() < deadline
    ):
        time.sleep(0.1)
    blind = [rank for rank, sees in enumerate(ranks.gather(seen)) if not sees]
    if ranks.rank == 0:
        store.delete([marker])
    if blind:
        raise NotSharedError(
            f"{folder} is not one directory for all ranks: {name_ranks(blind)} cannot see a file that rank 0 wrote "
            "there, so the shards would end up on different disks. Use an s3:// URL or a shared filesystem."
        )

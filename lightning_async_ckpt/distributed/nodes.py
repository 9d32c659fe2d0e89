"""Which ranks share a directory. Host names do not tell: containers, clones and network mounts all mislead."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..core.operations import new_run_id
from ..storage.urls import BOOKKEEPING
from ..tiers.local import LocalTier
from .ranks import Ranks


def nodes_by_tier(ranks: Ranks, tier: LocalTier) -> list[int]:
    """On every rank. For each rank, the first one whose marker file it sees in its own tier."""
    token = ranks.gather(new_run_id())[0]

    def marker(rank: int) -> Path:
        return Path(tier.directory, f"{BOOKKEEPING}.node-{token}-{rank}")

    def place() -> None:
        with suppress(OSError):  # a save will say that the tier is full or broken, and go on without it
            tier.make()
            marker(ranks.rank).touch(0o600)

    ranks.together(place)
    first = next((rank for rank in range(ranks.rank) if os.path.exists(marker(rank))), ranks.rank)
    nodes = ranks.gather(first)
    with suppress(OSError):
        marker(ranks.rank).unlink()
    return nodes


@contextmanager
def node_scratch(ranks: Ranks) -> Iterator[tuple[Path, bool]]:
    """On every rank. A temporary folder for the ranks of each node, and whether this rank is the one to fill it."""
    root, is_maker = Path(tempfile.gettempdir(), f"async-ckpt-{ranks.gather(new_run_id())[0]}"), False
    with suppress(FileExistsError):
        root.mkdir(mode=0o700)
        is_maker = True
    try:
        yield root, is_maker
        ranks.barrier()
    finally:
        if is_maker:
            shutil.rmtree(root, ignore_errors=True)

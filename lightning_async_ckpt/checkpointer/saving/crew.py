"""Find one rank on each other node, to send a share of rank 0's files."""

import os
import secrets
import socket
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lightning_async_ckpt._util.network import reachable_address
from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.uploader.messages import Helpers, Node

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def machine() -> str:
    return _BOOT_ID.read_text() if _BOOT_ID.exists() else ""


def own_node() -> tuple[str, str]:
    """The launcher's nodes may be virtual machines that were cloned while they ran."""
    return machine() or socket.gethostname(), os.environ.get("GROUP_RANK") or os.environ.get("NODE_RANK") or "0"


class Crew:
    """Make it on every rank. A rank that `is_wanted` gets a `node`, at which its uploader will listen."""

    def __init__(self, ranks: Ranks, is_wanted: bool) -> None:
        node = Node(reachable_address(), 0, secrets.token_bytes(32))
        self.node: Node | None = None
        self._reserved: socket.socket | None = None  # keeps the port for an uploader that starts later, or again
        if is_wanted and ranks.rank:
            with suppress(OSError):
                self._reserved = node.bind()
                self.node = replace(node, port=self._reserved.getsockname()[1])
        offers = ranks.gather((is_wanted, self.node))
        self._nodes = tuple(node for _, node in offers if node)
        if not offers[0][0]:
            self.close()
        self._snapshots = 0

    def next_snapshot(self) -> Helpers | None:
        """On every rank, once for each save."""
        self._snapshots += 1
        return Helpers(self._snapshots, self._nodes) if self._nodes else None

    def close(self) -> None:
        self.node, self._nodes = None, ()
        if self._reserved:
            self._reserved.close()

"""The protocol between a training process and its uploader. `op` numbers one save, removal or link."""

import socket
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..commit.receipts import Receipt
from ..errors import CheckpointError
from ..format.files.layout import Layout
from ..format.manifest import Shard
from ..format.stamp import Stamp
from ..lineage.attempts import Claim
from ..settings import Settings
from ..storage.base import Features, Unfinished
from ..storage.registry import StoreSpec
from ..tiers.entry import Origin
from .finite import Numbers

SNAPSHOTS_LENT = 2  # at most, as rank 0's arena holds two


@dataclass(frozen=True, slots=True)
class File:
    name: str  # inside a sharded checkpoint's folder; empty for a single file
    layouts: tuple[Layout, ...]  # end to end: DCP puts many in one file
    finite: Iterable[Numbers] = ()


@dataclass(frozen=True, slots=True)
class Node:
    """Where a helper's uploader listens. Only the job's ranks learn the key, and only they are served."""

    address: str
    port: int
    key: bytes = field(repr=False)

    def bind(self) -> socket.socket:
        bound = socket.socket(socket.AF_INET6 if ":" in self.address else socket.AF_INET)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        bound.bind((self.address, self.port))
        return bound


@dataclass(frozen=True, slots=True)
class Helpers:
    """The other nodes that have copied their trained tensors for a save, and the number of that snapshot."""

    snapshot: int
    nodes: tuple[Node, ...]


# To the uploader.


@dataclass(frozen=True, slots=True)
class Start:
    settings: Settings


@dataclass(frozen=True, slots=True)
class Save:
    op: int
    url: str
    spec: StoreSpec
    features: Features | None  # None if the uploader must find them out
    stamp: Stamp
    files: tuple[File, ...] = ()
    offsets: Sequence[int] | None = None  # of every record in the arena; None if `Feed` brings the bytes
    slot: str | None = None  # a file in the tier, if the `offsets` are in that
    ring_size: int = 0  # with `Feed`: the most that can be in the arena at once
    shard: Shard | None = None
    failure: str | None = None  # the snapshot failed, and other ranks must hear of it
    disposable: bool = False  # its path is its alone; abandon it if the trainer goes
    name_was_free: bool = False  # so what lies at its path by now is another job's
    recovered: bool = False  # an earlier job left it in the local tier
    commit_id: str | None = None  # for a second try at committing it
    origin: Origin | None = None
    for_store: bool = True  # if not, it ends in the local tier
    claim: Claim | None = None
    helpers: Helpers | None = None
    resent: bool = False
    # What an uploader that has since died had reported.
    spilled: str | None = None
    receipt: Receipt | None = None
    abandoned: tuple[Unfinished, ...] = ()


@dataclass(frozen=True, slots=True)
class Lend:
    """Send parts of rank 0's save from these records, if it asks. There is no outcome."""

    op: int
    spec: StoreSpec
    node: Node
    snapshot: int
    sizes: Sequence[int]
    offsets: Sequence[int] = ()


@dataclass(frozen=True, slots=True)
class Feed:
    op: int
    offset: int
    size: int


@dataclass(frozen=True, slots=True)
class Remove:
    op: int
    url: str
    spec: StoreSpec
    after: int | None  # dropped unless that op succeeds
    last_save_id: str | None
    claim: Claim | None = None


@dataclass(frozen=True, slots=True)
class Link:
    op: int
    url: str
    spec: StoreSpec
    after: int | None
    source: str
    claim: Claim | None = None


@dataclass(frozen=True, slots=True)
class Supersede:
    """Drop this save unless it has started."""

    op: int


@dataclass(frozen=True, slots=True)
class Cancel:
    op: int | None  # None for all


@dataclass(frozen=True, slots=True)
class Waiting:
    """While training stands still, the uploader has nobody to yield to."""

    paused: bool
    impatient: bool = False  # a spilled save gets no more time than any other


@dataclass(frozen=True, slots=True)
class Hurry:
    """Time is short: these saves go ahead of all older work."""

    ops: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Connect:
    """Saves to this store will come."""

    spec: StoreSpec


@dataclass(frozen=True, slots=True)
class Credentials:
    spec: StoreSpec
    lent: Any = field(repr=False)


@dataclass(frozen=True, slots=True)
class JobFailed:
    """Training has ended in an error, perhaps because another rank died."""


Operation = Save | Remove | Link
Request = Operation | Lend | Feed | Supersede | Cancel | Waiting | Hurry | Connect | Credentials | JobFailed

# From the uploader, or from its client on its behalf.


@dataclass(frozen=True, slots=True)
class Copied:
    """The snapshot is complete. Meanwhile, training's streams stood still for `stalled` seconds."""

    op: int
    stalled: float


@dataclass(frozen=True, slots=True)
class Begun:
    op: int
    upload: Unfinished


@dataclass(frozen=True, slots=True)
class Progress:
    op: int
    done: int


@dataclass(frozen=True, slots=True)
class Consumed:
    """This many of the bytes that were fed are no longer needed."""

    op: int
    total: int


@dataclass(frozen=True, slots=True)
class Released:
    """The arena is no longer needed: the bytes are in the local tier, or this rank's files are stored."""

    op: int
    spilled: str | None
    receipt: Receipt | None


@dataclass(frozen=True, slots=True)
class Notice:
    op: int
    text: str


@dataclass(frozen=True, slots=True)
class Committed:
    op: int
    size: int = 0
    sent: int = 0  # less than `size` where the server copied parts
    seconds: float = 0.0
    total_size: int = 0  # of all ranks' files, where that is known


@dataclass(frozen=True, slots=True)
class Failed:
    op: int
    reason: str
    kind: type[CheckpointError] = CheckpointError


@dataclass(frozen=True, slots=True)
class Dropped:
    op: int


@dataclass(frozen=True, slots=True)
class Alive:
    """Sent every second while there is work."""

    is_retrying: bool
    op: int = 0


@dataclass(frozen=True, slots=True)
class Stalled:
    """The work has been stuck for `seconds`; without a `cause`, it moves again."""

    cause: str | None
    seconds: float
    op: int = 0


Outcome = Committed | Failed | Dropped
Event = Outcome | Copied | Begun | Progress | Consumed | Released | Notice | Alive | Stalled

"""Agreement between ranks at set-up and at load. A save uses none of this."""

import time
import uuid
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from .errors import CheckpointError
from .saver import Saver, new_run_id
from .sharded.rendezvous import name_ranks
from .storage import urls
from .storage.local import LocalStore

T = TypeVar("T")


class NotSharedError(CheckpointError):
    """The ranks see different directories under one path."""


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if _is_distributed() else 0


def world_size() -> int:
    return dist.get_world_size() if _is_distributed() else 1


def gather(value: T) -> list[T]:
    if not _is_distributed():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def together(action: Callable[[], T]) -> T:
    """Run `action` on every rank. If it raises CheckpointError on any, raise on all, so that none hangs."""
    result = error = None
    try:
        result = action()
    except CheckpointError as caught:
        error = caught
    failures = [(at, failure) for at, failure in enumerate(gather(error and (type(error), str(error)))) if failure]
    if error:
        raise error
    if failures:
        at, (kind, message) = failures[0]
        raise kind(f"On rank {at}: {message}")
    return result  # type: ignore[return-value]


def from_first(action: Callable[[], T], single: bool = False) -> T:
    """Run `action` on rank 0, and return its result or raise its CheckpointError on every rank."""
    if single:
        return action()
    result: Any = gather(together(lambda: action() if rank() == 0 else None))[0]
    return result


def join_run(saver: Saver) -> None:
    """Give every rank's saver the same run id, and its share of the node's memory."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            machine = file.read()
    except OSError:
        machine = ""
    offers = gather((new_run_id(), machine))
    saver.join_run(offers[0][0])
    saver.sharers = sum(other == machine for _, other in offers)


def check_on_all(saver: Saver, folder: str) -> None:
    """Check that every rank can write its shards in `folder`, and that it is one place for all."""
    together(lambda: saver.check(folder))
    if urls.scheme(folder) or world_size() == 1:
        return
    store = LocalStore()

    def place_marker() -> str:
        path = urls.join(folder, f"{urls.BOOKKEEPING}.{uuid.uuid4().hex}.partial")
        store.put(path, b"")
        return path

    marker = from_first(place_marker)
    deadline = time.monotonic() + 5  # a network filesystem may take a moment
    while not (seen := any(entry.url == marker for entry in store.children(folder))) and time.monotonic() < deadline:
        time.sleep(0.1)
    blind = [at for at, sees in enumerate(gather(seen)) if not sees]
    if rank() == 0:
        store.delete([marker])
    if blind:
        raise NotSharedError(
            f"{folder} is not one directory for all ranks: {name_ranks(blind)} cannot see a file that rank 0 wrote "
            "there, so the shards would end up on different disks. Use an s3:// URL or a shared filesystem."
        )

"""Agreement between the ranks of a job, over its default process group."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from .._util.reporting import repeating, waiting_for
from .._util.torch_internals import rendezvous_store
from ..errors import CheckpointError

T = TypeVar("T")

_BEAT_SECONDS = 1.0
_PIECE = 32 << 20  # at a time, where bytes travel through device memory
_BEATS, _ARRIVALS = "lightning-async-ckpt/beats", "lightning-async-ckpt/arrivals"  # keys in the rendezvous store
_barrier_numbers: "WeakKeyDictionary[Any, Iterator[int]]" = WeakKeyDictionary()  # for each default group


@dataclass(frozen=True, slots=True)
class Ranks:
    rank: int = 0
    count: int = 1

    @classmethod
    def current(cls, world_size: int | None = None) -> "Ranks":
        """A job whose `world_size` is 1 stands alone, even inside a process group."""
        if world_size == 1 or not (dist.is_available() and dist.is_initialized()):
            return cls()
        return cls(dist.get_rank(), dist.get_world_size())

    def gather(self, value: T) -> list[T]:
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value)
        return values

    def collect(self, value: T) -> list[T] | None:
        """Like `gather`, but only rank 0 gets the list."""
        if self.count == 1:
            return [value]
        values: Any = [None] * self.count if self.rank == 0 else None
        dist.gather_object(value, values)
        return values

    def any(self, vote: bool) -> bool:
        if self.count == 1:
            return vote
        votes = torch.tensor([int(vote)], device=collective_device())
        dist.all_reduce(votes, dist.ReduceOp.MAX)
        return bool(votes.item())

    def pass_on(self, data: memoryview, source: int, targets: Sequence[int]) -> None:
        """On every rank, in the same order. Fill the `data` of the `targets` with that of `source`."""
        is_for_all = len({source, *targets}) == self.count
        for start in range(0, len(data), _PIECE) if self.rank == source or self.rank in targets else ():
            piece = torch.frombuffer(data[start : start + _PIECE], dtype=torch.uint8)
            staged = piece.to(collective_device())
            if is_for_all:
                dist.broadcast(staged, source)
            elif self.rank != source:
                dist.recv(staged, source)
            else:
                for target in sorted(set(targets) - {source}):
                    dist.send(staged, target)
            if staged is not piece and self.rank != source:
                piece.copy_(staged)

    @contextmanager
    def holding_up_others(self) -> Iterator[None]:
        """For slow work that makes no collective and that every rank follows with `barrier`.

        One long collective would outlast the group's timeout, so a thread gives the others signs of life. With gloo
        these are short collectives, which notice a dead rank at once. NCCL is not made for calls from a second thread,
        so with any other back end they go through the job's rendezvous store.
        """
        if self.count == 1:
            yield
            return
        has_gloo = _has_gloo()

        def beat() -> None:
            with suppress(RuntimeError):  # a rank has gone, which the barrier will raise
                if has_gloo:
                    self.any(True)
                else:
                    rendezvous_store().add(_BEATS, 1)

        with repeating(beat, _BEAT_SECONDS, _BEAT_SECONDS):
            yield

    def barrier(self) -> None:
        if self.count > 1 and not _has_gloo():
            self._meet_in_store()
        elif self.any(False):
            with waiting_for(lambda: "another rank's checkpoint"):
                while self.any(False):
                    pass

    def _meet_in_store(self) -> None:
        """Put the collective off until every rank is ready for it, or none has shown life for the job's timeout."""
        store = rendezvous_store()
        key = f"{_ARRIVALS}/{next(_barrier_numbers.setdefault(dist.group.WORLD, itertools.count()))}"
        started = heard_at = time.monotonic()
        arrived, beats = store.add(key, 1), None
        with waiting_for(lambda: "another rank's checkpoint"):
            while arrived < self.count and (now := time.monotonic()) - heard_at < store.timeout.total_seconds():
                time.sleep(min(0.0005 + (now - started) / 10, 0.1))
                if now - heard_at > _BEAT_SECONDS and beats != (beats := store.add(_BEATS, 0)):
                    heard_at = now
                arrived = store.add(key, 0)
        self.any(False)
        if self.rank == 0:  # a restarted job may get the same store
            store.delete_key(key)

    def together(self, action: Callable[[], T]) -> T:
        """Run `action`, which makes no collective, on every rank. If it raises on any, raise on all."""
        result = error = None
        with self.holding_up_others():
            try:
                result = action()
            except CheckpointError as caught:
                error = caught
        self.barrier()
        failures = self.gather(error and (type(error), str(error)))
        if error:
            raise error
        for rank, failure in enumerate(failures):
            if failure:
                raise failure[0](f"On rank {rank}: {failure[1]}")
        return result  # type: ignore[return-value]

    def from_first(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0, and return its result or raise its CheckpointError on every rank."""
        result: Any = self.gather(self.together(lambda: action() if self.rank == 0 else None))[0]
        return result


def _has_gloo() -> bool:
    return "gloo" in dist.get_backend_config()


def collective_device() -> torch.device:
    if _has_gloo() or not torch.accelerator.is_available():
        return torch.device("cpu")
    kind = torch.accelerator.current_accelerator()
    assert kind
    return torch.device(kind.type, torch.get_device_module(kind).current_device())

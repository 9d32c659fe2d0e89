"""What the ranks decide together at the end of each step, without waiting for each other or for a GPU."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from enum import IntFlag, auto
from typing import Any

import torch
import torch.distributed as dist

from .._util.network import INTERFACE_VARIABLE, interface_of, reachable_address
from .._util.reporting import log
from .ranks import Ranks, collective_device

_CONNECT_SECONDS = 30.0


class Vote(IntFlag):
    NONE = 0
    STOP = auto()
    REQUEUE = auto()
    WARNED = auto()  # a machine may go soon
    DUE = auto()
    BUSY = auto()
    UPLOAD_DUE = auto()
    UPLOADING = auto()
    NOT_IN_TIER = auto()  # the last snapshot
    NOT_IN_STORE = auto()  # the last one that was meant for it
    VALIDATING = auto()
    IN_LOADER = auto()  # of that validation


class Votes:
    """A flag is carried if any rank raises it. One small collective is started at one step, and read at the next."""

    def __init__(self, ranks: Ranks) -> None:
        self._is_alone = ranks.count == 1
        self._group: Any = None if self._is_alone else _gloo_group(ranks)  # None is the job's default group
        self._flags = torch.zeros(0, device="cpu")
        self._work: Any = None

    def cast(self, vote: Vote) -> None:
        if not self._is_alone:  # one element for each flag, since NCCL has no bitwise OR
            flags = [int(vote) >> bit & 1 for bit in range(max(Vote).bit_length())]
            self._flags = torch.tensor(flags, device="cpu" if self._group else collective_device())
            self._work = dist.all_reduce(self._flags, dist.ReduceOp.MAX, self._group, async_op=True)

    def result(self, alone: Vote) -> Vote:
        """Of the votes cast last. A rank that is `alone` needs no delay."""
        if self._is_alone:
            return alone
        work, self._work = self._work, None
        if work is None:
            return Vote.NONE
        work.wait()
        return Vote(sum(flag << bit for bit, flag in enumerate(self._flags.tolist())))

    def close(self) -> None:
        self.result(Vote.NONE)
        if self._group:
            dist.destroy_process_group(self._group)
        self._group, self._is_alone = None, True


def _gloo_group(ranks: Ranks) -> Any:
    """None, on every rank, if gloo cannot connect them all. A trial group finds that out without the long timeout."""
    with _using_interface(interface_of(reachable_address())):
        trial: Any = None
        problem = None
        try:
            trial = dist.new_group(backend="gloo", timeout=timedelta(seconds=_CONNECT_SECONDS))
            dist.all_reduce(torch.zeros(1, device="cpu"), group=trial)
        except (RuntimeError, ValueError) as error:
            problem = str(error).partition("\n")[0]
        problems = [problem for problem in ranks.gather(problem) if problem is not None]
        if trial:
            with suppress(RuntimeError):
                dist.destroy_process_group(trial)
        if not problems:
            return dist.new_group(backend="gloo")
    if ranks.rank == 0:
        log.warning(
            "Gloo cannot connect the ranks (%s). They agree on when to save through the job's own process group, "
            "which makes each step wait for the GPU. To spare that, name their network interface in %s.",
            *(problems[0], INTERFACE_VARIABLE),
        )
    return None


@contextmanager
def _using_interface(name: str | None) -> Iterator[None]:
    """The variable is gloo's only public setting for it."""
    before = os.environ.get(INTERFACE_VARIABLE)
    if name:
        os.environ[INTERFACE_VARIABLE] = name
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(INTERFACE_VARIABLE, None)
        else:
            os.environ[INTERFACE_VARIABLE] = before

"""What the ranks decide together at the end of each step, without waiting for each other or for a GPU."""

from enum import IntFlag
from typing import Any

import torch
import torch.distributed as dist

from .ranks import Ranks


class Vote(IntFlag):
    NONE = 0
    STOP = 1
    REQUEUE = 2
    DUE = 4
    BUSY = 8
    LONG_VALIDATION = 16
    UPLOAD_DUE = 32
    UPLOADING = 64
    NOT_IN_TIER = 128  # the last snapshot
    NOT_IN_STORE = 256  # the last one that was meant for it


class Votes:
    """A flag is carried if any rank raises it. One small collective is started at one step, and read at the next."""

    def __init__(self, ranks: Ranks) -> None:
        self._group: Any = dist.new_group(backend="gloo") if ranks.count > 1 else None
        self._flags = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._work: Any = None

    def cast(self, vote: Vote) -> None:
        if self._group:
            self._work = dist.all_reduce(self._flags.fill_(vote), dist.ReduceOp.BOR, self._group, async_op=True)

    def result(self, alone: Vote) -> Vote:
        """Of the votes cast last. A rank that is `alone` needs no delay."""
        if self._group is None:
            return alone
        work, self._work = self._work, None
        return Vote(int(self._flags)) if work and work.wait() else Vote.NONE

    def close(self) -> None:
        if self._group:
            self.result(Vote.NONE)
            dist.destroy_process_group(self._group)
            self._group = None

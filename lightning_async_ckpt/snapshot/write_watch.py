"""Notice an in-place change to a tensor whose copy was deferred."""

import threading
import time

import psutil
import torch

from .._util.frames import frame_of
from .._util.torch_internals import without_subclass_hooks, write_count

_ASLEEP_SECONDS = 0.2


class WriteWatch:
    """Make it on the training thread."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._tensors, self._counts = tensors, list(map(write_count, tensors))
        self._thread = threading.current_thread()
        self._lock = threading.Lock()
        self._ended = threading.Event()
        self.saw_write = False

    def end(self) -> None:
        """Once only: after the fence, the tensors are free to change."""
        with self._lock, without_subclass_hooks():  # a guarded tensor would call the fence
            self.saw_write |= list(map(write_count, self._tensors)) != self._counts
            self._tensors, self._counts = [], []
        self._ended.set()

    def end_after_current_call(self) -> None:
        """torch counts a write only when its kernel returns, so one that is running just now must return first.

        A training thread that uses no CPU runs no kernel. It may well be waiting for this very checkpoint.
        """
        if self._counts:
            position, used, since = self._position(), None, 0.0
            while not self._ended.wait(0.002) and self._position() == position:
                if time.monotonic() - since >= _ASLEEP_SECONDS:
                    before, used, since = used, self._cpu_seconds(), time.monotonic()
                    if used == before:
                        break
        self.end()

    def _position(self) -> tuple[int, int] | None:
        frame = frame_of(self._thread.ident or 0)
        return frame and (id(frame.f_code), frame.f_lasti)

    def _cpu_seconds(self) -> float:
        threads = psutil.Process().threads()
        return sum(thread.user_time + thread.system_time for thread in threads if thread.id == self._thread.native_id)

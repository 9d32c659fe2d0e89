"""SIGTERM and node drains in a Ray Train worker.

Ray's SIGTERM handler exits the worker at once. Only the main thread may replace it, and Ray trains on another. The main
thread serves the actor's calls, though, so the worker asks its own actor to do it.
"""

import os
import queue
import signal
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

import ray
import ray.train

from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt.checkpointer.notices.notice import EXIT_STATUS, Notice
from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.distributed.votes import Vote

_EXIT_SECONDS = 60.0  # that Ray gets to end a worker which has stopped on SIGTERM
_LOOK_SECONDS = 1.0

_holding: list["RayNotice"] = []


class RayNotice(Notice):
    """Holds SIGTERM back from the first step on, until the step is committed or `grace` has passed."""

    def listen(self, grace: float, outlook: Callable[[], str]) -> None:
        self._grace, self._outlook = grace, outlook
        self._signals: queue.SimpleQueue[bool] = queue.SimpleQueue()  # whose `put` is safe in a signal handler
        self._released = threading.Event()
        self._ask_for_drain = getattr(ray.train, "get_preemption_info", None)
        self._stride = self._steps_left = 1
        self._asked_at = time.monotonic()

    def expect_steps(self) -> None:
        _put_handler_ahead_of_rays()
        threading.Thread(target=self._pass_on, name="async-ckpt-sigterm", daemon=True).start()
        _holding.append(self)

    def hear_sigterm(self) -> None:
        self.give(requeue=True)  # Ray starts the job again
        self._signals.put(True)

    def _pass_on(self) -> None:
        if not self._signals.get():
            return
        log.warning("This worker has received SIGTERM. It exits once the step is committed, or in %g s.", self._grace)
        if not self._released.wait(min(self._grace, threading.TIMEOUT_MAX)):
            log.error("No step was committed within %g s of SIGTERM. %s", self._grace, self._outlook())
        _holding.clear()
        os.kill(os.getpid(), signal.SIGTERM)

    def stop_listening(self) -> None:
        if self in _holding:
            _holding.remove(self)
            self._released.set()
            self._signals.put(False)

    def leave(self, agreed: Vote, rank: int) -> NoReturn:
        """A worker that has had SIGTERM now exits, and Ray then ends the others."""
        self.stop_listening()
        self._stop = self._requeue = False
        if agreed & Vote.REQUEUE:
            time.sleep(_EXIT_SECONDS)
        raise SystemExit(EXIT_STATUS)

    def has_new_warning(self, ranks: Ranks) -> bool:
        """Ray's call is a barrier, so the ranks agree to make it about once a second."""
        self._steps_left -= 1
        if self._ask_for_drain is None or self._steps_left or ranks.count < ray.train.get_context().get_world_size():
            return False
        if self._ask_for_drain() is not None:
            self._ask_for_drain = None
            return True
        now, before = time.monotonic(), self._asked_at
        stride = min(int(self._stride * _LOOK_SECONDS / max(now - before, 1e-6)), 2 * self._stride)
        self._stride = self._steps_left = ranks.gather(max(1, stride))[0]
        self._asked_at = now
        return False


@cache
def _put_handler_ahead_of_rays() -> None:
    ray.get(ray.get_runtime_context().current_actor.__ray_call__.remote(_on_main_thread))


def _on_main_thread(actor: Any) -> None:
    rays_handler: Any = signal.getsignal(signal.SIGTERM)
    worker = os.getpid()

    def handle(number: int, frame: Any) -> None:
        if _holding and os.getpid() == worker:  # a fork inherits this handler
            for notice in list(_holding):
                notice.hear_sigterm()
        elif callable(rays_handler):
            rays_handler(number, frame)
        else:
            signal.signal(number, rays_handler)
            signal.raise_signal(number)

    signal.signal(signal.SIGTERM, handle)

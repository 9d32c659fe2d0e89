"""Hold back a worker's SIGTERM until the step is committed.

Ray's handler exits the worker at once. Only the main thread may replace it, and Ray trains on another. The main thread
serves the actor's calls, though, so the worker asks its own actor to do it.
"""

import os
import queue
import signal
import threading
from functools import cache
from typing import Any

import ray

from lightning_async_ckpt._util.reporting import log


class HeldSigterm:
    """From now until `release`, SIGTERM only sets `is_heard`. It takes its course at most `grace` seconds later."""

    current: "HeldSigterm | None" = None

    def __init__(self, grace: float) -> None:
        _put_handler_ahead_of_rays()
        self.is_heard = False
        self._signals: queue.SimpleQueue[bool] = queue.SimpleQueue()  # whose `put` is safe in a signal handler
        self._released = threading.Event()
        threading.Thread(target=self._pass_on, args=(grace,), name="async-ckpt-sigterm", daemon=True).start()
        HeldSigterm.current = self

    def hear(self) -> None:
        self.is_heard = True
        self._signals.put(True)

    def release(self) -> None:
        HeldSigterm.current = None
        self._released.set()
        self._signals.put(False)

    def _pass_on(self, grace: float) -> None:
        self._signals.get()
        if not self.is_heard:
            return
        log.warning("This worker has received SIGTERM. It exits once the step is committed, or in %g s.", grace)
        if not self._released.wait(min(grace, threading.TIMEOUT_MAX)):
            log.error("No step was committed within %g s of SIGTERM. A restart uses the newest checkpoint.", grace)
            self.release()
        os.kill(os.getpid(), signal.SIGTERM)


@cache
def _put_handler_ahead_of_rays() -> None:
    ray.get(ray.get_runtime_context().current_actor.__ray_call__.remote(_on_main_thread))


def _on_main_thread(actor: Any) -> None:
    rays_handler: Any = signal.getsignal(signal.SIGTERM)
    worker = os.getpid()

    def handle(number: int, frame: Any) -> None:
        if (held := HeldSigterm.current) and os.getpid() == worker:  # a fork inherits this handler
            held.hear()
        elif callable(rays_handler):
            rays_handler(number, frame)
        else:
            signal.signal(number, rays_handler)
            signal.raise_signal(number)

    signal.signal(signal.SIGTERM, handle)

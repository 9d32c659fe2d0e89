"""Keep DataLoader workers alive through a notice, so that the step can finish.

Launchers and schedulers signal every process of a job, and torch's SIGTERM handler ends a worker. So a worker runs
with those signals blocked from its first instruction. It ends when its loader ends it, or when its rank is gone.
"""

import gc
import multiprocessing.connection
import os
import queue
import signal
import subprocess
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, partial
from multiprocessing import forkserver, resource_tracker, util
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

from torch.utils.data.dataloader import _BaseDataLoaderIter

from lightning_async_ckpt._util.patching import wrap
from lightning_async_ckpt._util.signal_masks import JOB_SIGNALS, job_signals_blocked

_holders: list[None] = []  # one for each user of the shield; a list needs no lock
_starting = threading.local()
_shielded: "weakref.WeakSet[Any]" = weakref.WeakSet()


@contextmanager
def shield_loader_workers() -> Iterator[None]:
    """Workers that are running, or that any thread starts during the block, survive signals for all their life."""
    _hold()
    try:
        yield
    finally:
        _holders.pop()


def shield_loader_workers_for(owner: object) -> None:
    """The same, for as long as `owner` exists."""
    _hold()
    weakref.finalize(owner, _holders.pop)


def _hold() -> None:
    _wrap_multiprocessing()
    _holders.append(None)
    _shield_running_workers()


@cache
def _wrap_multiprocessing() -> None:
    wrap(BaseProcess, "start", _start)
    wrap(util, "spawnv_passfds", _spawn)
    wrap(forkserver, "connect_to_new_process", _connect_to_fork_server)


def _start(original: Callable[..., None], process: Any) -> None:
    target: Any = getattr(process, "_target", None)
    if not (_holders and getattr(target, "__name__", None) == "_worker_loop"):  # torch's, or torchdata's
        original(process)
        return
    process._target = partial(_run_worker, target)
    if (process._start_method or multiprocessing.get_start_method()) != "fork":
        resource_tracker.ensure_running()  # which would unblock the signals if it started below
    _starting.is_worker = True
    try:
        with job_signals_blocked():
            original(process)
    finally:
        _starting.is_worker = False
    _note_shielded(process)


def _note_shielded(worker: Any) -> None:
    _shielded.add(worker)
    # Also what multiprocessing calls at exit. A weak reference lets the descriptors go with the process.
    worker._popen.terminate = partial(_kill, weakref.proxy(worker._popen))


def _shield_running_workers() -> None:
    """Such as the persistent ones of a script that has looked at a batch. Starting them again would change seeds."""
    exposed = {child for child in multiprocessing.active_children() if child.daemon and child not in _shielded}
    for thing in gc.get_objects() if exposed else ():
        if issubclass(type(thing), _BaseDataLoaderIter):
            for worker, tasks in zip(
                vars(thing).get("_workers", ()), vars(thing).get("_index_queues", ()), strict=False
            ):
                if worker in exposed:
                    with suppress(ValueError):  # its loader has closed the queue
                        tasks.put(_ShieldYourself())
                        _note_shielded(worker)


class _ShieldYourself:
    """A task that does its work as the worker unpickles it."""

    def __reduce__(self) -> Any:
        return _shield_this_worker, ()


def _shield_this_worker() -> NoReturn:
    for number in JOB_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # a mask would not cover its other threads
    _prepare_worker()
    raise queue.Empty  # so the worker's loop asks for its next task


def _kill(popen: Any) -> None:
    with suppress(RuntimeError):  # torch's SIGCHLD handler takes it for a crash
        popen.kill()
        popen.wait(5.0)


def _spawn(original: Callable[..., int], path: Any, arguments: list[Any], descriptors: Any) -> int:
    """The resource tracker ignores only SIGINT and SIGTERM by itself. It ends with its last client."""
    is_tracker = "multiprocessing.resource_tracker" in str(arguments[-1])
    with job_signals_blocked() if _holders and is_tracker else nullcontext():
        return original(path, arguments, descriptors)


def _connect_to_fork_server(original: Callable[..., Any], descriptors: Any) -> Any:
    """Workers get a server of their own: it must survive too, and all its forks inherit its blocked signals."""
    is_worker = getattr(_starting, "is_worker", False)
    return _fork_server(os.getpid()).connect_to_new_process(descriptors) if is_worker else original(descriptors)


@cache
def _fork_server(pid: int) -> forkserver.ForkServer:
    server = forkserver.ForkServer()
    server.set_forkserver_preload(forkserver._forkserver._preload_modules)  # type: ignore[attr-defined]
    return server


def _run_worker(worker_loop: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
    _prepare_worker()
    worker_loop(*arguments, **keywords)


def _prepare_worker() -> None:
    wrap(subprocess.Popen, "send_signal", _send_signal)
    threading.Thread(target=_exit_with_rank, args=(os.getppid(),), daemon=True).start()


def _send_signal(original: Callable[..., None], process: Any, sig: int) -> None:
    """What a dataset starts, such as `curl`, inherits the shield. The dataset must still be able to end it."""
    original(process, signal.SIGKILL if sig in (signal.SIGTERM, signal.SIGINT) else sig)


def _exit_with_rank(parent: int) -> None:
    """torch's own check misses a worker that is stuck in a sample, is still starting, or has a fork server."""
    rank = multiprocessing.parent_process()
    assert rank
    while os.getppid() == parent and not multiprocessing.connection.wait([rank.sentinel], 1.0):
        pass
    os._exit(0)

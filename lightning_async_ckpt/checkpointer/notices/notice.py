"""The request to save and stop, the signals that make it, and the time that it leaves."""

import math
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist

from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt._util.signal_handlers import EXIT_STATUS, Handlers, is_main_thread
from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.distributed.votes import Vote

from . import launchers, slurm
from .loader_workers import shield_loader_workers_for
from .signal_watcher import SignalWatcher

__all__ = ["EXIT_STATUS", "Notice", "notice_signals"]

_SET_UP_SECONDS = 5.0  # that a signal waits for the first batch. Until then there is nothing to save.
_CTRL_C_STATUS = 130


class Notice:
    """A request to save and stop. A signal or any thread may give it.

    After a signal the process has `grace` seconds, and then it is ended wherever it is. `give` sets no such limit.
    """

    def __init__(self) -> None:
        self._stop = self._requeue = False
        self._requeue_signal: int | None = signal.SIGUSR1
        self._listener: _Listener | None = None
        shield_loader_workers_for(self)

    def __reduce__(self) -> Any:
        return Notice, (), {"_stop": self._stop, "_requeue": self._requeue}

    @property
    def vote(self) -> Vote:
        """Training reads it after each batch, so the first read also marks the end of the set-up."""
        if self._listener:
            self._listener.is_training = True
        return (Vote.STOP if self._stop else Vote.NONE) | (Vote.REQUEUE if self._requeue else Vote.NONE)

    def give(self, requeue: bool = False) -> None:
        if requeue:
            self._requeue = True
        self._stop = True

    def listen(self, grace: float, outlook: Callable[[], str]) -> None:
        """From the set-up on. `outlook`, which any thread may call, says where a restart would go on."""
        if self._listener:
            self._listener.grace, self._listener.outlook = grace, outlook
        elif is_main_thread():
            launchers.has_left.clear()
            self._listener = _Listener(self, grace, outlook)

    def expect_steps(self) -> None:
        """The set-up is over."""

    def has_new_warning(self, ranks: Ranks) -> bool:
        """On every rank, between steps: whether a node will go soon, though the job is not asked to stop."""
        return False

    def requeue_on(self, number: int | None) -> None:
        """Where the framework has been told SLURM's signal, or `None` not to requeue. The default is SIGUSR1."""
        self._requeue_signal = number
        if self._listener and number:
            self._listener.handlers.take(number)

    def stop_listening(self) -> None:
        listener, self._listener = self._listener, None
        if listener:
            listener.stop()
            self._stop = self._requeue = False

    def leave(self, agreed: Vote, rank: int) -> NoReturn:
        """On every rank, once the step is committed: requeue the job if SLURM asked for that, and exit."""
        launchers.has_left.set()
        self._stop = self._requeue = False
        if agreed & Vote.REQUEUE and rank == 0:
            slurm.requeue()
        if self._listener and self._listener.interrupted_at < math.inf:
            raise KeyboardInterrupt  # SystemExit would close a REPL
        raise SystemExit(EXIT_STATUS)


class _Listener:
    """One `listen`. Its watcher's thread does the logging and keeps the time, since the main thread may be stuck."""

    def __init__(self, notice: Notice, grace: float, outlook: Callable[[], str]) -> None:
        self._notice, self.grace, self.outlook = notice, grace, outlook
        self.is_training = False
        self.interrupted_at = math.inf  # in a notebook, where the main thread answers Ctrl-C
        self._ctrl_c_at = self._heard_at = math.inf
        self._causes: set[str] = set()
        self._launcher = launchers.process_ids()
        self._watcher = SignalWatcher(self._hear, self._keep_time)
        self.handlers = Handlers(self._handle)
        for number in notice_signals():
            self.handlers.take(number)
        self._watcher.start()

    def stop(self) -> None:
        self.handlers.restore()
        self._watcher.stop()

    def _give(self, number: int) -> None:
        self._notice.give(requeue=number == self._notice._requeue_signal)

    def _handle(self, number: int) -> None:
        """On the main thread, between any two bytecodes. It takes no lock."""
        self._give(number)
        self._watcher.relay(number)
        if number == signal.SIGINT and _is_interactive():
            if _is_long_ago(self.interrupted_at) or not self.is_training:
                raise KeyboardInterrupt
            self.interrupted_at = min(self.interrupted_at, time.monotonic())

    def _hear(self, number: int) -> None:
        if number not in self.handlers.earlier:
            return
        self._give(number)
        # torchrun passes the first Ctrl-C on as it is, and the second as SIGTERM.
        is_ctrl_c = number == signal.SIGINT or (number == signal.SIGTERM and launchers.is_torchrun())
        if is_ctrl_c and _is_long_ago(self._ctrl_c_at) and not (_is_interactive() or launchers.has_left.is_set()):
            self._exit("Stopping at once on a second Ctrl-C.", _CTRL_C_STATUS)
        if number == signal.SIGINT:
            self._ctrl_c_at = min(self._ctrl_c_at, time.monotonic())
            self._announce("Received Ctrl-C", " Another Ctrl-C stops at once.", is_timed=not _is_interactive())
        else:
            self._announce(f"Received {signal.Signals(number).name}")

    def _announce(self, cause: str, hint: str = "", is_timed: bool = True) -> None:
        if is_timed:
            self._heard_at = min(self._heard_at, time.monotonic())
        if cause not in self._causes and not launchers.has_left.is_set():
            self._causes.add(cause)
            self._watcher.survive_closed_output()
            self._brief_watchdog()  # the log may block
            plan = "Saving at the end of this step, then stopping" if self.is_training else "Stopping during set-up"
            log.warning("%s on rank %d. %s.%s", cause, _rank(), plan, hint)

    def _keep_time(self) -> None:
        if self._launcher and launchers.process_ids()[: len(self._launcher)] != self._launcher:
            self._launcher = []
            self._notice.give()
            self._announce("Lost the launcher")
        self._brief_watchdog()
        waited = time.monotonic() - self._heard_at
        if waited >= self.grace:
            self._exit(f"Stopping now: grace={self.grace:g} s has passed since the notice.", EXIT_STATUS)
        if waited >= _SET_UP_SECONDS and not self.is_training:
            self._exit("Stopping on a notice before the first step.", EXIT_STATUS)

    def _brief_watchdog(self) -> None:
        timed = [number for number in list(self.handlers.earlier) if number != signal.SIGINT or not _is_interactive()]
        deadline = self._heard_at + self.grace
        self._watcher.tell_watchdog(signals=timed, grace=self.grace, deadline=deadline, outlook=self._outlook())

    def _outlook(self) -> str:
        with suppress(Exception):  # the thread must outlive a run that is only half set up
            return self.outlook()
        return ""

    def _exit(self, reason: str, status: int) -> NoReturn:
        """An exception would not reach a stuck main thread. The uploader still lands what it has been given."""
        try:
            log.error("%s %s", reason, self._outlook())
            if self._notice._requeue and _rank() == 0:
                slurm.requeue()
            launchers.kill_started_ranks()
        finally:
            os._exit(status)


def notice_signals() -> list[int]:
    """Outside SLURM, SIGUSR1 is left to a script that uses it, often for a stack dump."""
    slurms = [signal.SIGUSR1] if slurm.job_id() or not _is_caught(signal.SIGUSR1) else []
    return [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, *slurms]


def _is_long_ago(ctrl_c_at: float) -> bool:
    """Whether a Ctrl-C that comes now is a second one, and not an echo of the first."""
    return time.monotonic() > ctrl_c_at + launchers.ctrl_c_echo_seconds()


def _rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def _is_interactive() -> bool:
    """In a notebook or a REPL, Ctrl-C must never end the process."""
    return hasattr(sys, "ps1") or bool(sys.flags.interactive)


def _is_caught(number: int) -> bool:
    """Python does not know of a handler that C code has set, such as faulthandler's."""
    with suppress(OSError, IndexError):
        caught = int(Path("/proc/self/status").read_text().split("SigCgt:")[1].split()[0], 16)
        return bool(caught >> (number - 1) & 1)
    return callable(signal.getsignal(number))

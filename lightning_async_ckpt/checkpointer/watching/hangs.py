"""Notice on each rank that training stands still, say where, and with `hang_timeout` end the job."""

import faulthandler
import math
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt._util.signal_masks import JOB_SIGNALS
from lightning_async_ckpt._util.units import format_duration

from ..notices import launchers
from ..saving.run import TrainingRun
from . import hang_watchdog, stacks
from .idleness import PATIENT_SECONDS, Idleness, Reason
from .other_ranks import OtherRanks
from .progress import Progress

EXIT_STATUS = 124  # as of `timeout`
_TICK_SECONDS = 1.0
_HEAD_START_SECONDS = 5.0  # that this rank's thread has on the watchdog
_TICKS_TO_ASK_OTHERS = 2  # without a step


class HangWatch:
    """Its thread calls `on_change` when `hung_for` begins or ends, and `on_exit` last of all."""

    def __init__(
        self,
        run: TrainingRun,
        progress: Progress,
        attempt: int,
        timeout: float | None,
        on_change: Callable[[], None],
        on_exit: Callable[[], None],
    ) -> None:
        self.progress, self.hung_for = progress, 0.0
        self._run, self._others, self._timeout = run, OtherRanks(run.ranks.count, attempt), timeout
        self._on_change, self._on_exit = on_change, on_exit
        self._idle, self._stopped = Idleness(timeout), threading.Event()
        self._to_watchdog, self._watchdog = _start_watchdog(run.ranks.rank)
        self._tell_watchdog(PATIENT_SECONDS, self._idle.until_end_of_patience)
        self._thread = threading.Thread(target=self._watch, daemon=True, name="async-ckpt-hangs")
        self._thread.start()

    def stop(self) -> None:
        if self._stopped.is_set():
            return
        self._stopped.set()
        if self._thread is not threading.current_thread():  # where the garbage collector closes a loop
            self._thread.join()
        self.hung_for = 0.0
        self._others.close()
        self._to_watchdog.close()
        if self._watchdog:
            faulthandler.unregister(hang_watchdog.SHOW_STACKS)
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(self._watchdog, signal.SIGKILL)
                os.waitpid(self._watchdog, 0)

    def _watch(self) -> None:
        idle, progress, others = self._idle, self.progress, self._others
        tick, ticks_without_step = min(_TICK_SECONDS, (self._timeout or math.inf) / 8), 0
        own, theirs = progress.look(), 0
        while not self._stopped.wait(tick):  # it counts ticks, so that a suspended job has not hung
            (own_before, own), (theirs_before, theirs) = (own, progress.look()), (theirs, others.signs_of_life)
            ticks_without_step = ticks_without_step + 1 if own[0] == own_before[0] else 0
            if ticks_without_step >= _TICKS_TO_ASK_OTHERS:
                others.exchange(is_busy=own != own_before)
            if (own, theirs) == (own_before, theirs_before):
                idle.note_wait(tick, reason := progress.explain_wait())
                is_expected = reason in (Reason.ONE_OFF, Reason.FIRST_OF_ITS_KIND)
            else:
                self._note_progress()
                is_expected = progress.expects_delay
            is_new = idle.until_report <= 0 and not self.hung_for
            self.hung_for = idle.seconds if is_new or self.hung_for else 0.0
            if is_new:
                self._report()
            if idle.until_exit <= 0:
                self._exit()
            if is_expected:
                self._tell_watchdog(PATIENT_SECONDS, idle.until_end_of_patience)
            else:
                self._tell_watchdog(math.inf if self.hung_for else idle.until_report, idle.until_exit)

    def _note_progress(self) -> None:
        self._idle.note_progress()
        if self.hung_for:
            log.warning("Rank %d goes on, after %s.", self._run.ranks.rank, format_duration(self.hung_for))
            self.hung_for = 0.0
            self._on_change()

    def _tell_watchdog(self, show_after: float, kill_after: float) -> None:
        with suppress(OSError):
            line = f"{show_after + _HEAD_START_SECONDS} {kill_after + _HEAD_START_SECONDS}\n"
            self._to_watchdog.send(line.encode(), socket.MSG_DONTWAIT)

    def _report(self) -> None:
        self._on_change()
        log.warning(
            "Rank %d seems to hang: no step has ended for %s.%s Its threads stand here:\n%s",
            self._run.ranks.rank,
            format_duration(self.hung_for),
            "" if self._timeout else " With hang_timeout, the job would exit so that it can be started again.",
            stacks.describe(self.progress.thread),
        )

    def _exit(self) -> NoReturn:
        """An exception would not reach the stuck thread."""
        grace = min(self._run.saver.settings.grace, threading.TIMEOUT_MAX)
        try:
            self._tell_watchdog(math.inf, grace + _HEAD_START_SECONDS)
            log.error(
                "Rank %d has made no progress for hang_timeout=%g s. It exits with %d once its saves have landed.",
                *(self._run.ranks.rank, self._timeout, EXIT_STATUS),
            )
            (landing := threading.Thread(target=self._land, daemon=True)).start()
            landing.join(grace)
            self._on_exit()
            launchers.kill_started_ranks()
            sys.stdout.flush()
        finally:
            os._exit(EXIT_STATUS)

    def _land(self) -> None:
        for ticket in self._run.saver.pending():
            ticket.ended.wait()
        if self._run.ranks.count > 1:
            self._on_exit()
            self._others.wait_until_all_may_exit()


def _start_watchdog(rank: int) -> tuple[socket.socket, int | None]:
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-I", "-S", hang_watchdog.__file__, str(os.getpid()), str(rank)]
    streams = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0), (os.POSIX_SPAWN_CLOSE, 1)]
    with theirs, suppress(OSError):
        watchdog = os.posix_spawn(command[0], command, os.environ, file_actions=streams, setsigmask=JOB_SIGNALS)
        faulthandler.register(hang_watchdog.SHOW_STACKS, file=2, chain=True)  # whose handler needs no GIL
        return ours, watchdog
    return ours, None

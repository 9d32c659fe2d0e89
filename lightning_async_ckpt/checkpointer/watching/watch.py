"""What a checkpointer tells its heartbeat and its hang watch, and the figures that it gets back."""

import os
import socket
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

import torch

from lightning_async_ckpt.core.ticket import Ticket
from lightning_async_ckpt.errors import CancelledError, CheckpointError, OutageError, OvertakenError
from lightning_async_ckpt.lineage import attempts, pulse, timeline
from lightning_async_ckpt.lineage.pulse import Ending, Pulse
from lightning_async_ckpt.storage import urls
from lightning_async_ckpt.storage.retry import Retry

from ..record.attempt import Attempt
from ..saving.run import TrainingRun
from ..snapshots import Snapshots
from .hangs import HangWatch
from .heartbeat import LAST_WRITE_SECONDS, Heartbeat
from .progress import Progress
from .tally import Point, Tally

_RETRY_SECONDS = 1.0  # the next heartbeat is the next try
_NAMED_SAVES = 4


class Watch:
    """Make it on every rank. Rank 0 has the heartbeat. While training goes on, no method waits for I/O."""

    def __init__(self, run: TrainingRun, attempt: Attempt) -> None:
        self._run, self._attempt, self._started = run, attempt, time.monotonic()
        self._pid, self._machine = os.getpid(), pulse.machine()
        self._tally: Tally | None = None
        self._hangs: HangWatch | None = None
        self._heartbeat: Heartbeat | None = None
        self._stored: list[tuple[str, int, int]] = []  # as in `Pulse.newest`
        self._pending: dict[Ticket, tuple[str, int, int]] = {}
        self._earlier: tuple[float, float] | None = None  # the seconds before this attempt: in kept steps, and in all
        self._ending: tuple[Ending | None, str | None] = None, None
        self._last_upload: Ticket | None = None

    def set_up(self, snapshots: Snapshots) -> None:
        self._snapshots, folder = snapshots, self._attempt.folder
        if self._run.ranks.rank == 0:
            self._store = self._run.saver.access.store(folder).with_retry(Retry(_RETRY_SECONDS))
            self._heartbeat = Heartbeat(self._store, folder, self._pulse, self._read_earlier)

    def begin(self, step: int, modules: Iterable[torch.nn.Module], hang_timeout: float | None) -> None:
        """On the thread that trains, once the attempt has been claimed."""
        attempt = self._attempt
        self._tally = Tally(time.monotonic() - self._started, step)
        self._stored = [(saved.name, saved.step, saved.attempt) for saved in attempt.starting_points()]
        self._earlier = (0.0, 0.0) if attempt.number == 1 else None
        progress, on_exit = Progress(modules, lambda: bool(self._run.saver.pending())), partial(self._say, "hang")
        self._hangs = HangWatch(self._run, progress, attempt.number, hang_timeout, self._beat_soon, on_exit)
        if self._heartbeat:
            self._heartbeat.name = pulse.name_of(attempt.record)
        self._beat_soon()

    def after_batch(self, step: int, now: float, seconds: float) -> None:
        if self._tally and (hangs := self._hangs):
            self._tally.note_batch(now - self._started, step, seconds)
            hangs.progress.note_batch()

    def before(self, phase: str) -> None:
        """A validation, say. The first of each kind may take long."""
        if self._hangs:
            self._hangs.progress.note_phase(phase)

    def note_validation_batch(self) -> None:
        if self._hangs:
            self._hangs.progress.note_validation_batch()

    def after_save(self, ticket: Ticket | None, step: int) -> None:
        if not (ticket and self._tally and self._heartbeat):
            return
        if ticket.for_store:
            self._pending[ticket] = urls.relative(ticket.url, self._attempt.folder), step, self._attempt.number
            self._last_upload = ticket
            self._beat_soon()
        note = partial(self._note_outcome, self._tally, self._tally.last._replace(step=step), ticket.pause)
        if ticket in self._run.saver.operations.tickets:
            ticket.callbacks.append(note)
        else:
            note(ticket)

    def _note_outcome(self, tally: Tally, saved: Point, pause_in_call: float, ticket: Ticket) -> None:
        tally.note_stall(ticket.pause - pause_in_call)
        if ticket.state == "committed" and ticket.for_store:
            tally.note_commit(saved)
            self._stored = [max([self._pending[ticket], *self._stored], key=lambda save: (save[2], save[1]))]
        self._pending.pop(ticket, None)
        if ticket.error:  # which may mean that the run has diverged
            self._beat_soon()

    @property
    def is_running(self) -> bool:
        return bool(self._tally and not self._ending[0])

    def figures(self, step: int = 0) -> dict[str, float]:
        """`step` is for a hook that comes ahead of `after_batch`."""
        if not (self._tally and self._heartbeat):
            return {}
        last, stored = self._tally.last, self._tally.stored
        found: dict[str, float] = {"steps_at_risk": max(step, last.step) - stored.step}
        found["work_at_risk_s"] = max(0.0, last.in_steps - stored.in_steps)
        if earlier := self._earlier:
            found["goodput"] = timeline.share(earlier[0] + last.in_steps, earlier[1] + last.time)
        return found

    def after_last_step(self) -> None:
        """The wait for the last upload is no hang."""
        if self._hangs and os.getpid() == self._pid:
            self._hangs.stop()

    def end(self, ending: Ending | None = None) -> None:
        """Only the first call counts. Without an `ending`, the exception that is ending the job tells it."""
        if os.getpid() != self._pid:  # a fork, such as a loader's worker
            return
        self.after_last_step()
        error = None if ending else self._run.exception or sys.exc_info()[1]
        if isinstance(error, Exception):
            self._say("overtaken" if isinstance(error, OvertakenError) else "error", type(error).__name__)
        else:
            self._say(ending or "interrupted")

    def note_nothing_to_train(self) -> None:
        """The attempt before has stored the last step, but may have been stopped before it could say so."""
        if self._heartbeat:
            (thread := threading.Thread(target=self._mark_finished, daemon=True)).start()
            thread.join(LAST_WRITE_SECONDS)

    def _mark_finished(self) -> None:
        with suppress(CheckpointError):
            pulse.mark_finished(self._store, self._attempt.folder)

    def _say(self, ending: Ending, error: str | None = None) -> None:
        if self._heartbeat and not self._ending[0]:
            self._ending, last = (ending, error), self._last_upload
            is_stuck = last and (last.state == "pending" or isinstance(last.error, OutageError | CancelledError))
            self._heartbeat.stop(may_wait=not is_stuck)

    def _beat_soon(self) -> None:
        if self._heartbeat:
            self._heartbeat.beat_soon()

    def _pulse(self) -> Pulse:
        tally, resumed, (ending, error) = self._tally, self._attempt.resumed, self._ending
        pending = list(self._pending.copy().values())[-_NAMED_SAVES:]
        return Pulse(
            *(socket.gethostname(), self._machine, self._pid, time.time(), time.monotonic() - self._started),
            parent=resumed.attempt if resumed else 0,
            track=tally.track() if tally else [],
            saves=tally.saves if tally else [],
            newest=self._stored + pending,
            is_diverged=self._snapshots.has_diverged,
            hung_for=self._hangs.hung_for if self._hangs else 0.0,
            ending=ending,
            error=error,
        )

    def _read_earlier(self) -> None:
        if self._earlier is None:
            stretches = timeline.read(
                self._store, self._store.children(urls.join(self._attempt.folder, attempts.FOLDER))
            )
            if own := stretches.get(self._attempt.number):
                kept = timeline.seconds_kept(
                    stretches, timeline.kept_until(stretches, own.pulse.parent, own.first_step)
                )
                self._earlier = kept, own.started - min(stretch.started for stretch in stretches.values())

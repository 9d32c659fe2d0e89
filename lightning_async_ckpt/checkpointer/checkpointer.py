"""Save as often as the budget allows, and on a notice. It knows no framework."""

import math
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from .._util.reporting import log
from .._util.units import format_duration
from ..core.ticket import Ticket
from ..distributed.votes import Vote, Votes
from ..errors import NotFiniteError, WaitTimeoutError, redact
from ..format import catalog
from ..settings import Place
from ..storage import urls
from .notices.notice import Notice
from .policies.budget import Policy, Schedule
from .position import randomness
from .position.tracker import Position
from .record.attempt import Attempt, Script
from .record.goodness import Goodness
from .saving.run import TrainingRun

T = TypeVar("T")

_LONG_VALIDATION_SECONDS = 5.0

Save = Callable[[str, dict[str, Any]], Ticket | None]
"""On every rank: save at a URL, with these `SaveOptions`. It returns this rank's ticket, if it has one."""


class Continuous:
    """Make it on every rank. Then `resume`, `start` unless the run has finished, `after_batch`, `end` and `close`."""

    def __init__(
        self, run: TrainingRun, folder: str, policy: Policy, notice: Notice, save: Save, script: Script
    ) -> None:
        self._run, self._folder, self._policy, self.notice, self._save = run, folder, policy, notice, save
        run.continuous, run.notice, run.folder = self, notice, folder
        self._attempt: Attempt | None = None
        self._has_said_outlook = self._has_diverged = False
        notice.listen(run.saver.settings.grace, self.outlook)
        try:
            run.prepare(folder)
        except BaseException:
            self.let_go()
            raise
        run.position = run.position or Position(run.ranks)
        # A URL with a password is never written to a tier.
        self._tiers = run.tiers if redact(folder) == folder else None
        self._votes, self._agreed = Votes(run.ranks), Vote.NONE
        self._ticket: Ticket | None = None  # until its cost is known
        self._snapshot: Ticket | None = None
        self._upload: Ticket | None = None
        self._count = self._last_upload = self._retired = 0  # these number the snapshots
        self._snapshot_step = self._step_in_tiers = 0
        self._call_seconds = self._said_interval = self._saved_at = self._stepped_at = 0.0
        self._schedule = Schedule(policy, 0.0)
        self.validation_seconds: float | None = None
        self._attempt = Attempt(run, folder, policy, script)

    @property
    def attempt(self) -> Attempt:
        assert self._attempt
        return self._attempt

    def resume(self, load: Callable[[Any], T], start: Place | None = None, otherwise: Iterable[str] = ()) -> T | None:
        """What `load` returns; None for a new run. `start` is where the script says that the run begins."""
        return self.attempt.resume(load, start, otherwise)

    def start(self) -> None:
        """When the first step begins."""
        self.attempt.claim()
        self._goodness = Goodness(self._run.state, self._run.ranks)
        self._stepped_at = time.monotonic()
        self._schedule = Schedule(self._policy, self._stepped_at, has_tier=self._tiers is not None)

    def outlook(self) -> str:
        """From any thread: where a restart would go on."""
        if self._run.ranks.rank or not (self._attempt and self._attempt.is_claimed):
            return "A restart goes on from the run's newest good checkpoint."
        url, step = self._attempt.newest() or ("step 0", None)
        upload = self._upload
        if upload and upload.state == "committed":
            url, step = upload.url, upload.step
        text = f"A restart goes on from {url}" if step is None else f"A restart goes on from step {step}, at {url}"
        if upload and upload.state == "pending":
            text += f", or from step {upload.step} if its upload ends"
        if self._step_in_tiers > (step or 0):
            text += f", or from step {self._step_in_tiers} if it finds the tiers"
        return redact(f"{text}.")

    def after_batch(self, step: int, is_between_steps: bool = True, validation_follows: bool = False) -> Vote:
        """On every rank. If the result has STOP, the step is committed and the caller should exit."""
        now, schedule = time.monotonic(), self._schedule
        schedule.note_step(now - self._stepped_at, is_uploading=self._ticket is not None or self._is_uploading())
        if self._ticket and self._is_settled(self._ticket):
            self._account_for(self._ticket)
        agreed = self._votes.result(self._vote(now))
        self._agreed |= agreed & (Vote.STOP | Vote.REQUEUE)
        if is_between_steps and self._agreed:
            self.finish(step)
            return self._agreed
        self._retire(agreed)
        # Nothing can be saved during a validation, and a notice may not outlast it.
        is_wanted = agreed & Vote.DUE or (validation_follows and agreed & Vote.LONG_VALIDATION)
        if is_between_steps and is_wanted and not agreed & Vote.BUSY:
            if self._tiers and agreed & Vote.NOT_IN_TIER:
                self._tiers.drop(self._folder, self._count)
            is_upload_wanted = agreed & Vote.UPLOAD_DUE and not agreed & Vote.UPLOADING
            self._save_step(step, for_store=bool(is_upload_wanted or not self._tiers))
        self._stepped_at = now = time.monotonic()
        self._votes.cast(self._vote(now))
        return Vote.NONE

    def _vote(self, now: float) -> Vote:
        vote, run = self.notice.vote, self._run
        if run.ranks.rank == 0 and self._schedule.is_due(now):
            vote |= Vote.DUE
        if run.ranks.rank == 0 and self._schedule.is_upload_due(now):
            vote |= Vote.UPLOAD_DUE
        # The arena holds two snapshots, and a third would wait for the store.
        if self._ticket or sum(t.action == "save" and not t.released.is_set() for t in run.saver.pending()) > 1:
            vote |= Vote.BUSY
        if self._is_uploading():
            vote |= Vote.UPLOADING
        if self._snapshot and (self._ticket or not self._snapshot.spilled):
            vote |= Vote.NOT_IN_TIER
        if self._upload and self._upload.state != "committed":
            vote |= Vote.NOT_IN_STORE
        if (self.validation_seconds or 0) > _LONG_VALIDATION_SECONDS:
            vote |= Vote.LONG_VALIDATION
        return vote

    def _is_settled(self, ticket: Ticket) -> bool:
        """Whether the next snapshot may follow it."""
        if self._tiers and ticket.spilled:
            return not self._tiers.is_copying(ticket)
        return ticket.ended.is_set()

    def _uploads(self) -> list[Ticket]:
        recovered = self._tiers.recovery.tickets if self._tiers and not self._last_upload else []
        return [
            t
            for t in (*recovered, self._upload)
            if t and catalog.CONTINUOUS.fullmatch(urls.relative(t.url, self._folder))
        ]

    def _is_uploading(self) -> bool:
        return any(ticket.state == "pending" for ticket in self._uploads())

    def _retire(self, agreed: Vote) -> None:
        """Older snapshots go once a newer one is whole on all ranks, in the tiers or in the store."""
        whole = 0 if agreed & Vote.NOT_IN_STORE else self._last_upload
        whole = whole if agreed & Vote.NOT_IN_TIER else self._count
        if self._tiers and whole > self._retired:
            self._tiers.retire(self._folder, self.attempt.number, before=whole)
            self._retired = whole
            self._step_in_tiers = self._step_in_tiers if agreed & Vote.NOT_IN_TIER else self._snapshot_step

    def expect_validation(self, batches: float) -> None:
        """Until one has been timed. A batch of it takes about a third of a step."""
        if self.validation_seconds is None and (seconds := self._schedule.step_seconds):
            self.validation_seconds = batches * seconds / 3

    def _account_for(self, ticket: Ticket) -> None:
        schedule, self._ticket = self._schedule, None
        schedule.note_commit(self._call_seconds + ticket.pause)
        if self._run.ranks.rank == 0 and not self._said_interval / 2 <= schedule.interval <= 2 * self._said_interval:
            self._said_interval = schedule.interval
            seconds = time.monotonic() - self._saved_at
            at_risk = max(schedule.interval, seconds) + seconds
            log.info(
                "A checkpoint costs %.0f ms, so one is saved every %.1f s. A failure without notice loses up to %s.",
                *(schedule.cost * 1000, schedule.interval, format_duration(math.ceil(at_risk))),
            )

    def _save_step(self, step: int, urgent: bool = False, for_store: bool = True) -> None:
        self._saved_at = started = time.monotonic()
        self._count += 1
        options: dict[str, Any] = {"overlap": True, "urgent": urgent, "for_store": for_store, "number": self._count}
        options |= {
            "attempt": self.attempt.number,
            "must_be": self._goodness.must_be,
            "trained": self._goodness.tensors(),
        }
        self._ticket = self._snapshot = ticket = self._save(self.attempt.url_for(step), options)
        self._snapshot_step, self._call_seconds = step, time.monotonic() - started - (ticket.pause if ticket else 0)
        self._schedule.note_save(started, for_store)
        if for_store:
            self._upload, self._last_upload = ticket, self._count
        if ticket and ticket in self._run.saver.operations.tickets:
            ticket.callbacks.append(partial(self._note_outcome, step))
        elif ticket:
            self._note_outcome(step, ticket)

    def _note_outcome(self, step: int, ticket: Ticket) -> None:
        is_first = self._run.ranks.rank == 0
        if ticket.state == "committed":
            self._has_diverged = False
            if ticket.for_store and is_first:
                self.attempt.note_commit(ticket.url, step)
        # Of a save for the store, rank 0 hears whichever rank has refused it.
        elif isinstance(ticket.error, NotFiniteError) and (is_first or not ticket.for_store) and not self._has_diverged:
            self._has_diverged = True
            log.error(
                "The state at step %d is not finite: a trained parameter or the optimizer's state holds NaN or "
                "infinity. Nothing is saved or removed while that lasts. %s",
                *(step, self.outlook()),
            )

    def finish(self, step: int | None) -> None:
        """On every rank: commit `step` ahead of all older saves, and then those."""
        run = self._run
        run.catch_up()
        if step is not None:
            self._save_step(step, urgent=True)
        run.saver.operations.hurry()
        try:
            run.drain(run.saver.settings.grace if self._agreed else None)
        except WaitTimeoutError as error:  # the previous checkpoint is whole, and the process must go all the same
            log.error("%s", error)
            run.saver.close()
        if self._agreed and run.ranks.rank == 0:
            self._has_said_outlook = True
            log.info("Stopping on a notice. %s", self.outlook())
        elif self._upload and self._upload.state != "committed":
            self._say_outlook()

    def end(self, step: int | None) -> Vote:
        """On every rank, once training is over: commit its last state, unless that is stored."""
        self._votes.result(Vote.NONE)
        self._hear_notices()
        self.finish(step)
        self._hear_notices()  # or one that came during the upload would let the script go on to its next fold
        self._votes.close()
        return self._agreed

    def _hear_notices(self) -> None:
        self._votes.cast(self.notice.vote)
        self._agreed |= self._votes.result(self.notice.vote)

    def close(self, has_trained: bool = True) -> None:
        """On every rank, once nothing is pending. Raises SettingsError if training nothing was a mistake."""
        self.let_go()
        self._votes.close()
        if not (has_trained and self.attempt.is_claimed):
            self.attempt.train_nothing()
            # What the script does next, such as its next fold, draws what it would have drawn after training.
            if self._run.position and (record := self._run.position.loaded):
                randomness.restore(record["random"])
        is_behind = self._last_upload < self._count or any(ticket.state != "committed" for ticket in self._uploads())
        if self._tiers and not self._run.ranks.any(is_behind):  # the store has the last step, so the tiers need none
            self._tiers.retire(self._folder, self.attempt.number, before=math.inf, wait=True)

    def abandon(self) -> None:
        """Training has ended some other way than by `end` and `close`. It makes no collective."""
        self.let_go()
        if self._attempt and self._attempt.is_claimed:
            self._say_outlook()

    def let_go(self) -> None:
        self.notice.stop_listening()
        self._run.saver.operations.claim = None

    def _say_outlook(self) -> None:
        if self._run.ranks.rank == 0 and not self._has_said_outlook:
            self._has_said_outlook = True
            log.warning("Training has ended without a checkpoint of its last step. %s", self.outlook())

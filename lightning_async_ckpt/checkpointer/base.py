"""The life of a run. It knows no framework."""

import math
import time
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, NoReturn, TypeVar

from .._util.reporting import log
from .._util.units import format_duration
from ..distributed.votes import Vote, Votes
from ..errors import WaitTimeoutError
from ..settings import Place
from .notices.cloud import CloudWatch
from .notices.notice import Notice
from .policies.budget import Budget
from .policies.intervals import Intervals
from .policies.policy import Policy
from .position import randomness
from .position.tracker import Position
from .publishing import Publisher
from .record.attempt import Attempt
from .record.goodness import Goodness
from .saving.run import TrainingRun
from .series import Series
from .snapshots import Snapshots
from .subject import Extras, Subject
from .watching.watch import Watch

T = TypeVar("T")


class BaseCheckpointer:
    """Resumes a run, saves it as the policy says, and stops it on a notice. An adapter calls it on every rank:

        checkpointer.set_up()
        checkpointer.resume(load)
        checkpointer.begin(step)                # unless the run had finished
        checkpointer.after_batch(step)          # after each
        checkpointer.end(step)
        checkpointer.close()                    # after an exception, `abandon()` in place of these two

    It saves by the policy's budget unless `has_budget` is false, and also at the script's own `intervals`.
    """

    def __init__(
        self,
        run: TrainingRun,
        subject: Subject,
        series: Series,
        policy: Policy,
        notice: Notice,
        intervals: Intervals | None = None,
        has_budget: bool = True,
    ) -> None:
        self.run, self.series, self.notice, self.position = run, series, notice, Position(run.ranks)
        self._subject, self._policy, self._has_budget = subject, policy, has_budget
        self.intervals, self._budget = intervals or Intervals(), Budget(policy, 0.0)
        self.attempt = Attempt(run, subject, series, policy)
        self.watch = Watch(run, self.attempt)
        self.publisher = Publisher(run, self.attempt, policy, fold=self.attempt.folder.removeprefix(series.folder))
        self._agreed, self._cloud = Vote.NONE, CloudWatch(notice, policy.watch, policy.watch_endpoint)
        self._has_begun = self._has_unsaved_work = self._has_said_outlook = False
        self._call_seconds = self._said_interval = self._saved_at = self._stepped_at = 0.0

    def set_up(self) -> None:
        """Listen for notices from now on, and fail now if the run's folder cannot be used."""
        self.notice.listen(self.run.saver.settings.grace, self.outlook)
        self._cloud.start()
        try:
            self.run.prepare(self.attempt.folder)
            self.publisher.check()
        except BaseException:
            self.let_go()
            raise
        self.position.follow_all_loaders()
        self._votes, self._snapshots = Votes(self.run.ranks), Snapshots(self.run, self.attempt)
        self.watch.set_up(self._snapshots)

    def resume(self, load: Callable[[Any], T], start: Place | None = None, otherwise: Iterable[str] = ()) -> T | None:
        """Returns what `load` does, or None for a new run. `start` is where the script says that the run begins."""

        def load_afresh(url: Any) -> T:
            self.position.loaded = None  # a damaged checkpoint may have come this far
            return load(url)

        return self.attempt.resume(
            load_afresh, start, chain(self.series.other_checkpoints(self.attempt.folder), otherwise)
        )

    def begin(self, step: int) -> None:
        """When the first step begins. From here on, earlier jobs can neither commit nor remove."""
        self.attempt.claim()
        self.attempt.announce_resume()
        self.run.find_helpers(self.attempt.folder)
        self.notice.expect_steps()
        self.position.before_first_step(self._subject.modules())
        self._goodness, self._has_begun = Goodness(self.run.state, self.run.ranks), True
        self._stepped_at = now = time.monotonic()
        self._budget = Budget(self._policy, now, has_tier=self._snapshots.tiers is not None)
        self.intervals.start_over(step, now)
        self.watch.begin(step, self._subject.modules(), self._policy.hang_timeout)

    @property
    def figures(self) -> dict[str, float]:
        """On rank 0, for your logger: `goodput`, `steps_at_risk` and `work_at_risk_s`. It costs no I/O.

        The dictionary is empty on other ranks, and before the first step.

            wandb.log({"loss": loss} | run.figures)
        """
        return self.watch.figures()

    def outlook(self) -> str:
        """From any thread: where a restart would go on."""
        if self.run.ranks.rank or not self._has_begun:
            return "A restart goes on from the run's newest good checkpoint."
        return self._snapshots.outlook()

    def after_batch(self, step: int, is_between_steps: bool = True) -> None:
        """`step` counts the optimizer's steps. On a notice it commits this one, and exits."""
        now, snapshots, self._has_unsaved_work = time.monotonic(), self._snapshots, True
        self._budget.note_step(now - self._stepped_at, is_uploading=snapshots.is_working)
        self.intervals.note_batch(step)
        self.watch.after_batch(step, now, now - self._stepped_at)
        if ticket := snapshots.take_settled():
            self._account_for(ticket.pause)
        agreed = self._votes.result(self._vote(now))
        self._agreed |= agreed & (Vote.STOP | Vote.REQUEUE)
        if is_between_steps and self._agreed:
            self._finish(step)
            self._leave()
        snapshots.retire(agreed)
        self.publisher.after_batch(now)
        if is_between_steps:
            self._save_if_due(step, agreed)
        self._stepped_at = now = time.monotonic()
        self._votes.cast(self._vote(now))

    def _vote(self, now: float) -> Vote:
        vote = self.notice.vote | self._cloud.vote | self._snapshots.vote()
        if self.run.ranks.rank == 0 and self._budget.is_due(now):
            vote |= Vote.DUE
        if self.run.ranks.rank == 0 and self._budget.is_upload_due(now):
            vote |= Vote.UPLOAD_DUE
        return vote

    def _save_if_due(self, step: int, agreed: Vote) -> None:
        intervals, ranks = self.intervals, self.run.ranks
        if agreed & Vote.WARNED:
            intervals.is_due, self._cloud.vote = True, Vote.NONE
        if intervals.seconds is not None:  # clocks differ
            intervals.is_due |= ranks.any(ranks.rank == 0 and intervals.has_elapsed(time.monotonic()))
        if self.notice.has_new_warning(ranks):
            self._save_on_warning(step)
        elif intervals.is_due:
            self.save_step(step)
        elif self._has_budget and agreed & Vote.DUE and not agreed & Vote.BUSY:
            self._snapshots.drop_incomplete(agreed)
            is_upload_wanted = agreed & Vote.UPLOAD_DUE and not agreed & Vote.UPLOADING
            self.save_step(step, for_store=bool(is_upload_wanted or not self._snapshots.tiers))

    def _save_on_warning(self, step: int) -> None:
        self.save_step(step, urgent=True)
        self.run.saver.operations.hurry()
        self.run.drain()  # with training paused, the upload has full priority

    def _account_for(self, pause: float) -> None:
        budget = self._budget
        budget.note_commit(self._call_seconds + pause)
        is_news = not self._said_interval / 2 <= budget.interval <= 2 * self._said_interval
        if self._has_budget and is_news and self.run.ranks.rank == 0:
            self._said_interval = budget.interval
            seconds = time.monotonic() - self._saved_at
            at_risk = max(budget.interval, seconds) + seconds
            log.info(
                "A checkpoint costs %.0f ms, so one is saved every %.1f s. A failure without notice loses up to %s.",
                *(budget.cost * 1000, budget.interval, format_duration(math.ceil(at_risk))),
            )

    def save_step(self, step: int, urgent: bool = False, for_store: bool = True) -> None:
        """Between two steps: save now. Unless it is `for_store`, it goes no further than the tiers."""
        self._saved_at = started = time.monotonic()
        url, number = self.attempt.url_for(step), self._snapshots.count + 1
        options: dict[str, Any] = {"overlap": True, "urgent": urgent, "for_store": for_store, "number": number}
        options |= {"must_be": self._goodness.must_be, "trained": self._goodness.tensors()}
        # One that is made on a notice lands even so, for the next attempt to find.
        options |= {
            "attempt": self.attempt.number,
            "disposable": self.series.is_disposable and for_store and not urgent,
        }
        extras = self._extras()  # its gather comes first, or rank 0 would wait there for the helpers
        options["helpers"] = self.run.lend(url) if for_store else None
        ticket = self._subject.save(url, extras, options)
        self._snapshots.add(ticket, step, for_store)
        self.watch.after_save(ticket, step)
        if for_store:
            self.series.after_save(url, ticket)
            self.publisher.follow(ticket)
            self.intervals.start_over(step, time.monotonic())
            self._has_unsaved_work = False
        self._call_seconds = time.monotonic() - started - (ticket.pause if ticket else 0)
        self._budget.note_save(started, for_store)

    def _extras(self) -> Extras:
        return {}

    def _finish(self, step: int | None) -> None:
        """Commit `step` and all older saves. It goes first, unless the script has asked for each of them."""
        run, is_urgent = self.run, self._has_budget or bool(self._agreed)
        self.watch.after_last_step()
        self.publisher.cancel()
        run.catch_up()
        if step is not None:
            self.save_step(step, is_urgent)
        if is_urgent:
            run.saver.operations.hurry()
        try:
            run.drain(run.saver.settings.grace if self._agreed else None)
        except WaitTimeoutError as error:  # the previous checkpoint is whole, and the process must go all the same
            log.error("%s", error)
            run.saver.close()
        else:
            self.series.after_last_commit()
        if self._agreed and run.ranks.rank == 0:
            self._has_said_outlook = True
            log.info("Stopping on a notice. %s", self.outlook())
        elif self._snapshots.lacks_last_upload:
            self._say_outlook()

    def end(self, step: int | None) -> None:
        """Training is over: commit its last `step`, or with None only what is pending. On a notice it exits."""
        self._votes.result(Vote.NONE)
        self._hear_notices()
        needs_last_step = self._has_unsaved_work and (self._agreed or self._policy.publish)
        self._finish(step if self._has_budget or self.intervals.is_due or needs_last_step else None)
        if self._has_begun and not self._agreed:
            self.publisher.publish_last(self.notice, has_claimed=True)
        self._hear_notices()  # or one that came during the upload would let the script go on to its next fold
        self._votes.close()
        self.watch.end("notice" if self._agreed and self._snapshots.lacks_last_upload else "finished")
        if self._agreed:
            self._leave()

    def _hear_notices(self) -> None:
        self._votes.cast(self.notice.vote)
        self._agreed |= self._votes.result(self.notice.vote)

    def _leave(self) -> NoReturn:
        self.watch.end("notice")
        self.notice.leave(self._agreed, self.run.ranks.rank)

    def close(self) -> None:
        """Once nothing is pending. Raises SettingsError if training nothing was a mistake."""
        self.let_go()
        self._votes.close()
        if not self._has_begun:
            self.attempt.train_nothing()
            self.watch.note_nothing_to_train()
            self.attempt.announce_resume(is_final=True)
            self.series.after_last_commit()
            self.publisher.publish_last(self.notice, has_claimed=False)  # the last job may not have come to it
            # What the script does next, such as its next fold, draws what it would have drawn after training.
            if record := self.position.loaded:
                randomness.restore(record["random"])
        self._snapshots.retire_all()

    def abandon(self) -> None:
        """Training has ended some other way than by `end` and `close`. It makes no collective."""
        self.let_go()
        if self._has_begun:
            self._say_outlook()

    def let_go(self) -> None:
        """Give back the signals, and the title to the run."""
        self.watch.end()
        self._cloud.stop()
        self.notice.stop_listening()
        self.publisher.cancel()
        self.position.close()
        self.run.saver.operations.claim = None

    def _say_outlook(self) -> None:
        if self.run.ranks.rank == 0 and not self._has_said_outlook:
            self._has_said_outlook = True
            log.warning("Training has ended without a checkpoint of its last step. %s", self.outlook())

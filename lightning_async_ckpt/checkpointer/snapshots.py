"""Follow one attempt's snapshots through the tiers and into the store."""

import math
from functools import partial

from .._util.reporting import log
from ..core.ticket import Ticket
from ..distributed.votes import Vote
from ..errors import NotFiniteError, redact
from .record.attempt import Attempt
from .saving.run import TrainingRun


class Snapshots:
    """Each rank knows only its own part, so it gives its `vote`, and acts on what the ranks have `agreed`."""

    def __init__(self, run: TrainingRun, attempt: Attempt) -> None:
        self._run, self._attempt, self._folder = run, attempt, attempt.folder
        # A URL with a password is never written to a tier.
        self.tiers = run.tiers if redact(self._folder) == self._folder else None
        self.count = self._last_upload = self._retired = 0  # these number the snapshots
        self._newest: Ticket | None = None
        self._unsettled: Ticket | None = None  # the newest, until the next may follow it
        self._upload: Ticket | None = None
        self._newest_step = self._step_in_tiers = 0
        self.has_diverged = False

    def add(self, ticket: Ticket | None, step: int, for_store: bool) -> None:
        self.count += 1
        self._unsettled, self._newest, self._newest_step = ticket, ticket, step
        if for_store:
            self._upload, self._last_upload = ticket, self.count
        if ticket and ticket in self._run.saver.operations.tickets:
            ticket.callbacks.append(partial(self._note_outcome, step))
        elif ticket:
            self._note_outcome(step, ticket)

    def _note_outcome(self, step: int, ticket: Ticket) -> None:
        is_first = self._run.ranks.rank == 0
        if ticket.state == "committed":
            self.has_diverged = False
            if ticket.for_store and is_first:
                self._attempt.note_commit(ticket.url, step, ticket.started_at)
        # Of a save for the store, rank 0 hears whichever rank has refused it.
        elif isinstance(ticket.error, NotFiniteError) and (is_first or not ticket.for_store) and not self.has_diverged:
            self.has_diverged = True
            log.error(
                "The state at step %d is not finite: a trained parameter or the optimizer's state holds NaN or "
                "infinity. Nothing is saved or removed while that lasts. %s",
                *(step, self.outlook()),
            )

    def take_settled(self) -> Ticket | None:
        """The newest snapshot, once: when it is in the tiers and on the peers, or else has ended."""
        if ticket := self._unsettled:
            is_open = self.tiers.is_copying(ticket) if self.tiers and ticket.spilled else not ticket.ended.is_set()
            self._unsettled, ticket = (ticket, None) if is_open else (None, ticket)
        return ticket

    def _uploads(self) -> list[Ticket]:
        recovered = self.tiers.recovery.tickets if self.tiers and not self._last_upload else []
        return [ticket for ticket in (*recovered, self._upload) if ticket and self._attempt.owns(ticket.url)]

    def _is_uploading(self) -> bool:
        return any(ticket.state == "pending" for ticket in self._uploads())

    @property
    def is_working(self) -> bool:
        return self._unsettled is not None or self._is_uploading()

    @property
    def lacks_last_upload(self) -> bool:
        return bool(self._upload and self._upload.state != "committed")

    def vote(self) -> Vote:
        vote, pending = Vote.NONE, self._run.saver.pending()
        # The arena holds two snapshots, and a third would wait for the store.
        if self._unsettled or sum(t.action == "save" and not t.released.is_set() for t in pending) > 1:
            vote |= Vote.BUSY
        if self._is_uploading():
            vote |= Vote.UPLOADING
        if self._newest and (self._unsettled or not self._newest.spilled):
            vote |= Vote.NOT_IN_TIER
        if self.lacks_last_upload:
            vote |= Vote.NOT_IN_STORE
        return vote

    def retire(self, agreed: Vote) -> None:
        """Older snapshots go once a newer one is whole on all ranks, in the tiers or in the store."""
        whole = 0 if agreed & Vote.NOT_IN_STORE else self._last_upload
        whole = whole if agreed & Vote.NOT_IN_TIER else self.count
        if self.tiers and whole > self._retired:
            self.tiers.retire(self._folder, self._attempt.number, before=whole)
            self._retired = whole
            self._step_in_tiers = self._step_in_tiers if agreed & Vote.NOT_IN_TIER else self._newest_step

    def drop_incomplete(self, agreed: Vote) -> None:
        if self.tiers and agreed & Vote.NOT_IN_TIER:
            self.tiers.drop(self._folder, self.count)

    def retire_all(self) -> None:
        """On every rank, once nothing is pending. If the store has the last step, the tiers need none."""
        is_behind = self._last_upload < self.count or any(ticket.state != "committed" for ticket in self._uploads())
        if self.tiers and not self._run.ranks.any(is_behind):
            self.tiers.retire(self._folder, self._attempt.number, before=math.inf, wait=True)

    def outlook(self) -> str:
        """On rank 0, from any thread: where a restart would go on."""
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

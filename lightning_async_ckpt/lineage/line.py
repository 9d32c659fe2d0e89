"""Which checkpoint a run resumes, what it names the next, and which ones may go. A state machine without I/O.

"Newest" means the latest attempt, and in it the latest step. So nothing that an earlier attempt still stores can pass
a later one, and no clock has a say.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from .milestones import Period
from .record import Record, Start


@dataclass(frozen=True, slots=True)
class Saved:
    name: str
    step: int
    attempt: int  # 0 if it is from before runs had records
    taken: float = 0.0  # orders only those, and dates the others for `keep_every`
    is_stored: bool = True  # if not, it is only in the tiers
    problem: str | None = None  # why not even its attempt can be read
    is_rotated: bool = True  # if not, it is one of the script's own saves: good to resume, but not ours to remove

    @property
    def order(self) -> tuple[int, float]:
        return self.attempt, self.step if self.attempt else self.taken


class Line:
    """One attempt's view of a run: `candidates` and `reject`, then `claim`, then `name_for` and `commit`.

    `start` is the checkpoint that the script asks for. Its `place` is a bare name if it lies in the run's folder.
    """

    def __init__(self, record: Record, found: Iterable[Saved], start: Start | None = None) -> None:
        self._found = {saved.name: saved for saved in found}
        self.attempt = 1 + max([record.attempt, *(saved.attempt for saved in self._found.values())])
        self._reserved: frozenset[str] = frozenset()
        self.record = record
        # Nothing came of that beginning, or it has been deleted.
        if record.start and not (start or self._found or record.origin):
            self.record = self.abandon()
        if start and not (self.record.start and self.record.start.is_same(start)):
            # A script that passes the newest checkpoint itself does not go back.
            own = [saved for saved in self.candidates() if not saved.is_rotated]
            goes_on = start.place in [saved.name for saved in (*self.candidates()[:1], *own[:1])]
            self.record = replace(self.record, start=start)
            if not goes_on:
                self.record = replace(self.record, line=self.attempt, milestones={}, times={}, origin=None)

    def abandon(self) -> Record:
        """The record from which a new line begins, at step 0."""
        return Record(self.record.attempt, line=self.attempt, rollback=self.record.rollback)

    def find(self, name: str) -> Saved | None:
        return self._found.get(name)

    def _all(self) -> list[Saved]:
        return list(self._found.values())  # a copy, since another thread may ask for the candidates

    def damaged(self) -> list[Saved]:
        return [s for s in self._all() if s.problem or self.record.damaged.get(s.name) == s.attempt]

    def abandoned(self) -> list[Saved]:
        return [saved for saved in self._sound() if not self._is_on_line(saved)]

    def _is_on_line(self, saved: Saved) -> bool:
        return saved.attempt >= self.record.line or saved.name == self.record.origin

    def candidates(self) -> list[Saved]:
        """The good checkpoints of the current line, newest first."""
        own = (saved for saved in self._sound() if self._is_on_line(saved))
        return sorted(own, key=lambda saved: saved.order, reverse=True)

    def _sound(self) -> list[Saved]:
        damaged = set(self.damaged())
        return [saved for saved in self._all() if saved not in damaged]

    def reject(self, saved: Saved) -> None:
        """It has turned out to be damaged."""
        milestones = {name: attempt for name, attempt in self.record.milestones.items() if name != saved.name}
        self.record = replace(
            self.record, damaged=self.record.damaged | {saved.name: saved.attempt}, milestones=milestones
        )

    def claim(
        self,
        keep: int,
        keep_every: int | None,
        periods: tuple[Period, ...] = (),
        now: float = 0.0,
        is_offline: bool = False,
    ) -> Record:
        """Training begins, from the first candidate. Returns the record of the new attempt.

        If it `is_offline`, it has not seen what the store holds, and passes on all that the last record knew of that.
        """
        record, stored = self.record, self._stored()
        # The other snapshots in the tiers will never be uploaded.
        resumed = self.candidates()[:1]
        self._found = {name: saved for name, saved in self._found.items() if saved.is_stored or saved in resumed}
        kept = [saved for saved in stored if record.milestones.get(saved.name) == saved.attempt]
        if record.attempt:
            kept = _with_milestones(kept, [s for s in stored if s.attempt == record.attempt], record.keep_every)
        else:  # nothing says why the older ones have stayed
            kept = stored[:-keep]
        kept = _with_milestones(kept, stored, keep_every)
        # Only the same rule thins out what it has kept.
        kept += self._by_time(stored, [period for period in record.periods if not (period.most and period in periods)])
        times = {saved.name: self._time_of(saved) for saved in kept if periods}
        present = {str(saved.attempt) for saved in self._all()}
        offsets = {key: offset for key, offset in record.offsets.items() if is_offline or key in present}
        damaged = {saved.name: saved.attempt for saved in self.damaged() if not saved.problem}
        milestones = {saved.name: saved.attempt for saved in kept}
        if is_offline:
            milestones, times, damaged = record.milestones | milestones, record.times | times, record.damaged | damaged
            periods = tuple(sorted({*record.periods, *periods}))
        offsets[str(self.attempt)] = sum(map(self._time_of, resumed)) - now
        record = replace(record, periods=periods, times=times, offsets=offsets if periods else {})
        self.record = replace(
            record, attempt=self.attempt, keep_every=keep_every, milestones=milestones, damaged=damaged
        )
        self._reserved = frozenset([*milestones, *(saved.name for saved in self.abandoned()), *self.record.start_names])
        return self.record

    def _stored(self) -> list[Saved]:
        """Oldest first."""
        stored = (saved for saved in reversed(self.candidates()) if saved.is_stored and saved.is_rotated)
        return [saved for saved in stored if saved.name != self.record.origin]

    def _time_of(self, saved: Saved) -> float:
        """The seconds that the run had trained, or 0 if it is from before they were counted."""
        if saved.name in self.record.times:
            return self.record.times[saved.name]
        offset = self.record.offsets.get(str(saved.attempt))
        return 0.0 if offset is None else saved.taken + offset

    def _by_time(self, stored: list[Saved], periods: Iterable[Period]) -> list[Saved]:
        timed = [(saved, time) for saved in stored if (time := self._time_of(saved))]
        return [saved for period in periods for saved in period.choose(timed)]

    def _milestones_among(self, stored: list[Saved]) -> list[Saved]:
        kept = [saved for saved in stored if saved.name in self.record.milestones]
        kept = _with_milestones(kept, [s for s in stored if s.attempt == self.attempt], self.record.keep_every)
        return kept + self._by_time(stored, self.record.periods)

    def name_for(self, step: int, may_be_taken: bool = False) -> str:
        """The same on every rank. It is never the name of a checkpoint that must stay."""
        name = f"continuous-{step}.ckpt"
        return f"continuous-{step}-v{self.attempt}.ckpt" if may_be_taken or name in self._reserved else name

    def is_milestone(self, step: int, taken: float) -> bool:
        """Whether such a save of this attempt would become one."""
        saved = Saved("", step, self.attempt, taken)
        return saved in self._milestones_among(sorted([*self._stored(), saved], key=lambda each: each.order))

    def add_unrotated(self, name: str, step: int, taken: float) -> None:
        """In place of `commit`, for a save that the framework removes."""
        self._found[name] = Saved(name, step, self.attempt, taken, is_rotated=False)

    def commit(self, name: str, step: int, keep: int, taken: float = 0.0) -> list[str]:
        """The store has got a save of this attempt. Returns the names to remove."""
        self._found[name] = Saved(name, step, self.attempt, taken)
        stored = self._stored()
        if len(stored) < keep:
            return []
        staying = self._reserved.union(saved.name for saved in self._milestones_among(stored))
        older = [saved for saved in self.candidates() if saved.order < stored[-keep].order]
        obsolete = [saved.name for saved in older if saved.is_rotated and saved.name not in staying]
        for other in obsolete:
            del self._found[other]
        return obsolete


def _with_milestones(kept: list[Saved], others: list[Saved], every: int | None) -> list[Saved]:
    """Adds the first of `others` at or after each multiple of `every` that has none yet."""
    if not every:
        return kept
    covered = {0, *(saved.step // every for saved in kept)}
    firsts = {saved.step // every: saved for saved in reversed(others)}
    return kept + [saved for multiple, saved in firsts.items() if multiple not in covered]

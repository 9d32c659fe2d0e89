"""One start of a run: resume it, refuse another experiment, claim it, and keep the right checkpoints.

The decisions are those of `lineage`. This brings them the store, the tiers and the ranks.
"""

import socket
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any, TypeVar

from lightning_async_ckpt._util.patching import shadowed
from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt.core.saver import Saver
from lightning_async_ckpt.errors import CorruptCheckpointError, SettingsError, redact
from lightning_async_ckpt.lineage import attempts, experiment, listing, rollback
from lightning_async_ckpt.lineage.line import Line, Saved
from lightning_async_ckpt.lineage.milestones import KeepEvery
from lightning_async_ckpt.lineage.record import Record, Start
from lightning_async_ckpt.recovery.fallback import load_first_whole
from lightning_async_ckpt.settings import ALLOW_CHANGES, Place
from lightning_async_ckpt.storage import urls

from ..policies.policy import Policy
from ..saving.run import TrainingRun
from ..series import Series
from ..subject import Subject
from . import description, folds, model
from .goodness import has_nan

T = TypeVar("T")


def newest_first(saver: Saver, folder: str) -> list[str]:
    """The checkpoints of the run's current line, for whoever only loads one."""
    store = saver.store(folder)
    record = attempts.newest(store, folder)
    line = Line(record, listing.saved_in(store, folder, record))
    return [urls.join(folder, saved.name) for saved in line.candidates()] or _start_of(line, folder)


def _start_of(line: Line, folder: str) -> list[str]:
    start = None if line.record.origin else line.record.start
    return [start.place if "/" in start.place else urls.join(folder, start.place)] if start else []


class _TiersChangedError(Exception):
    """A damaged snapshot has been dropped. There may be a copy of it, on a peer or in the store."""


class Attempt:
    """Make it on every rank, and call its methods on every rank unless they say otherwise."""

    def __init__(self, run: TrainingRun, subject: Subject, series: Series, policy: Policy) -> None:
        self._run, self._subject, self._series, self._policy = run, subject, series, policy
        self.folder, self._follows_another = folds.place(series.folder, subject.earlier_runs, series.splits_folds)
        self._allows_changes = policy.allow_changes
        self._is_offline = self._begins_anew = False
        self._line = Line(Record(), ())
        self._loaded: str | None = None
        self.resumed: Saved | None = None  # if it lies in the run's folder
        self.record = Record()  # from the claim on
        self._own: experiment.Description = {"ranks": run.ranks.count, "seed": description.seed()}
        chosen = {name: value for name, value in subject.hyperparameters.items() if name not in subject.searched}
        self._own["hyperparameters"] = description.hyperparameters_of(chosen)
        self._resumed: experiment.Description = {}  # of the job that saved what this one has loaded

    @property
    def number(self) -> int:
        return self._line.attempt

    def url_for(self, step: int) -> str:
        may_be_taken = self._is_offline and self._line.record.line > 1  # by an abandoned line, which we cannot list
        return urls.join(self.folder, self._series.name_for(self._line, step, may_be_taken))

    def owns(self, url: str) -> bool:
        return urls.is_inside(url, self.folder) and self._series.owns(urls.relative(url, self.folder))

    def _candidates(self) -> list[str]:
        return [urls.join(self.folder, saved.name) for saved in self._line.candidates()]

    def start_over(self) -> None:
        """Ahead of `resume`, or in its place: abandon the run's current line."""
        self._begins_anew = True
        self._look(None)

    def _look(self, start: Place | None) -> None:
        self._is_offline = self.folder in self._run.saver.view.unreachable
        self._own["shapes"] = description.shapes_of(self._subject.modules())
        self._line = self._run.ranks.from_first(lambda: self._read(start))

    def resume(self, load: Callable[[Any], T], start: Place | None, otherwise: Iterable[str]) -> T | None:
        """Load the run's newest good checkpoint, or else the one at which its line begins, or one of `otherwise`."""
        self._look(start)
        # A load checks a snapshot in the tier as it reads it. Only if it fails are the tiers searched for the damage.
        if not self._candidates() and self._run.verify_tiers():
            self._look(start)
        try:
            return self._resume(load, start, otherwise)
        except _TiersChangedError:
            self._resumed = {}
        if self._run.state.is_sharded:  # which is loaded piece by piece, so only another load makes it whole again
            self._look(start)
            if not self._candidates():
                raise CorruptCheckpointError(
                    f"The only snapshot of the run in {redact(self.folder)} was damaged, and the model may hold a part "
                    "of it. It has been dropped: start the job again, and the run begins anew."
                )
        return self.resume(load, start, otherwise)

    def _resume(self, load: Callable[[Any], T], start: Place | None, otherwise: Iterable[str]) -> T | None:
        run, folder, line, own = self._run, self.folder, self._line, self._candidates()
        if not own and line.record.origin:
            raise rollback.origin_is_lost(folder, line.record.origin)
        if not own and line.record.start:
            (url,) = _start_of(line, folder)
            self._say(f"The run in {folder} begins at {url}.")
            self._meet(url)
            return load(start or url)
        if not own and not self._begins_anew and (damaged := line.damaged()):
            problem = damaged[0].problem or f"{urls.join(folder, damaged[0].name)} is damaged."
            raise CorruptCheckpointError(f"{problem} There is no other whole checkpoint to resume from.")
        for saved in line.damaged() if run.ranks.rank == 0 else ():
            log.warning("Passing over a damaged checkpoint: %s", redact(saved.problem or saved.name))
        if own and own[0] in self.set_aside():
            self._say(f"The run goes on from {own[0]}, as `rollback` or `fork` has chosen.")
        elif start and own:
            self._say(f"The run has gone on since {start}, where it began.")
        candidates = iter(own) if own else chain(() if self._begins_anew else otherwise, self._say_it_is_fresh())
        return load_first_whole(run.saver, run.ranks, candidates, lambda url: self._try(load, url), run.tiers)

    def _say_it_is_fresh(self) -> Iterator[str]:
        self._say(f"There is no checkpoint to resume in {self.folder}, so a new run starts at step 0.")
        yield from ()

    def _read(self, start: Place | None) -> Line:
        saver, folder, tiers = self._run.saver, self.folder, self._run.tiers
        with saver.waiting_for(f"the list of {folder}"):
            store = saver.store(folder)
            record, outdated = rollback.settle(attempts.newest(store, folder), self._records_in_tiers())
            found = [
                replace(saved, is_stored=not (tiers and tiers.recovery.is_ahead(urls.join(folder, saved.name))))
                for saved in self._series.saved_in(store, folder, record)
            ]
            found = [saved for saved in found if saved.is_stored or saved.attempt not in outdated]
            if self._begins_anew:
                record = Line(record, found).abandon()
            asked = self._identify(start, record.start) if start else None
            # A script that looks for its newest checkpoint by itself would undo the rollback.
            if asked and asked != record.start and asked.fingerprint in record.undone:
                log.warning("Passing over %s, which a rollback has left. To return, roll back to it.", asked.place)
                asked = None
            return Line(record, found, asked)

    def _records_in_tiers(self) -> list[Record]:
        texts = self._run.tiers.recovery.records(self.folder) if self._run.tiers else []
        return [Record.decode(text, "in the tier") for text in set(texts)]

    def _identify(self, place: Place, recorded: Start | None) -> Start:
        saver = self._run.saver
        if urls.scheme(str(place)) in ("http", "https"):
            return Start(redact(str(place).partition("?")[0]))
        url = saver.access.locate(place)
        start = Start(urls.name(url) if urls.parent(url) == self.folder else redact(url))
        if recorded and recorded.is_same(start):
            return recorded
        return replace(start, fingerprint=listing.fingerprint(saver.store(url), url))

    def _saved_at(self, url: str) -> Saved | None:
        return self._line.find(urls.relative(url, self.folder)) if urls.is_inside(url, self.folder) else None

    def is_on_line(self, url: str) -> bool:
        """Whether loading `url` continues the run, rather than beginning a line."""
        return self._saved_at(url) in self._line.candidates() and url not in self.set_aside()

    def set_aside(self) -> set[str]:
        """The URLs that no retention may remove: those of abandoned lines, and the one that a rollback has chosen."""
        names = [saved.name for saved in self._line.abandoned()] + [self._line.record.origin]
        return {urls.join(self.folder, name) for name in names if name}

    def _try(self, load: Callable[[Any], T], url: str) -> T:
        saved = self._saved_at(url)
        self._meet(url)
        try:
            with shadowed(self._run, is_resuming=True):
                loaded = load(url)
            # An earlier release stored whatever it was given.
            if saved and not saved.attempt and has_nan(self._subject.modules(), self._run.ranks):
                raise CorruptCheckpointError(f"{url} is not finite: a trained parameter holds NaN.")
        except CorruptCheckpointError:
            if self._run.verify_tiers():
                raise _TiersChangedError from None
            if saved:
                self._line.reject(saved)
            raise
        self._loaded = url
        return loaded

    def announce_resume(self, is_final: bool = False) -> None:
        """The framework may rotate what it hears of, so it hears of a rollback's choice only as the run's result."""
        if self._loaded:
            spared = self.set_aside() - ({self._loaded} if is_final else set())
            self._series.after_resume(self._loaded, [url for url in self._candidates() if url not in spared])

    def _meet(self, url: str) -> None:
        """Before `url` is loaded."""

        def experiment_of() -> experiment.Description:
            saved = self._saved_at(url)
            if not (saved and saved.attempt):
                return {}
            record = next((each for each in self._records_in_tiers() if each.attempt == saved.attempt), None)
            if not (record or self._is_offline):
                record = attempts.read(self._run.saver.store(self.folder), self.folder, saved.attempt)
            return (record or self._line.record).experiment

        self._resumed, self.resumed = self._run.ranks.from_first(experiment_of), self._saved_at(url)
        self._refuse_another()

    def note(self, name: str, value: Any) -> None:
        """On rank 0, ahead of `claim`: plain data for the run's next attempt."""
        self._own.setdefault("notes", {"run": redact(self.folder)})[name] = value

    def last_note(self, name: str) -> Any:
        """On rank 0, once the run's folder is prepared. A copy of a run, in another folder, has none."""
        saver, records = self._run.saver, self._records_in_tiers()
        if self.folder not in saver.view.unreachable:
            with saver.waiting_for(f"the record of {self.folder}"):
                records.append(attempts.newest(saver.store(self.folder), self.folder))
        notes = max(records, key=lambda each: each.attempt, default=Record()).experiment.get("notes", {})
        return notes.get(name) if notes.get("run") == redact(self.folder) else None

    def note_optimizers(self) -> None:
        """Once they exist, and before a load or a callback changes their settings."""
        if "optimizers" not in self._own:
            self._own["optimizers"] = description.settings_of(self._subject.optimizers(), self._subject.searched)
            self._refuse_another()

    def _refuse_another(self, trains_nothing: bool = False) -> None:
        def compare() -> None:
            is_sharded = self._run.state.is_sharded or description.has_flat_shards(self._subject.modules())
            found = experiment.grounds_to_refuse(self._resumed, self._own, is_sharded, trains_nothing)
            if not found:
                return
            cure = "For a new run, use another folder."
            if all(difference.kind == "other" for difference in found):
                cure += f" To go on with the new values, raise the limit of steps or epochs, or {_HOW_TO_ALLOW}."
            elif all(difference.setting for difference in found):
                cure += f" To go on from its checkpoint with the new values, {_HOW_TO_ALLOW}."
            else:
                cure += f" If this job can load that run's checkpoints, {_HOW_TO_ALLOW}."
            holds = "a finished run of another experiment" if trains_nothing else "another experiment"
            raise SettingsError(f"{self.folder} holds {holds}: {experiment.in_words(found)}. It is unchanged. {cure}")

        if self._resumed and not self._allows_changes:
            self._run.ranks.from_first(compare)

    def train_nothing(self) -> None:
        """In place of `claim`, where the run had finished."""
        if self._follows_another:
            raise SettingsError(
                f"This process has already finished a run in {self.folder}, so the next model would take over its "
                "weights and train nothing. Give each fold or stage a folder of its own."
            )
        self._refuse_another(trains_nothing=True)
        self._say(f"The run in {self.folder} has reached its limit, so nothing is trained.")

    def claim(self) -> None:
        """After the load, when the first step begins. From here on, earlier jobs can neither commit nor remove."""
        run, folder, every = self._run, self.folder, self._policy.keep_every or KeepEvery()
        self._take_changes()
        record = self._line.claim(self._policy.keep, every.steps, every.periods, time.time(), self._is_offline)

        def write() -> Record:
            self._own["model"] = model.describe(self._subject.modules(), self._subject.keys).encode()
            own = replace(record, owner=uuid.uuid4().hex, host=socket.gethostname(), experiment=self._own)
            if not self._is_offline:
                with run.saver.waiting_for(f"the record of {folder}"):
                    store = run.saver.store(folder, with_tiers=False)
                    self._claim_of(own).write(store, run.saver.features[folder].exclusive_create)
            return own

        self.record = record = run.ranks.from_first(write)
        run.saver.operations.claim = claim = self._claim_of(record)
        self._series.after_claim(self._line, claim, self._policy)
        if run.tiers:
            run.tiers.carry(folder, record)

    def _claim_of(self, record: Record) -> attempts.Claim:
        return attempts.Claim(self._run.saver.access.spec(self.folder), self.folder, record, not self._is_offline)

    def _take_changes(self) -> None:
        changes = experiment.differences(self._resumed, self._own)
        undone = [change for change in changes if change.setting and not self._allows_changes]
        if self._allows_changes:
            description.apply(changes, self._subject.optimizers(), self._subject.schedulers())
        if (others := [change for change in changes if change not in undone]) and self._run.ranks.rank == 0:
            log.warning("The run goes on with changes: %s.", experiment.in_words(others))
        if undone and self._run.ranks.rank == 0:
            words = experiment.in_words(undone)
            log.warning("The checkpoint's optimizer settings stay, though %s. For the new, %s.", words, _HOW_TO_ALLOW)

    def starting_points(self) -> list[Saved]:
        """What it has resumed, which may be only in the tiers, and the line's newest in the store."""
        stored = [saved for saved in self._line.candidates() if saved.is_stored]
        return [*filter(None, [self.resumed]), *stored[:1]]

    def note_commit(self, url: str, step: int, taken: float) -> None:
        """On rank 0 alone, when the store has got a save."""
        name = urls.relative(url, self.folder)
        if not self._series.is_rotated:
            self._line.add_unrotated(name, step, taken)
            return
        for obsolete in self._line.commit(name, step, self._policy.keep, taken):
            self._run.remove(urls.join(self.folder, obsolete))

    def newest(self) -> tuple[str, int | None] | None:
        """On rank 0, from any thread: what a restart would load, and its step."""
        for saved in self._line.candidates()[:1]:
            return urls.join(self.folder, saved.name), saved.step
        return next(((url, None) for url in _start_of(self._line, self.folder)), None)

    def _say(self, text: str) -> None:
        if self._run.ranks.rank == 0:
            log.info("%s", redact(text))


_HOW_TO_ALLOW = f"pass allow_changes=True or set {ALLOW_CHANGES}=1"

"""Begin a new line at a stored checkpoint, by writing one record. The next job finds it as it would any other."""

import socket
import uuid
from dataclasses import dataclass, replace

from ..errors import CheckpointError, CorruptCheckpointError, NoCheckpointError
from ..format import catalog
from ..format.catalog import Checkpoint
from ..storage import urls
from ..storage.base import Store
from . import attempts, names
from .line import Line, Saved
from .record import Record

_SHOWN = 40


@dataclass(frozen=True, slots=True)
class Point:
    """A checkpoint that a run can go on from."""

    saved: Saved
    found: Checkpoint
    record: Record  # which says so


def find(store: Store, folder: str, wanted: str) -> Point:
    """`wanted` is a step, or a checkpoint's name or URL. It changes nothing. Raises CheckpointError with the cause."""
    last = attempts.newest(store, folder)
    below = (each for each in catalog.find_all(store, folder) if each.url != folder)
    everything = {urls.relative(each.url, folder): each for each in below}
    own = [saved for name, found in everything.items() if (saved := _as_saved(name, found))]
    if not own:
        raise NoCheckpointError(f"There is no run with continuous checkpoints in {folder}. Name a run's own folder.")
    line = Line(last, own)
    saved = _choose(line, own, folder, wanted)
    # What a script that looks for its newest checkpoint may come upon.
    scripts_last = max((each for each in own if not each.is_rotated), key=lambda each: each.step, default=saved)
    left_behind = (
        stamp.save_id
        for name, stamp in ((name, each.stamp) for name, each in everything.items())
        if stamp and ((stamp.step or 0) > saved.step or stamp.attempt > saved.attempt or name == scripts_last.name)
    )
    found = everything[saved.name]
    record = Record(
        attempt=line.attempt,
        owner=uuid.uuid4().hex,
        host=socket.gethostname(),
        line=line.attempt,
        start=last.start,  # so the command's `ckpt_path` is nothing new
        damaged=last.damaged,
        experiment=(attempts.read(store, folder, saved.attempt) or last).experiment,
        rollback=line.attempt,
        origin=saved.name,
        undone=sorted({*last.undone, *left_behind} - {found.stamp and found.stamp.save_id}),
    )
    return Point(saved, found, record)


def _as_saved(name: str, found: Checkpoint) -> Saved | None:
    stamp, is_trainers = found.stamp, bool(names.OF_TRAINER.fullmatch(name))
    if names.path_of(name.partition("/")[0]) != name or found.state == "uncommitted":
        return None
    if is_trainers and not (found.problem or (stamp and stamp.attempt)):  # no continuous run resumes that one
        return None
    step, attempt = names.step_in(name) or (stamp and stamp.step) or 0, stamp.attempt if stamp else 0
    return Saved(name, step, attempt, found.taken, problem=found.problem, is_rotated=not is_trainers)


def _choose(line: Line, own: list[Saved], folder: str, wanted: str) -> Saved:
    named = [s for s in own if wanted in (str(s.step), s.name, s.name.partition("/")[0], urls.join(folder, s.name))]
    if not named:
        raise NoCheckpointError(f"The run in {folder} has no checkpoint at {wanted}. {_list_steps(line)}")
    if current := [saved for saved in line.candidates() if saved in named]:
        return current[0]
    others = [saved for saved in line.abandoned() if saved in named]
    if not others:
        problem = named[0].problem or f"A job has found {urls.join(folder, named[0].name)} damaged or not finite."
        raise CorruptCheckpointError(f"{problem} {_list_steps(line)}")
    # Nor is another line's checkpoint a stand-in for a damaged one.
    if len(others) < len(named) or len({saved.attempt for saved in others}) > 1:
        shown = ", ".join(f"{s.name} ({f'attempt {s.attempt}' if s in others else 'damaged'})" for s in named)
        raise CheckpointError(f"Several lines have step {wanted}. In place of the step, give one of these: {shown}.")
    return others[0]


def _list_steps(line: Line) -> str:
    def in_words(checkpoints: list[Saved]) -> str:
        steps = [str(step) for step in sorted({saved.step for saved in checkpoints})]
        return ", ".join(steps[-_SHOWN:]) + " and earlier ones, which `ls` shows" * (len(steps) > _SHOWN) or "none"

    abandoned = f" On abandoned lines: {in_words(line.abandoned())}." if line.abandoned() else ""
    return f"The good steps are: {in_words(line.candidates())}.{abandoned} A state that is not finite is never stored."


def settle(stored: Record, in_tiers: list[Record]) -> tuple[Record, set[int]]:
    """The run's last record, and the attempts whose snapshots in the tiers do not count.

    An attempt that began while the store was down has its record only in the tiers, so a rollback could not outbid it.
    """
    unaware = [record for record in in_tiers if record.rollback < stored.rollback]
    last = max([stored, *(record for record in in_tiers if record not in unaware)], key=lambda record: record.attempt)
    outdated = {record.attempt for record in unaware if record.attempt >= stored.rollback}
    if last.is_rollback:  # the next attempt passes them, and so clears them out of the tiers
        last = replace(last, attempt=max([last.attempt, *outdated]))
    return last, outdated


def origin_is_lost(folder: str, origin: str) -> CheckpointError:
    return NoCheckpointError(
        f"The run in {folder} was rolled back or forked to {origin}, which is missing or damaged. If a fork did not "
        "finish, run it again. Otherwise roll back to another step, or use another folder for a new run."
    )

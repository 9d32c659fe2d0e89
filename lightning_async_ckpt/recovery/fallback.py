"""Load the first of several checkpoints that is whole."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from .._util.reporting import log
from ..core.saver import Saver
from ..distributed.ranks import Ranks
from ..errors import CorruptCheckpointError, redact
from .run_tiers import RunTiers

T = TypeVar("T")


def load_first_whole(
    saver: Saver, ranks: Ranks, candidates: Iterator[str], load: Callable[[str], T], tiers: RunTiers | None
) -> T | None:
    """On every rank, though only rank 0 reads `candidates`. None if there are none; an error if none loads."""

    def next_candidate() -> str | None:
        with saver.waiting_for("the list of checkpoints"):
            return next(candidates, None)

    problem = None
    while url := ranks.from_first(next_candidate):
        if ranks.rank == 0 and problem:
            log.warning("%s Falling back to %s.", problem, redact(url))
        elif ranks.rank == 0:
            is_ahead = tiers and tiers.recovery.is_ahead(url)
            log.info("Resuming from %s%s.", redact(url), ", which is only in the tiers" if is_ahead else "")
        try:
            loaded = load(url)
        except CorruptCheckpointError as error:
            problem = str(error)
        else:
            if tiers:
                tiers.recovery.adopt(url)
            return loaded
    if problem:
        raise CorruptCheckpointError(f"{problem} There is no other whole checkpoint to resume from.")
    return None

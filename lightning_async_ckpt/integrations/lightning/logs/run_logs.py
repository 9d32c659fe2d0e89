"""Open a run's loggers on the logs that its record names, and take back what a failure has undone."""

from collections.abc import Sequence
from typing import Any

from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt.checkpointer.record.attempt import Attempt
from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.errors import redact

from ..classes import is_a
from .csv_file import CsvLog, End
from .kinds import Log, MlflowLog, TensorBoardLog, WandbLog

_NOTE = "logs"
# W&B comes first, as in Lightning: it may have to patch TensorBoard.
_KINDS: dict[str, type[Log]] = {
    "WandbLogger": WandbLog,
    "MLFlowLogger": MlflowLog,
    "TensorBoardLogger": TensorBoardLog,
    "CSVLogger": CsvLog,
}


def open_plainly(loggers: Sequence[Any]) -> None:
    for logger in sorted(loggers, key=lambda logger: not is_a(logger, "WandbLogger")):
        getattr(logger, "experiment", None)


class RunLogs:
    """Make it and call it on every rank. Only rank 0 has logs."""

    def __init__(self, loggers: Sequence[Any], attempt: Attempt, ranks: Ranks) -> None:
        self._attempt, self._ranks = attempt, ranks
        self._logs = {
            f"{name} {index}": kind(logger, redact(attempt.folder))
            for name, kind in _KINDS.items()
            for index, logger in enumerate(each for each in loggers if is_a(each, name))
        }

    def open(self) -> None:
        names = self._ranks.from_first(self._open)
        for key, name in names.items() if self._ranks.rank else ():
            if key in self._logs:
                self._logs[key].take(name)

    def _open(self) -> dict[str, Any]:
        if not self._logs:
            return {}
        earlier = self._attempt.last_note(_NOTE) or {}
        names = {key: each.open(earlier.get(key)) for key, each in self._logs.items()}
        for key in (key for key in names if earlier.get(key) not in (None, names[key])):
            text = "%s logs to %r, and the run's earlier steps are in %r. For one log, give the logger a fixed %s."
            log.warning(text, key.split()[0], names[key], earlier[key], self._logs[key].keyword)
        self._attempt.note(_NOTE, names)
        return names

    def ends(self) -> dict[str, End]:
        """Where the logs stand, for a checkpoint."""
        return {key: end for key, each in self._logs.items() if isinstance(each, CsvLog) and (end := each.end())}

    def go_back(self, ends: dict[str, End] | None, next_step: int) -> None:
        """Once the run is claimed. `ends` are those of the checkpoint that was loaded."""
        for key, each in self._logs.items() if self._ranks.rank == 0 else ():
            each.go_back((ends or {}).get(key), next_step)

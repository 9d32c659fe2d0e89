"""One `metrics.csv` for all starts of a run, with each step once."""

import csv
import io
import os
import sys
from collections.abc import Sequence
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem

from ..classes import Mixin, mix_in, mixed_class, script_overrides
from .kinds import FolderLog

_UNDONE = "undone.csv"

Row = dict[str, str]
End = tuple[int, str]  # the number of rows, and the step of the last


class _Writer(Mixin):
    """Lightning's, which would delete the file that it finds."""

    own_attributes = ("end",)
    metrics: list[dict[str, Any]]
    end: End = (0, "")

    def _check_log_dir_exists(self) -> None:
        pass

    def save(self) -> None:
        pending = self.metrics
        self.stock.save()
        if pending:
            self.end = self.end[0] + len(pending), str(pending[-1]["step"])


class CsvLog(FolderLog):
    _writer: Any = None
    _inherited = 0  # rows that earlier jobs have written

    def _open_writer(self) -> None:
        logger = self._logger
        if script_overrides(logger, "experiment"):
            super()._open_writer()
            return
        if is_new := logger._experiment is None:
            module = sys.modules[type(logger).experiment.fget.__module__]
            kind = getattr(module, "ExperimentWriter", None) or module._ExperimentWriter
            logger._experiment = mixed_class(kind, _Writer)(log_dir=logger.log_dir)
        self._writer = writer = logger._experiment
        mix_in(writer, _Writer)
        columns, rows, is_torn = _read(writer.metrics_file_path)
        if is_torn:
            _write(writer.metrics_file_path, columns, rows)
        writer.metrics_keys, writer.end, self._inherited = columns, _end_of(rows), len(rows) if is_new else 0

    def end(self) -> End | None:
        if self._writer is None:
            return None
        self._writer.save()  # or a kill would lose rows of steps that are not done again
        end: End = self._writer.end
        return end

    def go_back(self, end: End | None, next_step: int) -> None:
        count, self._inherited = self._inherited, 0
        if not count or (end and tuple(end) == self._writer.end):
            return
        columns, rows, _ = _read(path := self._writer.metrics_file_path)
        inherited, own = rows[:count], rows[count:]
        if end and _end_of(inherited[: end[0]]) == tuple(end):
            kept, undone = inherited[: end[0]], inherited[end[0] :]
        else:  # this machine lacks a part of the log, or the checkpoint does not know it
            kept = [row for row in inherited if _step(row) < next_step]
            undone = [row for row in inherited if _step(row) >= next_step]
        if undone:
            more_columns, older, _ = _read(aside := os.path.join(self._writer.log_dir, _UNDONE))
            _write(aside, sorted({*columns, *more_columns}), older + undone)
            _write(path, columns, kept + own)
            self._writer.end = _end_of(kept + own)


def _step(row: Row) -> float:
    try:
        return float(row["step"])
    except (KeyError, TypeError, ValueError):
        return -1


def _end_of(rows: Sequence[Row]) -> End:
    return len(rows), rows[-1].get("step", "") if rows else ""


def _read(path: str) -> tuple[list[str], list[Row], bool]:
    """The columns, the whole rows, and whether a kill has left anything else."""
    files = get_filesystem(path)
    if not files.isfile(path):
        return [], [], False
    data = files.cat_file(path)
    whole = data[: data.rfind(b"\n") + 1]
    reader = csv.DictReader(io.StringIO(whole.decode(errors="surrogateescape"), newline=""))
    rows = [row for row in reader if None not in row]  # more cells than columns are two rows that ran together
    return list(reader.fieldnames or ()), rows, not whole or whole != data


def _write(path: str, columns: list[str], rows: list[Row]) -> None:
    files, text = get_filesystem(path), io.StringIO(newline="")
    if not columns:  # Lightning writes a header only into a new file
        files.rm_file(path)
        return
    writer = csv.DictWriter(text, columns)
    writer.writeheader()
    writer.writerows(rows)
    files.pipe_file(f"{path}.partial", text.getvalue().encode(errors="surrogateescape"))
    files.mv(f"{path}.partial", path)

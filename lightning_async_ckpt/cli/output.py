"""What a command returns, and how it is shown."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

OK, FOUND_PROBLEM, COULD_NOT_RUN = 0, 1, 2


@dataclass(frozen=True, slots=True)
class Result:
    data: Any  # for --json
    text: str
    status: int = OK


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [["-" if cell is None else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def progress_bar(title: str, total: int) -> "tqdm[Any]":
    """Shown only on a terminal."""
    shown = sys.stderr.isatty()
    return tqdm(desc=title, total=total, unit="B", unit_scale=True, unit_divisor=1024, leave=False, disable=not shown)

"""What a command returns, and how it is shown."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from ..settings import VARIABLE, Settings

OK, FOUND_PROBLEM, COULD_NOT_RUN = 0, 1, 2
_OWN_TERMS = {name: f"{VARIABLE}_{name.upper()}" for name in Settings.__dataclass_fields__ if "_" in name}
_OWN_TERMS |= {
    "storage_options": "fsspec's configuration",
    "endpoint_url": "--endpoint-url",
    "the profile": "--profile",
}
_TERM = re.compile(rf"(?<= )({'|'.join(_OWN_TERMS)})(?=[ ,]|\.(?: |$))")


def in_own_terms(error: Exception) -> str:
    """The library's messages name its keywords, which a command line does not have."""
    return _TERM.sub(lambda match: _OWN_TERMS[match[0]], str(error))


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

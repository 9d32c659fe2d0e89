"""`bench`."""

import os
import sys
from argparse import Namespace
from typing import Any

from tqdm import tqdm

from lightning_async_ckpt.errors import SettingsError, redact
from lightning_async_ckpt.settings import VARIABLE

from ..output import FOUND_PROBLEM, OK, Result, table
from ..target import open_target
from .runner import PEERS, VARIANTS, compare

_COLUMNS = {
    "FIRST PAUSE": "first_pause",
    "LATER PAUSE": "later_pause",
    "LOST PER CHECKPOINT": "mean_lost",
    "STORED AFTER": "stored_after",
}


def run(arguments: Namespace) -> Result:
    names = arguments.only or PEERS
    if unknown := [name for name in names if name not in PEERS + VARIANTS]:
        raise SettingsError(f"There is no checkpointer {unknown[0]!r}. The names are: {', '.join(PEERS + VARIANTS)}.")
    if redact(arguments.url) != arguments.url:
        raise SettingsError("The URL would go on other processes' command lines. Use a credentials file instead.")
    store, url = open_target(arguments.url)
    store.check(url)
    os.environ.pop(VARIABLE, None)  # it would turn the stock checkpointer into ours
    runs = compare(store, url, names, arguments.size, arguments.saves)
    results = list(
        tqdm(runs, "Training", len(names), leave=False, unit="checkpointer", disable=not sys.stderr.isatty())
    )
    return Result(results, describe(results), FOUND_PROBLEM if any("failed" in run for run in results) else OK)


def describe(results: list[dict[str, Any]]) -> str:
    rows = [[run["name"], *(f"{run[key]:.3f} s" for key in _COLUMNS.values())] for run in results if "lost" in run]
    notes = [f"{run['name']} {kind}: {run[kind]}" for run in results for kind in ("skipped", "failed") if kind in run]
    return "\n".join([table([["CHECKPOINTER", *_COLUMNS], *rows]), *notes])

"""The runs that this process has finished, so that a script's folds and stages do not take each other's state."""

import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_async_ckpt.storage import urls

# By folder, what each run has trained with: a model and a Trainer, or a loop's modules and optimizers.
_finished: dict[str, list[list["weakref.ref[Any]"]]] = defaultdict(list)
searched: set[str] = set()  # the settings that a search in this process has chosen


def numbers(owners: Sequence[Any]) -> dict[str, int]:
    """By folder, how many other runs came before that of `owners`. An interrupted one does not count."""

    def is_theirs(run: list[Any]) -> bool:
        return len(run) == len(owners) and all(known() is owner for known, owner in zip(run, owners, strict=True))

    return {
        folder: next((number for number, run in enumerate(runs) if is_theirs(run)), len(runs))
        for folder, runs in _finished.items()
    }


def latest() -> dict[str, int]:
    return {folder: len(runs) - 1 for folder, runs in _finished.items()}


def note_finished(folder: str, owners: Sequence[Any]) -> None:
    if numbers(owners).get(folder, 0) == len(_finished[folder]):
        _finished[folder].append([weakref.ref(owner) for owner in owners])


def place(folder: str, known: Mapping[str, int], splits_folds: bool) -> tuple[str, bool]:
    """The run's own folder, and whether another of this process has finished there."""
    number = known.get(folder, 0)
    if number and splits_folds:
        return urls.join(folder, f"fit-{number + 1}"), False
    return folder, number > 0

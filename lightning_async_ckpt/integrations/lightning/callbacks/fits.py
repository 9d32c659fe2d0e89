"""Count a script's fits in its own process, also where they run in spawned ones."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from lightning_async_ckpt._util.patching import wrap
from lightning_async_ckpt.checkpointer.record import folds

from ..classes import is_a

_NUMBERS = "_async_ckpt_numbers"
_SEARCHED = "_async_ckpt_searched"
_FOLDER = "async_ckpt_folder"
_FOUND_BY = {"LearningRateFinder": ("lr", "learning_rate"), "BatchSizeFinder": ("batch_size",)}


def install() -> None:
    for package in filter(sys.modules.__contains__, ("lightning.pytorch", "pytorch_lightning")):
        _wrap_fit(sys.modules[package].Trainer)


@cache
def _wrap_fit(kind: type) -> None:
    wrap(kind, "fit", _fit)


def _fit(original: Callable[..., Any], trainer: Any, model: Any, *arguments: Any, **keywords: Any) -> Any:
    folds.searched.update(_searched_by(trainer))
    if any(hasattr(type(callback), "_install_plugin") for callback in trainer.callbacks):
        vars(trainer).update({_NUMBERS: folds.numbers([trainer, model]), _SEARCHED: frozenset(folds.searched)})
    result = original(trainer, model, *arguments, **keywords)
    if folder := vars(trainer.state).pop(_FOLDER, None):
        folds.note_finished(folder, [trainer, model])
    return result


def _searched_by(trainer: Any) -> list[str]:
    finders = [callback for callback in trainer.callbacks if getattr(callback, "_early_exit", False)]
    return [name for kind, names in _FOUND_BY.items() if any(is_a(each, kind) for each in finders) for name in names]


def is_search(trainer: Any) -> bool:
    """Whether this `fit` is the Tuner's, which trains nothing that stays."""
    return bool(_searched_by(trainer))


def searched(trainer: Any) -> frozenset[str]:
    """The settings that the Tuner has chosen, and may choose otherwise at the next start."""
    found: frozenset[str] = vars(trainer).get(_SEARCHED, frozenset())
    return found


def numbers(trainer: Any) -> dict[str, int]:
    """By folder, the runs before this Trainer's. One that has not fitted means the latest."""
    found: dict[str, int] = vars(trainer).get(_NUMBERS, folds.latest())
    return found


def note_finished(trainer: Any, folder: str) -> None:
    vars(trainer.state)[_FOLDER] = folder  # a spawned rank hands its state back to the script's process

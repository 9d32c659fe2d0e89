"""What a position consists of, and what the log says where it is not enough."""

import gc
from collections import OrderedDict
from typing import Any, TypeVar

import torch

from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt.distributed.ranks import Ranks

T = TypeVar("T")

Record = dict[str, Any]
"""It holds only what `is_plain`."""


def is_plain(value: Any) -> bool:
    """Whether `torch.load(weights_only=True)` would read it."""
    if type(value) in (dict, OrderedDict):
        return all(map(is_plain, value.items()))
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int, float, str, torch.Tensor)


def _say(message: str) -> None:
    if Ranks.current().rank == 0:
        log.warning(message)


def say_inexact(reason: str) -> None:
    _say(f"The resumed run may differ from an unbroken one: {reason}.")


def say_other_ranks(earlier: int) -> None:
    say_inexact(f"it was saved by {earlier} ranks, so each rank now gets other data and random numbers")


def say_replay(count: int) -> None:
    if count:
        _say(
            f"{count} batches are read again to find the place in the data, so they must come in the same order as "
            "before. A loader with a state_dict spares that."
        )


def instances(kind: type[T]) -> list[T]:
    """For what a script has made without showing it to us. It walks the whole heap."""
    is_frozen = gc.get_freeze_count() > 0  # which hides all that the script had made by then
    gc.unfreeze()
    found = [thing for thing in gc.get_objects() if issubclass(type(thing), kind)]
    if is_frozen:
        gc.freeze()
    return found

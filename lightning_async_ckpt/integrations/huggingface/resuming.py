"""Where a resumed Trainer goes on, and where it ends.

The Trainer derives both from the step count, as if each step so far had taken as many samples as this job's do. On
another number of ranks it would leave data out, or repeat it. So a position has two corrections:

- `extra_steps`: the steps that the run has taken beyond those that this job's ranks would have needed;
- `lag`: the batches by which the Trainer's count in this epoch stays behind the loader's, since it must begin at a
  whole step.
"""

import math
from pathlib import Path
from typing import Any

import torch

from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt.checkpointer.position import wrappers
from lightning_async_ckpt.checkpointer.position.records import say_other_ranks
from lightning_async_ckpt.checkpointer.position.tracker import KEY
from lightning_async_ckpt.checkpointer.subject import Extras
from lightning_async_ckpt.distributed.ranks import Ranks

from .loaders import LoaderPlace


def set_up_of(trainer: Any, ranks: Ranks) -> Extras:
    """The part of a position that says what it applies to."""
    args = trainer.args
    return {
        "ranks": ranks.count,
        "batch_size": args.train_batch_size,
        "accumulation": args.gradient_accumulation_steps,
        "limits": [args.max_steps, args.num_train_epochs, wrappers.length(trainer.train_dataset)],
    }


def read_position(folder: Path, trainer: Any, ranks: Ranks, data: LoaderPlace) -> Extras | None:
    """On every rank. None if the Trainer's own rule must find the place."""

    def read(rank: int) -> Extras | None:
        path = folder / f"{KEY}_{rank}.pt"
        return torch.load(path, weights_only=True) if path.exists() else None

    first, now = read(0), set_up_of(trainer, ranks)
    if first and first["ranks"] != ranks.count:
        say_other_ranks(first["ranks"])
        return _for_other_ranks(first, now, data)
    if first and all(first[key] == now[key] for key in ("batch_size", "accumulation")):
        return read(ranks.rank)
    if ranks.rank == 0:
        log.warning(
            "The resumed run may differ from an unbroken one: its checkpoint was not saved continuously, or with "
            "another batch size."
        )
    return None


def _for_other_ranks(first: Extras, now: Extras, data: LoaderPlace) -> Extras:
    place = data.for_other_ranks(first["data"], first["ranks"] / now["ranks"], first["batch_size"] / now["batch_size"])
    position, per_step = first | {"data": place, "buckets": []}, now["accumulation"]
    if (length := wrappers.length(data.prepared)) is None:  # the Trainer then counts nothing but steps
        return position | {"batches": math.ceil(first["batches"] / first["accumulation"]) * per_step, "lag": 0}
    left = data.batches_left(place)
    lag = (length - left) % per_step if left else 0
    usual_steps = (first["epoch"] + 1) * math.ceil(length / per_step) - math.ceil(left / per_step)
    return position | {"batches": length - left - lag, "lag": lag, "extra_steps": first["step"] - usual_steps}


def corrected_plan(plan: tuple[Any, ...], position: Extras, trainer: Any) -> tuple[Any, ...]:
    """`plan` is what `set_initial_training_values` returns. Of epochs and steps, the script's own limit holds."""
    epochs, steps_per_epoch, *others, steps = plan
    if not (extra_steps := position["extra_steps"]):
        return plan
    if trainer.args.max_steps > 0:
        epochs = max(position["epoch"] + 1, math.ceil((steps - extra_steps) / steps_per_epoch))
    else:
        steps += extra_steps
    return epochs, steps_per_epoch, *others, steps


def shorten_epoch(epoch: dict[str, Any], position: Extras, trainer: Any) -> None:
    """`epoch` has the keywords of the one that is resumed."""
    if position["lag"]:
        epoch["steps_in_epoch"] = batches = epoch["steps_in_epoch"] - position["lag"]
        epoch["num_update_steps_per_epoch"] = math.ceil(batches / trainer.args.gradient_accumulation_steps)
    if position["ranks"] != trainer.args.world_size:
        trainer.state.epoch = position["epoch"] + position["batches"] / epoch["steps_in_epoch"]

"""Share out the rest of an epoch among another number of ranks.

Ranks take turns on one order of the samples, so those that they have seen together are a prefix of it. A record says
how that order is drawn and how long the prefix is. The new ranks take turns on what follows.
"""

from collections.abc import Iterator
from itertools import chain, cycle, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from .draws import DrawLog
from .records import Record
from .wrappers import is_torchdatas, length


class _Turns(NamedTuple):
    """How a loader's sampler takes this rank's share."""

    base: Any  # the sampler that is shared out; None for the dataset's own order
    seed: int | None  # by which that is shuffled
    ranks: int
    rank: int
    batch_size: int | None
    drops_samples: bool  # that not every rank would get
    drops_batch: bool  # that is not full


def _turns(loader: Any) -> _Turns | None:
    if length(loader) is None:
        return None
    batches = loader.batch_sampler
    shard = batches if type(batches).__name__ == "BatchSamplerShard" else None  # Accelerate's
    batches = shard.batch_sampler if shard else batches
    is_usual = type(batches).__name__ == "BatchSampler" and type(batches).__module__.startswith("torch")
    if batches is not None and not is_usual:
        return None
    sampler = loader.sampler if batches is None else batches.sampler
    size, drops = (None, False) if batches is None else (batches.batch_size, batches.drop_last)
    if shard and size:
        size //= shard.num_processes if shard.split_batches else 1
        return _Turns(sampler, None, shard.num_processes, shard.process_index, size, drops, drops)
    if type(sampler).__name__ == "DistributedSamplerWrapper":  # Lightning's
        base = sampler.dataset._sampler
    elif getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__:
        base = None
    else:
        is_shared_out = isinstance(sampler, DistributedSampler) or hasattr(sampler, "num_replicas")
        return None if is_shared_out else _Turns(sampler, None, 1, 0, size, False, drops)
    seed = sampler.seed + sampler.epoch if sampler.shuffle else None
    return _Turns(base, seed, sampler.num_replicas, sampler.rank, size, sampler.drop_last, drops)


def describe(loader: Any) -> Record | None:
    """Ahead of a pass over a map-style dataset. None if its sampler shares the samples out in its own way."""
    if not (turns := _turns(loader)):
        return None
    base, order, state = turns.base, "sampler", None
    if base is None or type(base) is SequentialSampler:
        order = "sequential"
    elif type(base) is RandomSampler and not base.replacement and len(base) == len(base.data_source):
        order = "random" if base.generator is loader.generator else order
        state = base.generator.get_state() if order == "sampler" and base.generator else None
    if is_torchdatas(loader) and order != "sequential":  # whose draws are not logged
        return None
    share = {"order": order, "seed": turns.seed, "generator": state, "is_reshared": False}
    return share | _progress(loader, turns, seen=0, count=0)


def _progress(loader: Any, turns: _Turns, seen: int, count: int) -> Record:
    """All ranks together had `seen` so many samples when each had `count` batches."""
    per_batch = (turns.batch_size or 1) * turns.ranks
    return {"ranks": turns.ranks, "per_batch": per_batch, "length": len(loader), "seen": seen, "count": count}


class Rest(NamedTuple):
    indexes: Iterator[Any]  # for this rank's loader
    batches_done: int
    share: Record


def _base(loader: Any, turns: _Turns, share: Record) -> Any:
    if share["order"] == "random":
        return RandomSampler(loader.dataset, generator=loader.generator)
    if share.get("generator") is not None and not getattr(turns.base, "generator", None):
        # Accelerate gives the sampler a generator only on several ranks.
        return RandomSampler(loader.dataset, generator=torch.Generator().set_state(share["generator"].cpu()))
    return range(len(loader.dataset)) if share["order"] == "sequential" else turns.base


def _plan(loader: Any, record: Record) -> tuple[_Turns, int, int] | None:
    """The turns, the samples that have been seen, and the batches that count as done on these ranks.

    None if the ranks have not changed in this epoch, or if the earlier ranks' order cannot be drawn again.
    """
    share, count = record.get("share"), record["count"]
    if not (share and (turns := _turns(loader))) or (turns.ranks == share["ranks"] and not share["is_reshared"]):
        return None
    if (base := _base(loader, turns, share)) is None:
        return None
    seen = len(base) if count >= share["length"] else share["seen"] + (count - share["count"]) * share["per_batch"]
    samples = _divide(max(0, len(base) - seen), turns.ranks, turns.drops_samples)
    return turns, seen, len(loader) - _divide(samples, turns.batch_size or 1, turns.drops_batch)


def _divide(total: int, size: int, drops_rest: bool) -> int:
    return total // size if drops_rest else -(-total // size)


def count_on_new_ranks(loader: Any, record: Record) -> int | None:
    """With so many batches done, the rest of the epoch ends at the loader's length."""
    return plan[2] if (plan := _plan(loader, record)) else None


def rest_of_epoch(loader: Any, record: Record, draws: DrawLog) -> Rest | None:
    if not (plan := _plan(loader, record)):
        return None
    (turns, seen, count), share = plan, record["share"]
    order = draws.repeat_first_draws(lambda: list(_base(loader, turns, share)))
    if share["seed"] is not None:
        shuffled: Any = DistributedSampler(order, 1, 0, seed=share["seed"])  # type: ignore[arg-type]
        order = [order[at] for at in shuffled]
    total = _divide(len(order[seen:]), turns.ranks, turns.drops_samples) * turns.ranks
    own: Any = list(islice(chain(order[seen:], cycle(order)), turns.rank, total, turns.ranks))
    if turns.batch_size:
        own = BatchSampler(own, turns.batch_size, turns.drops_batch)
    return Rest(iter(own), count, share | {"is_reshared": True} | _progress(loader, turns, seen, count))

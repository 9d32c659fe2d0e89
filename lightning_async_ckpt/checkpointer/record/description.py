"""Describe a job's experiment for the run's record, and give a resumed job the settings that its script has changed."""

import hashlib
import os
import re
import weakref
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import torch

from lightning_async_ckpt.lineage.experiment import DIGEST, Difference

_WRAPPERS = re.compile(r"\b(_orig_mod|_forward_module|_checkpoint_wrapped_module|_fsdp_wrapped_module|module)\.")
# These choose a kernel, by the machine.
_NO_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable", "initial_lr")
_SAME_EXPERIMENT = re.compile(
    r"(^|[._])(paths?|dirs?|dirpath|directory|folder|root|files?|url|workers?|devices?|gpus|nodes|ranks?|world_size"
    r"|epochs|(max|total|train|training)_(steps|time)|pin_memory|prefetch_factor)$",
    re.IGNORECASE,
)
_PATH = re.compile(r"~|\.{0,2}/|\w+://")

# A second run in one process meets objects that the first has changed, as a schedule or pruning does.
_first_seen: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def seed() -> int | None:
    """None unless the script has set one: torch draws its own from a far wider range."""
    return number if (number := torch.initial_seed()) < 1 << 32 else None


def shapes_of(modules: Iterable[torch.nn.Module]) -> dict[str, str]:
    """Numbered layers count together, which keeps the record of a large model small."""
    found: dict[str, Counter[str]] = defaultdict(Counter)
    for module in modules:
        for name, shape in _first_seen.setdefault(module, list(_shapes(module))):
            found[re.sub(r"\d+", "*", _WRAPPERS.sub("", name))][shape] += 1
    return {
        name: ", ".join(f"{count} of {shape}" if count > 1 else shape for shape, count in sorted(counts.items()))
        for name, counts in found.items()
    }


def _shapes(module: torch.nn.Module) -> Iterator[tuple[str, str]]:
    for name, parameter in module.named_parameters():
        if not torch.nn.parameter.is_lazy(parameter):
            yield name, str(list(getattr(parameter, "ds_shape", parameter.shape)))  # ZeRO-3 empties a parameter


def has_flat_shards(modules: Iterable[torch.nn.Module]) -> bool:
    """FSDP 1 shows each rank's share of a parameter, not its shape."""
    return any(type(each).__name__ == "FullyShardedDataParallel" for module in modules for each in module.modules())


def settings_of(optimizers: Iterable[Any], without: Container[str]) -> list[dict[str, Any]]:
    def describe(optimizer: Any) -> dict[str, Any]:
        groups = ({k: v for k, v in _settings(group).items() if k not in without} for group in optimizer.param_groups)
        return {"class": type(optimizer).__name__, "groups": list(groups)}

    return [_first_seen.setdefault(each, describe(each)) for each in optimizers if hasattr(each, "param_groups")]


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    # A warm-up has already moved `lr`, by an amount that may depend on the run's length.
    values = {**group, "lr": group["initial_lr"]} if "initial_lr" in group else group
    numbers = {key: _numeric(value) for key, value in values.items() if key not in _NO_SETTINGS}
    return {key: value for key, value in numbers.items() if value is not None}


def _numeric(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, list | tuple):
        parts = list(map(_numeric, value))
        return None if None in parts else parts
    if not isinstance(value, Real) or value != value:
        return None
    return value if type(value) in (bool, int) else float(value)


def hyperparameters_of(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Flat, and without what may differ between two starts of one experiment. Text may be secret, so it is hashed."""
    found: dict[str, Any] = {}
    for key, value in values.items():
        name = f"{prefix}{key}"
        if _SAME_EXPERIMENT.search(name) or isinstance(value, os.PathLike):
            continue
        if isinstance(value, Mapping):
            found |= hyperparameters_of(value, f"{name}.")
        elif isinstance(value, list | tuple) and _numeric(value) is None:
            found |= hyperparameters_of(dict(enumerate(value[:64])), f"{name}.")
        elif isinstance(value, str) and not _PATH.match(value):
            found[name] = DIGEST + hashlib.sha256(value.encode(errors="replace")).hexdigest()[:8]
        elif (number := _numeric(value)) is not None and len(str(number)) < 200:
            found[name] = number
    return found


def apply(changes: Iterable[Difference], optimizers: Sequence[Any], schedulers: Iterable[Any]) -> None:
    """After the load, which has put the checkpoint's settings back. A schedule goes on from the new rate."""
    for change in changes:
        if change.setting is None:
            continue
        index, number, key = change.setting
        group = optimizers[index].param_groups[number]
        if key == "lr" and "initial_lr" in group:
            group["lr"] = group["lr"] * (change.new / change.old) if change.old else change.new
            group["initial_lr"] = change.new
            for scheduler in _with_inner(schedulers):
                if hasattr(scheduler, "base_lrs") and any(group is own for own in scheduler.optimizer.param_groups):
                    scheduler.base_lrs[number] = change.new
        elif isinstance(group[key], torch.Tensor):
            group[key].fill_(change.new)
        else:
            group[key] = tuple(change.new) if isinstance(change.new, list) else change.new


def _with_inner(schedulers: Iterable[Any]) -> Iterator[Any]:
    for scheduler in schedulers:
        yield scheduler
        yield from _with_inner(getattr(scheduler, "_schedulers", ()))

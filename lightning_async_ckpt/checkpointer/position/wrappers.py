"""Find the torch DataLoader, the samplers and the generators in what a script calls its loader.

A wrapper that is listed here gives one batch for each of its DataLoader's. Any other may drop, split or mix them, so
only reading its batches again finds its place.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader

# By a wrapper's class: the attribute with its DataLoader, and the one by which it tells its sampler the epoch.
_WRAPPERS = {
    "_FabricDataLoader": ("_dataloader", "_num_iter_calls"),
    "DataLoaderShard": ("base_dataloader", "iteration"),
    "DeepSpeedDataLoader": ("dataloader", ""),  # which it makes anew for each pass
}


def _is_combined(loader: Any) -> bool:
    return type(loader).__name__ == "CombinedLoader" and loader._mode != "sequential"


def members(loaders: Sequence[Any]) -> list[Any]:
    """With the loaders of Lightning's CombinedLoader in its place."""
    return [member for loader in loaders for member in (loader.flattened if _is_combined(loader) else [loader])]


def combined_mode(loaders: Sequence[Any]) -> str | None:
    """How several loaders are combined."""
    return next((loader._mode for loader in loaders if _is_combined(loader) and len(loader.flattened) > 1), None)


def set_combined_place(loaders: Sequence[Any], count: int, have_started_over: list[bool]) -> None:
    """After `iter`, since a CombinedLoader counts its batches, and ends once each of its loaders has."""
    if len(loaders) == 1 and _is_combined(loaders[0]):
        iterator = loaders[0]._iterator
        iterator._idx = count
        if loaders[0]._mode == "max_size_cycle":
            iterator._consumed = have_started_over


def _is_stock(loader: Any, method: str) -> bool:
    return bool(getattr(type(loader), method).__module__.startswith(("torch.", "torchdata.")))


def has_torchs_iterator(loader: Any) -> bool:
    return issubclass(type(loader), DataLoader) and _is_stock(loader, "_get_iterator")


def is_torchs(loader: Any) -> bool:
    """Whether it is a DataLoader that iterates as torch's or torchdata's does."""
    return has_torchs_iterator(loader) and _is_stock(loader, "__iter__")


def is_torchdatas(loader: Any) -> bool:
    return is_torchs(loader) and type(loader).__iter__.__module__.startswith("torchdata.")


def finds_own_place(loader: Any) -> bool:
    """torchdata's does, unless it was given a batch sampler without state, as by Accelerate: that shuffles anew."""
    sampler = loader.batch_sampler
    knows_order = sampler is None or has_state(sampler) or type(sampler).__module__.startswith("torchdata.")
    return is_torchdatas(loader) and (knows_order or has_state(loader.dataset))


def torch_loader(loader: Any) -> Any:
    """None if there is none yet, or if this is no listed wrapper."""
    if names := _WRAPPERS.get(type(loader).__name__):
        loader = vars(loader).get(names[0])
    return loader if is_torchs(loader) else None


def passes_batches_on(loader: Any) -> bool:
    if type(loader).__name__ == "DeepSpeedDataLoader":
        return not loader.curriculum_learning_enabled
    return torch_loader(loader) is not None and not getattr(loader, "skip_batches", 0)


def length(thing: Any) -> int | None:
    """The script may never ask, so asking must not fail, nor make a DataLoader warn that a stream is longer."""
    try:
        loader = torch_loader(thing)
        return len(thing if loader is None else copy.copy(loader))
    except Exception:
        return None


def may_be_read_ahead(loader: Any) -> bool:
    """Accelerate always fetches one batch more than it has given, and Lightning where it does not know the length."""
    return length(loader) is None or type(loader).__name__ == "DataLoaderShard"


def is_persistent(loader: Any) -> bool:
    return bool(getattr(loader, "persistent_workers", False))


def has_state(loader: Any) -> bool:
    has_methods = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
    return has_methods and getattr(loader, "use_stateful_dataloader", True)  # Accelerate's has them in any case


def state_holder(loader: Any) -> Any:
    """The loader, or the one that it wraps, if that has a `state_dict`."""
    return next((thing for thing in (loader, torch_loader(loader)) if has_state(thing)), None)


def has_any_state(loaders: Sequence[Any]) -> bool:
    return any(state_holder(member) is not None for member in members(loaders))


def pass_counts(loaders: Sequence[Any]) -> list[int | None]:
    return [vars(loader)[name] if (name := _counter_name(loader)) else None for loader in loaders]


def set_pass_counts(loaders: Sequence[Any], counts: Sequence[int | None]) -> None:
    for loader, count in zip(loaders, counts, strict=False):
        if count is not None and (name := _counter_name(loader)):
            setattr(loader, name, count)


def _counter_name(loader: Any) -> str:
    return _WRAPPERS.get(type(loader).__name__, ("", ""))[1]


def samplers(owner: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Those of a loader, and those that they wrap, each with the attributes that lead to it."""
    inner = {name: getattr(owner, name, None) for name in ("sampler", "batch_sampler", "data_sampler")}
    if type(owner).__name__ == "DistributedSamplerWrapper":
        inner["dataset"] = owner.dataset._sampler
    for name, sampler in inner.items():
        if sampler is not None and sampler is not owner and path.count(".") < 4:
            yield f"{path}{name}.", sampler
            yield from samplers(sampler, f"{path}{name}.")


def own_generators(loader: Any) -> Iterator[tuple[str, torch.Generator]]:
    """Those that a loader and its samplers were given. One may come several times."""
    for path, owner in (("", loader), *samplers(loader)):
        if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
            yield f"{path}generator", generator


def generator_states(loaders: Sequence[Any]) -> list[torch.Tensor]:
    return [generator.get_state() for generator in _generators(loaders)]


def set_generator_states(loaders: Sequence[Any], states: Sequence[torch.Tensor]) -> None:
    for generator, state in zip(_generators(loaders), states, strict=False):
        generator.set_state(state.cpu())


def _generators(loaders: Sequence[Any]) -> list[torch.Generator]:
    """Those of loaders with a `state_dict` come last, since the records of earlier releases lack them."""
    return [generator for loader in sorted(loaders, key=has_state) for _, generator in own_generators(loader)]

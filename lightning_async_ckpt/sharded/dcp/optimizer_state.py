"""Load an optimizer in which some parameters have no state, because they have had no gradient yet.

torch gives every parameter a state to load into, by a step with zero gradients, and then demands each from the
checkpoint. Such a parameter must end with none: that step would count in Adam's bias correction.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.distributed.checkpoint import state_dict as dcp_state_dict

from lightning_async_ckpt._util.patching import wrap


def is_optimizer_state(value: Any) -> bool:
    return isinstance(value, dict) and {"state", "param_groups"} <= value.keys()


def leave_out_unsaved(wanted: dict[str, Any], stored_keys: Iterable[str]) -> None:
    """Take from the optimizers in `wanted` each parameter's state of which the checkpoint has nothing."""
    keys = sorted(stored_keys)

    def is_stored(prefix: str) -> bool:
        index = bisect_left(keys, prefix)
        return index < len(keys) and keys[index].startswith(prefix)

    for key, value in wanted.items():
        if is_optimizer_state(value):
            value["state"] = {name: own for name, own in value["state"].items() if is_stored(f"{key}.state.{name}.")}


@contextmanager
def allowing_stateless_parameters() -> Iterator[None]:
    """In the block, `set_optimizer_state_dict` gives each parameter the state that was saved, also if that is none."""
    with ExitStack() as stack:
        stack.callback(wrap(dcp_state_dict, "get_optimizer_state_dict", _get_for_every_parameter))
        stack.callback(wrap(dcp_state_dict, "set_optimizer_state_dict", _set_as_saved))
        yield


def _parameters(groups: Any) -> list[Any]:
    return [parameter for group in groups for parameter in group["params"]]


def _get_for_every_parameter(
    original: Callable[..., Any], model: torch.nn.Module, optimizer: Any, **keywords: Any
) -> Any:
    """torch fills only an optimizer that has no state at all, and one that has trained may lack what was saved."""
    if any(p.requires_grad and p not in optimizer.state for p in _parameters(optimizer.param_groups)):
        optimizer.state.clear()
        optimizer.zero_grad(set_to_none=True)
    return original(model, optimizer, **keywords)


def _set_as_saved(
    original: Callable[..., None], model: torch.nn.Module, optimizer: Any, optim_state_dict: Any, **keywords: Any
) -> None:
    saved = optim_state_dict["state"]
    stateless = {name for name in _parameters(optim_state_dict["param_groups"]) if name not in saved}
    names = _parameters(dcp_state_dict.get_optimizer_state_dict(model, optimizer)["param_groups"])
    whole = optim_state_dict | {"state": saved | {name: {} for name in stateless}}
    original(model, optimizer, optim_state_dict=whole, **keywords)
    for name, parameter in zip(names, _parameters(optimizer.param_groups), strict=True):
        if name in stateless:
            optimizer.state.pop(parameter, None)

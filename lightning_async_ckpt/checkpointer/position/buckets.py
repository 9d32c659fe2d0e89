"""Give a resumed DDP job the gradient buckets that the unbroken one has. This is all that is used of DDP's internals.

After its first step, DDP regroups the gradients in the order in which they became ready. On three or more ranks, a
value's place in its bucket decides in which order the ranks' values are added, and so how the sum is rounded.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from .records import instances

Order = torch.Tensor | None
"""The numbers of a wrapper's parameters, bucket by bucket. None until DDP has regrouped them."""


class GradientBuckets:
    def __init__(self) -> None:
        self._wrappers: list[Any] = []
        self._orders: list[Order] = []

    def find(self, modules: Sequence[torch.nn.Module]) -> None:
        """The wrappers may be among the `modules`, inside them or around them."""
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return
        if torch.distributed.get_world_size() < 3:
            return
        numbers = {id(p): at for at, p in enumerate(p for module in modules for p in module.parameters())}
        inside = [part for module in modules for part in module.modules() if isinstance(part, DistributedDataParallel)]
        wrappers = {id(ddp): ddp for ddp in (*inside, *instances(DistributedDataParallel)) if _regroups(ddp)}
        firsts = {key: numbers.get(id(next(ddp.parameters()))) for key, ddp in wrappers.items()}
        self._wrappers = [wrappers[key] for _, key in sorted((at, key) for key, at in firsts.items() if at is not None)]
        self._orders = [None] * len(self._wrappers)

    def capture(self) -> list[Order]:
        """On every rank, outside the backward pass."""
        pairs = zip(self._wrappers, self._orders, strict=True)
        self._orders = [_order(ddp) if order is None else order for ddp, order in pairs]
        return self._orders

    def restore(self, orders: Sequence[Order]) -> None:
        """On every rank, before the first step."""
        if len(orders) == len(self._wrappers):
            pairs = zip(self._wrappers, orders, strict=True)
            self._orders = [
                order if order is not None and _regroup(ddp, order.tolist()) else None for ddp, order in pairs
            ]


def _regroups(ddp: Any) -> bool:
    has_reducer = "reducer" in vars(ddp) and not getattr(ddp, "_use_python_reducer", False)
    return has_reducer and (ddp.static_graph or not ddp.find_unused_parameters)


def _reduced(ddp: Any) -> tuple[list[Any], list[bool]]:
    """The parameters, and whether each has a sparse gradient."""
    build = getattr(ddp, "_build_params_for_reducer", None) or ddp._build_parameters_for_reducer
    return build()


def _order(ddp: Any) -> Order:
    if ddp.reducer._rebuild_buckets():  # as its next forward pass would
        ddp._has_rebuilt_buckets = True
    numbers = {id(parameter): at for at, parameter in enumerate(_reduced(ddp)[0])}
    buckets = [
        [numbers.get(id(p), -1) for p in bucket.parameters()] for bucket in ddp.reducer._get_zeros_like_grad_buckets()
    ]
    # Lightning's manual optimization regroups without setting the flag. The first buckets are in ascending order.
    if ddp._has_rebuilt_buckets or any(bucket != sorted(bucket) for bucket in buckets):
        return torch.tensor([at for bucket in buckets for at in bucket])
    return None


def _regroup(ddp: Any, order: list[int]) -> bool:
    """Make a reducer that takes `order` for the one in which the gradients have become ready."""
    parameters, are_sparse = _reduced(ddp)
    has_builtin_hook = not ddp._comm_hooks and ddp._get_ddp_logging_data().get("comm_hook")
    if sorted(order) != list(range(len(parameters))) or has_builtin_hook:
        return False
    parameters, are_sparse = [parameters[at] for at in order], [are_sparse[at] for at in order]
    ddp.reducer._remove_autograd_hooks()
    ddp._ddp_init_helper(parameters, are_sparse, ddp._build_debug_param_to_name_mapping(parameters), ddp.static_graph)
    for hook, state in ddp._comm_hooks:
        torch.distributed._register_comm_hook(ddp.reducer, state, hook)
    if getattr(ddp, "_require_manual_backward_finalization", False):
        ddp.require_manual_backward_finalization = True
    if ddp.static_graph:
        ddp.reducer._set_static_graph()
        ddp.logger._set_static_graph()
    ddp.reducer._push_all_rebuilt_params()
    ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets()
    return True

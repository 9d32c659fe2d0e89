"""Put whole tensors into an engine's module, whose parameters may be partitioned."""

from collections.abc import Mapping
from typing import Any

import deepspeed
import torch

from lightning_async_ckpt.errors import CheckpointError


def set_parameter(parameter: torch.nn.Parameter, value: torch.Tensor) -> None:
    """On every rank."""
    with deepspeed.zero.GatheredParameters([parameter], modifier_rank=0):
        parameter.data.copy_(value)


def load_full_weights(engine: Any, weights: Mapping[str, Any], strict: bool) -> None:
    """On every rank, each with all of the module's state dict."""
    module = engine.module
    if not engine.zero_optimization_partition_weights():
        module.load_state_dict(weights, strict=strict)
        return
    parameters = dict(module.named_parameters(remove_duplicate=False))
    rest = module.load_state_dict({name: weights[name] for name in weights if name not in parameters}, strict=False)
    missing = [name for name in rest.missing_keys if name not in weights]
    if strict and (missing or rest.unexpected_keys):
        raise CheckpointError(
            f"The checkpoint is of another model: it lacks {missing}, and has {rest.unexpected_keys} too many. "
            "Use the model that saved it, or turn strict loading off."
        )
    for name, parameter in module.named_parameters():
        if name in weights:
            set_parameter(parameter, weights[name])

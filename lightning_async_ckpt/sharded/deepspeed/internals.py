"""Every use of DeepSpeed's private API. tests/programs/plain_deepspeed.py fails when one of them moves."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from typing import Any

import torch

from lightning_async_ckpt._util.patching import shadowed, wrap
from lightning_async_ckpt.errors import CheckpointError

# By exact class: subclasses (SuperOffload, ZenFlow) change their state during the backward pass.
_MASTER_WEIGHTS = {
    "DeepSpeedZeroOptimizer": "single_partition_of_fp32_groups",
    "DeepSpeedZeroOptimizer_Stage3": "fp32_partitioned_groups_flat",
    "BF16_Optimizer": "fp32_groups_flat_partition",
}
_OPTIMIZER_WRITERS = (
    *("step", "load_state_dict", "refresh_fp32_params", "offload_states"),
    *("set_full_hp_param", "set_local_hp_param"),
)


def refuse_unsafe_config(config: Mapping[str, Any] | None) -> None:
    config = config or {}
    zero = config.get("zero_optimization")
    zero = zero if isinstance(zero, Mapping) else {}
    checkpoint = config.get("checkpoint") or {}
    if any((zero.get(key) or {}).get("device") == "nvme" for key in ("offload_optimizer", "offload_param")):
        problem = "NVMe offload keeps state in swap files that DeepSpeed copies by itself. Offload to the CPU"
    elif checkpoint.get("use_node_local_storage"):
        problem = "checkpoint.use_node_local_storage makes several ranks write the same file. Remove that option"
    elif checkpoint.get("writer") or config.get("datastates"):
        problem = "the DeepSpeed config names a checkpoint writer of its own. Remove that option"
    else:
        return
    raise CheckpointError(f"Checkpoints cannot be saved in the background: {problem}, or do without this package.")


def config_of(engine: Any) -> Any:
    """As a dict, even where the engine was given a file's path."""
    return engine._config._param_dict


def master_weights(engine: Any) -> list[torch.Tensor] | None:
    """This rank's fp32 partitions; None unless only `writers` change them."""
    attribute = _MASTER_WEIGHTS.get(type(engine.optimizer).__name__)
    return list(getattr(engine.optimizer, attribute)) if attribute else None


def unpadded_ranges(engine: Any) -> list[list[tuple[int, int]]]:
    """Under stage 3: where each fp32 partition holds weights. DeepSpeed 0.18 leaves the rest uninitialised."""
    partitions = []
    for parameters in engine.optimizer.fp16_groups:
        ranges, start, position = [], 0, 0
        for parameter in parameters:
            slot, rank = parameter.partition_numel(), torch.distributed.get_rank(parameter.ds_process_group)
            if (own := max(0, parameter.ds_numel - rank * slot)) < slot:
                ranges.append((start, position + own))
                start = position + slot
            position += slot
        partitions.append([*ranges, (start, position)])
    return partitions


def writers(engine: Any) -> Iterator[tuple[Any, str]]:
    """The methods that change the fp32 partitions or the optimizer's state, as (owner, name)."""
    yield from ((engine.optimizer, name) for name in _OPTIMIZER_WRITERS if hasattr(engine.optimizer, name))
    # Below stage 3, `safe_set_full_fp32_param` goes through the parameter.
    yield from ((p, "set_full_hp_param") for p in engine.module.parameters() if hasattr(p, "set_full_hp_param"))


def own_files(engine: Any, with_optimizer: bool) -> list[str]:
    """The names that this rank will surely load, if the checkpoint has them, in the order that it looks for them."""
    names = [os.path.basename(engine._get_ckpt_name("", ""))]
    if with_optimizer and engine.zero_optimization() and hasattr(engine.optimizer, "dp_process_group"):
        name = os.path.basename(engine._get_zero_ckpt_name("", ""))
        names += [name, name.removeprefix("bf16_") if name.startswith("bf16_") else f"bf16_{name}"]
    return names


def parameter_shapes(engine: Any) -> list[dict[str, torch.Size]]:
    """For each flat partition, in its order."""
    return list(engine._get_zero_param_shapes())


@contextmanager
def waiting_for_gathers() -> Iterator[None]:
    """DeepSpeed 0.18 waits only for a layer's last gather. Under gloo, the others may then be unfinished."""

    def gather_and_wait(gather: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if work := gather(*arguments, **keywords):
            work.wait()
        return work

    undo = wrap(import_module("deepspeed.comm"), "all_gather_into_tensor", gather_and_wait)
    try:
        yield
    finally:
        undo()


def gather_zero3_weights(engine: Any) -> Any:
    with waiting_for_gathers():
        return engine._zero3_consolidated_16bit_state_dict()


def universal_mode(engine: Any) -> AbstractContextManager[None]:
    return shadowed(engine._config, load_universal_checkpoint=True)


def leaving_frozen_parameters_in_place(engine: Any) -> AbstractContextManager[None]:
    """Stages 2 and 3 move each one to the CPU, on every rank, with a copy that blocks."""
    original = engine._get_param_fragment_func

    def fragment(parameter: Any) -> torch.Tensor:
        tensor: torch.Tensor = getattr(parameter, "ds_tensor", parameter)
        is_quantized = tensor.dtype != parameter.dtype
        return original(parameter) if is_quantized else tensor.detach()

    return shadowed(engine, _get_param_fragment_func=fragment)


def reading_full_weights_with(read: Callable[[], Any]) -> AbstractContextManager[None]:
    """For stage 3 without optimizer state, DeepSpeed 0.18 opens every file by itself."""
    module = import_module("deepspeed.runtime.engine")
    return shadowed(module, get_fp32_state_dict_from_zero_checkpoint=lambda folder: read())

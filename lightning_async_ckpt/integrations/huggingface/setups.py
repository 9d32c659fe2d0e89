"""Which distributed set-ups are served, and how their state is held."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from lightning_async_ckpt.checkpointer.saving.state import TrainingState
from lightning_async_ckpt.errors import SettingsError

Things = Callable[[], Sequence[Any]]


def refuse(problem: str, cure: str) -> None:
    raise SettingsError(f"Checkpoints cannot be saved in the background: {problem}. {cure}.")


def is_deepspeed(accelerator: Any) -> bool:
    return bool(accelerator.distributed_type == "DEEPSPEED")


def is_fsdp(accelerator: Any) -> bool:
    return bool(accelerator.distributed_type == "FSDP")


def check_accelerator(accelerator: Any) -> None:
    do_without = "Do without lightning-async-ckpt"
    if accelerator.distributed_type in ("XLA", "MEGATRON_LM"):
        refuse(f"{accelerator.distributed_type.value} writes its files by itself", do_without)
    if accelerator.project_configuration.save_on_each_node:
        refuse("save_on_each_node makes several ranks write the same file", "Turn it off, and save to a store")
    if is_fsdp(accelerator) and "LOCAL" in str(accelerator.state.fsdp_plugin.state_dict_type):
        refuse("FSDP's LOCAL_STATE_DICT is not served", "Use SHARDED_STATE_DICT or FULL_STATE_DICT")
    if is_deepspeed(accelerator):
        from lightning_async_ckpt.sharded.deepspeed.internals import refuse_unsafe_config

        refuse_unsafe_config(config := accelerator.state.deepspeed_plugin.deepspeed_config)
        if config.get("tensor_parallel", {}).get("autotp_size", 0) > 1:
            refuse("DeepSpeed's tensor parallelism is not served", do_without)
    elif not is_fsdp(accelerator) and getattr(accelerator.parallelism_config, "tp_enabled", False):
        refuse("tensor parallelism without FSDP is not served", do_without)


def check_trainer(trainer: Any, is_trial: bool, is_continuous: bool) -> None:
    args = trainer.args
    check_accelerator(trainer.accelerator)
    if args.save_on_each_node:
        refuse("save_on_each_node makes several ranks write the same file", "Turn it off, and save to a store")
    if args.enable_jit_checkpoint:
        refuse("enable_jit_checkpoint saves by itself", "Turn it off: continuous=True saves on SIGTERM")
    is_sharded_already = getattr(trainer, "is_distributed_loading_by_transformers", False)
    if args.parallel_mode.value == "sagemaker_model_parallel" or is_sharded_already:
        refuse("the model was sharded as it was loaded", "Shard it with the Trainer's fsdp or deepspeed argument")
    if is_trial:
        refuse("hyperparameter_search is not served", "Make a Trainer for each trial, with a folder of its own")
    if is_continuous and args.auto_find_batch_size:
        refuse("auto_find_batch_size starts a run over, so it cannot resume exactly", "Give the batch size")


def inner_optimizer(optimizer: Any) -> Any:
    """Without the wrappers of Accelerate and DeepSpeed."""
    while type(optimizer).__module__.startswith(("accelerate.", "deepspeed.")) and hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def state_of(accelerator: Any, modules: Things, optimizers: Things) -> TrainingState:
    """Under DeepSpeed, `modules` gives the engine."""
    device = torch.device(accelerator.device)

    def inner() -> list[Any]:
        return [inner_optimizer(optimizer) for optimizer in optimizers() if optimizer is not None]

    if is_deepspeed(accelerator):
        from lightning_async_ckpt.sharded.deepspeed.format import DeepSpeedFormat

        return DeepSpeedFormat(lambda: modules()[0], device)
    if is_fsdp(accelerator):
        from lightning_async_ckpt.sharded.dcp.format import DcpFormat

        return DcpFormat(modules, inner, device, "SHARDED" in str(accelerator.state.fsdp_plugin.state_dict_type))
    return TrainingState(modules, inner, device)


def trainers_state(trainer: Any) -> TrainingState:
    model = "model_wrapped" if trainer.is_deepspeed_enabled else "model"
    return state_of(trainer.accelerator, lambda: [getattr(trainer, model)], lambda: [trainer.optimizer])

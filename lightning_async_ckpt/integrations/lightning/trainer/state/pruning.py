"""ModelPruning's masks. Its checkpoints either lack them, or name parameters that a new model does not have."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.utils import prune

from ...classes import is_a

KEY = "async_ckpt_pruning"  # in a checkpoint. It is the same on all ranks, and as large as the model.


def _targets(trainer: Any) -> Iterator[tuple[str, Any, str, Any]]:
    """Each tensor's name in the model, its module, its name there, and the module's copy for the lottery ticket."""
    for callback in (callback for callback in trainer.callbacks if is_a(callback, "ModelPruning")):
        paths = {id(module): path for path, module in trainer.lightning_module.named_modules()}
        for module, name in callback._parameters_to_prune:
            original = (callback._original_layers or {}).get(id(module), {}).get("data")
            yield f"{paths[id(module)]}.{name}".lstrip("."), module, name, original


def capture(trainer: Any) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for key, module, name, original in _targets(trainer):
        saved: dict[str, Any] = state.setdefault(key, {})
        parameter = getattr(module, f"{name}_orig", None)
        if parameter is not None:
            saved |= {"unmasked": parameter.detach(), "mask": getattr(module, f"{name}_mask").bool()}
            # It ranks the weights of the last forward pass, and none may come before the epoch's end.
            if trainer.fit_loop.epoch_loop._is_training_done or trainer.should_stop:
                saved["masked"] = getattr(module, name).detach()
        if original is not None:
            saved["original"] = getattr(original, name).detach()
            # On the CPU, rewinding makes the parameter share the original's memory.
            saved["is_shared"] = parameter is not None and parameter.data_ptr() == saved["original"].data_ptr()
    return {KEY: state} if state else {}


def take_masks_out(trainer: Any, checkpoint: dict[str, Any]) -> None:
    """Before the weights are loaded. Masks reorder a module's parameters, so they wait until the optimizer is made."""
    for key, module, name, _ in _targets(trainer):
        if "mask" in (saved := checkpoint.get(KEY, {}).get(key, {})) and not hasattr(module, f"{name}_orig"):
            weights = checkpoint["state_dict"]
            weights.pop(f"{key}_orig", None), weights.pop(f"{key}_mask", None)
            weights[key] = saved["unmasked"]


def restore(trainer: Any, state: dict[str, Any]) -> None:
    for key, module, name, original in _targets(trainer):
        saved, device = state.get(key, {}), getattr(module, name).device
        if "mask" in saved:
            prune.custom_from_mask(module, name, saved["mask"].to(device))
        if "masked" in saved:
            setattr(module, name, saved["masked"].to(device))
        if original is not None and "original" in saved:
            source: torch.Tensor = getattr(module, f"{name}_orig") if saved["is_shared"] else saved["original"].clone()
            getattr(original, name).data = source.data

"""Every use of the private API of transformers and Accelerate. test_internals.py fails when one of them moves."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any

import torch

from lightning_async_ckpt._util.patching import shadowed

# The Trainer's methods that are wrapped.
SAVE, PUSH, LOAD_BEST = "_save_checkpoint", "_push_from_checkpoint", "_load_best_model"
INIT_STATE, RUN_EPOCH, FINALIZE = "_init_training_state", "_run_epoch", "_finalize_training"
LOG_EVALUATE_SAVE, EVALUATE = "_maybe_log_save_evaluate", "_evaluate"
LOAD_RNG, AFTER_LOAD = "_load_rng_state", "_issue_warnings_after_load"
SAVE_STEPS = (SAVE, "save_model", "_save", "_save_optimizer_and_scheduler")

# Each of these binds safetensors' writer under a name of its own.
SAFETENSORS_WRITERS = {
    "safetensors.torch": "save_file",
    "transformers.modeling_utils": "safe_save_file",
    "peft.peft_model": "safe_save_file",
    "accelerate.utils.other": "safe_save_file",
}
# The loggers that read the folder in `on_save` only if this attribute is set.
UPLOAD_SWITCHES = {
    "ClearMLCallback": "_log_model",
    "DagsHubCallback": "_log_artifacts",
    "DVCLiveCallback": "_log_model",
    "FlyteCallback": "sync_checkpoints",
    "MLflowCallback": "_log_artifacts",
    "NeptuneCallback": "_should_upload_checkpoint",
    "WandbCallback": "_log_model",
}
_IDLE_ON_SAVE = ("SwanLabCallback", "TrackioCallback")


def do_nothing(*arguments: Any, **keywords: Any) -> None:
    pass


def safetensors_writers() -> Iterator[tuple[Any, str]]:
    return ((sys.modules[module], name) for module, name in SAFETENSORS_WRITERS.items() if module in sys.modules)


def folder_readers(trainer: Any) -> list[str]:
    """The names of those that expect the files on the local disk as soon as a save returns."""
    idle = import_module("transformers").TrainerCallback.on_save

    def reads(callback: Any) -> bool:
        kind = type(callback)
        if getattr(callback.on_save, "__func__", None) is idle:
            return False
        if not kind.__module__.startswith("transformers."):
            return True
        switch = getattr(callback, UPLOAD_SWITCHES.get(kind.__name__, ""), kind.__name__ not in _IDLE_ON_SAVE)
        return bool(switch) and getattr(switch, "value", switch) not in ("false", "end")

    names = [type(callback).__name__ for callback in trainer.callback_handler.callbacks if reads(callback)]
    return names + ["push_to_hub"] * (trainer.args.push_to_hub and trainer.args.hub_strategy != "end")


def has_own_save(trainer: Any) -> bool:
    """Whether the script's code runs inside a save. It may swap weights in and out, as for a moving average."""
    own = (kind for kind in type(trainer).__mro__ if kind.__module__.partition(".")[0] not in ("transformers", "trl"))
    return any(name in vars(kind) for kind in own for name in SAVE_STEPS)


def has_save_hooks(accelerator: Any) -> bool:
    return bool(accelerator._save_model_state_pre_hook)


def without_progress_bars() -> AbstractContextManager[None]:
    return shadowed(import_module("transformers.utils.logging"), _tqdm_active=False)


def without_final_rotation() -> AbstractContextManager[None]:
    return shadowed(import_module("transformers.trainer"), sort_checkpoints=lambda **keywords: [])


def without(trainer: Any, *methods: str) -> AbstractContextManager[None]:
    return shadowed(trainer, **dict.fromkeys(methods, do_nothing))


def batch_skipper(trainer: Any) -> tuple[Any, str]:
    """Older versions have no method for it."""
    if hasattr(trainer, "get_resumed_dataloader"):
        return trainer, "get_resumed_dataloader"
    return import_module("transformers.trainer"), "skip_first_batches"


def sums_of(trainer: Any) -> dict[str, Any]:
    """What the next logged loss is made of."""
    return {"loss": trainer._tr_loss.cpu(), "logged_at": trainer._globalstep_last_logged}


def put_sums(trainer: Any, sums: dict[str, Any]) -> torch.Tensor:
    trainer._globalstep_last_logged = sums["logged_at"]
    loss: torch.Tensor = trainer._tr_loss.copy_(sums["loss"])
    return loss


def persistent_eval_loaders(trainer: Any) -> list[str]:
    return list(getattr(trainer, "_eval_dataloaders", ()))


def prepared(accelerator: Any, kind: str) -> Callable[[], list[Any]]:
    """Its "models", "optimizers", "schedulers" or "dataloaders", asked for anew each time."""
    return lambda: list(getattr(accelerator, f"_{kind}"))

"""Choose the adapter for what the script has made."""

import sys
from typing import Any

from typing_extensions import Unpack

from lightning_async_ckpt.checkpointer.policies.policy import read_policy_and_settings, split, warn_of_idle_variables
from lightning_async_ckpt.errors import SettingsError
from lightning_async_ckpt.settings import CONTINUOUS, Place, RunKeywords, read_continuous

from .accelerator import AcceleratorCheckpoints
from .trainer import TrainerCheckpoints

_ATTACHED = "_async_checkpoints"


def attach(
    target: Any,
    url: Place | None = None,
    *,
    continuous: bool | None = None,
    **keywords: Unpack[RunKeywords],
) -> Any:
    """On every rank. Makes a `Trainer` or an `Accelerator` save in the background, to any store.

        attach(trainer, "s3://bucket/run", continuous=True)
        trainer.train()     # and the same again after any failure

    Without a `url`, a Trainer saves in its `output_dir`, which may be a URL. With `continuous`, it also saves as often
    as `overhead` pays for and on SIGTERM, and resumes by itself; an Accelerator's loop gets that from `continuous(...)`
    of the object that this returns. The other keywords are those of `ContinuousCheckpoint`, and the settings.
    """
    policy, read = read_policy_and_settings(url, keywords)
    if not (continuous is None or isinstance(continuous, bool)):
        raise SettingsError(f"continuous={continuous!r} is not valid. Give True or False.")
    is_trainer = _is_a(target, "transformers.trainer", "Trainer")
    if not (is_trainer or _is_a(target, "accelerate.accelerator", "Accelerator")):
        raise SettingsError(f"attach takes a transformers.Trainer or an accelerate.Accelerator, not {target!r:.80}.")
    if is_trainer and continuous is None:
        continuous = read_continuous()
        if not continuous and (given := split(keywords)[0]):
            raise SettingsError(f"The options of a continuous run ({', '.join(given)}) need continuous=True.")
    if is_trainer and not continuous and target.is_world_process_zero():
        warn_of_idle_variables(f"Set {CONTINUOUS}=1, or pass continuous=True to attach.")
    if earlier := attached_to(target):
        earlier.close()
    if is_trainer:
        vars(target)[_ATTACHED] = TrainerCheckpoints(target, read, url, policy if continuous else None)
    else:
        vars(target)[_ATTACHED] = AcceleratorCheckpoints(target, read, url, policy, expects_loop=bool(continuous))
    return attached_to(target)


def attached_to(target: Any) -> Any:
    return vars(target).get(_ATTACHED)


def _is_a(target: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(target, getattr(sys.modules[module], name))

"""How the variables reach an unchanged script of Hugging Face's. Importing this loads no framework."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._util.patching import wrap
from ..settings import CONTINUOUS, read_continuous, read_toggle

_OF_TRAINER = "_async_checkpoints_by_trainer"


def serve_trainer(module: ModuleType) -> None:
    wrap(module.Trainer, "__init__", _make_trainer)


def serve_accelerator(module: ModuleType) -> None:
    wrap(module.Accelerator, "prepare", _prepare)


def _make_trainer(original: Callable[..., None], trainer: Any, *arguments: Any, **keywords: Any) -> None:
    original(trainer, *arguments, **keywords)
    vars(trainer.accelerator)[_OF_TRAINER] = True
    if read_toggle():
        from ..integrations.huggingface.attach import attach

        attach(trainer)


def _prepare(original: Callable[..., Any], accelerator: Any, *arguments: Any, **keywords: Any) -> Any:
    prepared = original(accelerator, *arguments, **keywords)
    if _OF_TRAINER not in vars(accelerator) and read_toggle():
        from .._util.reporting import log
        from ..checkpointer.policies.policy import warn_of_idle_variables
        from ..integrations.huggingface.attach import attach, attached_to

        if not attached_to(accelerator):
            attach(accelerator).loaders.resumes_unasked = False
            if accelerator.is_main_process:
                cure = "Train on `attach(accelerator).continuous(loader)`."
                if read_continuous():
                    log.warning("%s has no effect on a loop of your own. %s", CONTINUOUS, cure)
                warn_of_idle_variables(cure)
    return prepared

"""Give a run's figures to the loggers of a Trainer or an Accelerator."""

import copy
from collections.abc import Callable
from typing import Any

from lightning_async_ckpt._util.patching import shadowed
from lightning_async_ckpt.checkpointer.base import BaseCheckpointer


def _named(figures: dict[str, float]) -> dict[str, float]:
    return {f"checkpoint/{name}": value for name, value in figures.items()}


def _is_integration(callback: Any) -> bool:
    return any(kind.__module__.startswith("transformers.integrations") for kind in type(callback).__mro__)


def tell_integrations(trainer: Any, figures: dict[str, float]) -> None:
    """`Trainer.log` would also put them in `log_history`, and show them to callbacks that steer the run."""
    handler = trainer.callback_handler
    if figures:
        with shadowed(handler, callbacks=list(filter(_is_integration, handler.callbacks))):
            handler.on_log(trainer.args, trainer.state, copy.copy(trainer.control), _named(figures))


def log_with_figures(
    checkpointer: BaseCheckpointer, original: Callable[..., Any], values: Any, *arguments: Any, **keywords: Any
) -> Any:
    """They go with the script's own values, since a tracker may drop what comes with another count of steps."""
    figures = _named(checkpointer.figures) if checkpointer.watch.is_running else {}
    return original(figures | values if figures and isinstance(values, dict) else values, *arguments, **keywords)

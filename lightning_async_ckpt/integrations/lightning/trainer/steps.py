"""Whether a Trainer may be saved now, or holds gradients that no checkpoint would keep."""

from typing import Any


def is_between_steps(trainer: Any, has_stepped: bool) -> bool:
    """After a batch. `has_stepped` says that Lightning has ended a step with it, or the epoch."""
    # DeepSpeed accumulates across epochs, so its steps need not be those that Lightning counts.
    if engine := getattr(trainer.strategy, "deepspeed_engine", None):
        return bool(engine.micro_steps % engine.gradient_accumulation_steps() == 0)
    return has_stepped

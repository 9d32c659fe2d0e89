"""What the checkpoints in a run's folder are called, whichever adapter has saved them."""

import re

from ..format.catalog import CONTINUOUS, SUFFIXES

RAY_FILE = "checkpoint.ckpt"  # in a folder for each checkpoint
RAY_CHECKPOINT, RAY_MILESTONE = "checkpoint_", "milestone_"  # how those folders' names begin
OF_TRAINER = re.compile(r"checkpoint-(\d+)")  # which Hugging Face's Trainer saves for the script


def path_of(child: str) -> str | None:
    """Where the checkpoint would lie that a child of the run's folder stands for. None for any other child."""
    if child.startswith((RAY_CHECKPOINT, RAY_MILESTONE)) and not child.endswith(SUFFIXES):
        return f"{child}/{RAY_FILE}"
    return None if step_in(child) is None else child


def step_in(name: str) -> int | None:
    match = CONTINUOUS.fullmatch(name) or OF_TRAINER.fullmatch(name)
    return int(match[1]) if match else None

"""For Hugging Face's Trainer and Accelerate."""

from .integrations.huggingface.accelerator import AcceleratorCheckpoints
from .integrations.huggingface.attach import attach
from .integrations.huggingface.trainer import TrainerCheckpoints

__all__ = ["AcceleratorCheckpoints", "TrainerCheckpoints", "attach"]

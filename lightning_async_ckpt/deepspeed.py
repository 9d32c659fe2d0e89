"""For a DeepSpeed engine without Lightning."""

from .integrations.deepspeed.engine import EngineCheckpoints, attach

__all__ = ["EngineCheckpoints", "attach"]

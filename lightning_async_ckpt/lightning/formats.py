"""What a strategy saves: one file, DeepSpeed's shards, or `torch.distributed.checkpoint`'s."""

from typing import Any, Literal

Format = Literal["file", "gathered", "deepspeed", "dcp"]


def is_a(thing: Any, class_name: str) -> bool:
    """`isinstance` by name, which holds for `lightning` and `pytorch_lightning` alike."""
    return any(kind.__name__ == class_name for kind in type(thing).__mro__)


def format_of(strategy: Any, consolidate: bool) -> Format:
    """ "gathered" is one file too, but of a model that lives in shards."""
    if is_a(strategy, "DeepSpeedStrategy"):
        return "gathered" if consolidate else "deepspeed"
    if is_a(strategy, "FSDPStrategy") or is_a(strategy, "ModelParallelStrategy"):
        from .hooks import saves_shards

        return "dcp" if saves_shards(strategy) else "gathered"
    return "file"

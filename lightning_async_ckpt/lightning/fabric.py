"""`Fabric.save` overlaps too. Its saves are waited for by `load`, at the end of `launch`, and at exit."""

import warnings
from collections.abc import Callable
from typing import Any

from .. import ranks
from .plugin import plugin_of

Original = Callable[..., Any]


def save(original: Original, fabric: Any, *arguments: Any, **keywords: Any) -> None:
    io = plugin_of(fabric)
    if io is None:
        original(fabric, *arguments, **keywords)
        return
    earlier = io.last_ticket
    with io.overlapped():
        original(fabric, *arguments, **keywords)
    if fabric.is_global_zero and io.last_ticket is earlier:
        warnings.warn(
            f"Fabric's {type(fabric.strategy).__name__} saves without AsyncS3CheckpointIO, so the save blocked and "
            "went to a local path. Use the Trainer, or lightning_async_ckpt.deepspeed.attach on the engine.",
            stacklevel=3,
        )


def load(original: Original, fabric: Any, *arguments: Any, **keywords: Any) -> Any:
    if io := plugin_of(fabric):
        ranks.together(io.wait)  # only rank 0 knows what is still uploading
    return original(fabric, *arguments, **keywords)


def backward(original: Original, fabric: Any, *arguments: Any, **keywords: Any) -> None:
    if io := plugin_of(fabric):
        io.saver.poll()
    original(fabric, *arguments, **keywords)


def run_launched(original: Original, fabric: Any, *arguments: Any, **keywords: Any) -> Any:
    io = plugin_of(fabric)
    if io is None:
        return original(fabric, *arguments, **keywords)
    with io.saver:  # a spawned process runs no exit handlers
        return original(fabric, *arguments, **keywords)

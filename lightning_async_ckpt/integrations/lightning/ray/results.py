"""The model at the end of a run."""

from typing import Any, TypeVar

from lightning_async_ckpt.errors import NoCheckpointError
from lightning_async_ckpt.storage.access import Access

from .. import modules

T = TypeVar("T")


def load_module(module_class: type[T], result: Any, **keywords: Any) -> T:
    """The whole model in a `Result`'s last checkpoint, or in a `Checkpoint`, with the credentials of the run.

    The `keywords` are those of `load_from_checkpoint`.
    """
    checkpoint = getattr(result, "checkpoint", result)
    if not hasattr(checkpoint, "filesystem"):
        raise NoCheckpointError("There is no checkpoint in this. Give the Result of a run that has reported one.")
    access = Access(filesystem=checkpoint.filesystem)
    url = access.on_filesystem(checkpoint.path)
    return modules.load_module(module_class, access.store(url), url, **keywords)

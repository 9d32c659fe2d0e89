"""The model at the end of a run."""

from typing import Any, TypeVar

from lightning_async_ckpt.errors import NoCheckpointError
from lightning_async_ckpt.storage.access import Access

from .. import modules

T = TypeVar("T")


def load_module(module_class: type[T], result: Any, **keywords: Any) -> T:
    """Load the whole model from a Ray `Result`'s last checkpoint, or from a `Checkpoint`, whatever the strategy was.

        model = load_module(MyModule, TorchTrainer(train, ...).fit())

    It uses the credentials of the run's storage. The `keywords` are those of `load_from_checkpoint`.
    """
    checkpoint = getattr(result, "checkpoint", result)
    if not hasattr(checkpoint, "filesystem"):
        raise NoCheckpointError("There is no checkpoint in this. Give the Result of a run that has reported one.")
    access = Access(filesystem=checkpoint.filesystem)
    url = access.on_filesystem(checkpoint.path)
    return modules.load_module(module_class, access.store(url), url, **keywords)

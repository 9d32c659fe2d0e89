"""Make a LightningModule from a checkpoint of any kind."""

from importlib import import_module
from typing import Any, TypeVar

from lightning_async_ckpt._util.patching import wrap
from lightning_async_ckpt.errors import CheckpointError
from lightning_async_ckpt.export import newest, weights
from lightning_async_ckpt.storage.base import Store

T = TypeVar("T")


def load_module(
    module_class: type[T],
    store: Store,
    url: str,
    key: str | None = None,
    weights_only: bool | None = None,
    **keywords: Any,
) -> T:
    """The `keywords` are those of `load_from_checkpoint`."""
    base = next((kind for kind in getattr(module_class, "__mro__", ()) if kind.__name__ == "LightningModule"), None)
    if base is None:
        raise CheckpointError(f"Give a subclass of LightningModule, not {module_class!r:.80}.")
    package = base.__module__.partition(".core.")[0]
    wanted = weights.Wanted(key=key, weights_only=weights_only)
    state, extras = newest.read(store, url, None, lambda found: weights.read(store, found, wanted))
    checkpoint = {"pytorch-lightning_version": import_module(package).__version__} | extras | {"state_dict": state}
    # Its public way in is a file, which would take the weights' memory twice more.
    marker = f"{url} (in memory)"

    def load(original: Any, path: Any, *arguments: Any, **options: Any) -> Any:
        return checkpoint if path is marker else original(path, *arguments, **options)

    undo = wrap(import_module(f"{package}.core.saving"), "pl_load", load)
    device = keywords.pop("map_location", None)
    try:
        module = module_class.load_from_checkpoint(marker, **keywords)  # type: ignore[attr-defined]
    finally:
        undo()
    loaded: T = module.to(device) if device else module
    return loaded

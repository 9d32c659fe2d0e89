"""The two methods that are wrapped on Lightning's classes. All else is mixed into the objects of one Trainer or Fabric.

A `CheckpointIO` never sees its Trainer, and no callback runs before `ckpt_path` is resolved. `_select_ckpt_path` runs
at the start of every `fit`, `validate`, `test` and `predict`, in spawned processes too.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from .._util.patching import wrap

_PACKAGES = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}
_wrapped: set[type] = set()


def install() -> None:
    import_module("lightning.pytorch")
    for package, fabric_package in _PACKAGES.items():
        if package in sys.modules:
            connector = import_module(f"{package}.trainer.connectors.checkpoint_connector")._CheckpointConnector
            _wrap_once(connector, "_select_ckpt_path", _select_ckpt_path)
            _wrap_once(import_module(fabric_package).Fabric, "__init__", _init_fabric)


def accept_as_plugin(kind: type) -> None:
    """pytorch_lightning has a `CheckpointIO` class of its own."""
    for package, fabric_package in _PACKAGES.items():
        if package in sys.modules:
            import_module(f"{fabric_package}.plugins").CheckpointIO.register(kind)


def _wrap_once(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    if owner not in _wrapped:
        wrap(owner, name, wrapper)
        _wrapped.add(owner)


def checkpoint_io_of(owner: Any) -> Any:
    """Of a Trainer, a Fabric or a strategy. The public property makes one, or raises where a strategy has none."""
    return vars(getattr(owner, "strategy", owner)).get("_checkpoint_io")


def _select_ckpt_path(original: Callable[..., Any], connector: Any, *arguments: Any, **keywords: Any) -> Any:
    trainer = connector.trainer
    if asker := next((callback for callback in trainer.callbacks if hasattr(type(callback), "_install_plugin")), None):
        asker._install_plugin(trainer)
    if hasattr(type(io := checkpoint_io_of(trainer)), "_attach_to_trainer"):
        io._attach_to_trainer(trainer)
    return original(connector, *arguments, **keywords)


def _init_fabric(original: Callable[..., Any], fabric: Any, *arguments: Any, **keywords: Any) -> None:
    original(fabric, *arguments, **keywords)
    if hasattr(type(io := checkpoint_io_of(fabric)), "_attach_to_fabric"):
        io._attach_to_fabric(fabric)

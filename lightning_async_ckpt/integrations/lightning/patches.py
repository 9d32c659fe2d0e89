"""What is wrapped on Lightning's classes and modules. All else is mixed into the objects of one Trainer or Fabric.

A `CheckpointIO` never sees its Trainer, and no callback runs before `ckpt_path` is resolved. `_select_ckpt_path` runs
at the start of every `fit`, `validate`, `test` and `predict`, in spawned processes too.
"""

import sys
from collections.abc import Callable, Iterable
from pkgutil import resolve_name
from typing import Any

import fsspec
import lightning.pytorch  # noqa: F401  # so that it is always among the imported packages

from lightning_async_ckpt._util.patching import wrap
from lightning_async_ckpt.checkpointer.notices.loader_workers import shield_loader_workers
from lightning_async_ckpt.errors import SettingsError
from lightning_async_ckpt.settings import read_continuous, read_toggle
from lightning_async_ckpt.storage.registry import backend_of

from . import launchers
from .classes import is_a

_TRAINER_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_FABRIC_PACKAGES = ("lightning.fabric", "lightning_fabric")
_HAS_THE_PLUGIN = "_awaits_async_checkpoint_io"  # on a Fabric, during its `__init__`
_wrapped: set[tuple[str, str]] = set()


def install() -> None:
    defer_filesystems()
    trainers, fabrics = _TRAINER_PACKAGES, _FABRIC_PACKAGES
    _wrap(trainers, "trainer.connectors.checkpoint_connector:_CheckpointConnector._select_ckpt_path", _select_ckpt_path)
    _wrap(fabrics, "fabric:Fabric.__init__", _init_fabric)
    _wrap(trainers + fabrics, "strategies.launchers.multiprocessing:_MultiProcessingLauncher.launch", _spawn_ranks)
    _wrap(fabrics, "strategies.launchers.subprocess_script:_ChildProcessObserver.run", launchers.note_ranks)
    _wrap(fabrics, "strategies.launchers.subprocess_script:_ChildProcessObserver._run", launchers.check_ranks)


def _wrap(packages: tuple[str, ...], target: str, wrapper: Callable[..., Any]) -> None:
    """Once in each of the `packages` that has been imported."""
    for package in filter(sys.modules.__contains__, packages):
        owner_path, _, name = f"{package}.{target}".rpartition(".")
        if (owner_path, name) not in _wrapped:
            wrap(resolve_name(owner_path), name, wrapper)
            _wrapped.add((owner_path, name))


def _spawn_ranks(original: Callable[..., Any], launcher: Any, *arguments: Any, **keywords: Any) -> Any:
    strategy, trainer = launcher._strategy, keywords.get("trainer")
    if not (_fits_continuously(trainer) if trainer else hasattr(type(checkpoint_io_of(strategy)), "_attach_to_fabric")):
        return original(launcher, *arguments, **keywords)
    requeue_signal = getattr(strategy.cluster_environment, "requeue_signal", None)
    with shield_loader_workers(), launchers.passing_notices_on(requeue_signal):  # the ranks share its resource tracker
        return original(launcher, *arguments, **keywords)


def _fits_continuously(trainer: Any) -> bool:
    """The variable adds its callback only in the spawned ranks."""
    return trainer.state.fn == "fit" and any(
        is_a(callback, "ContinuousCheckpoint") or (is_a(callback, "Switch") and read_toggle() and read_continuous())
        for callback in trainer.callbacks
    )


def accept_as_plugin(kind: type) -> None:
    """pytorch_lightning has a `CheckpointIO` class of its own."""
    for package in filter(sys.modules.__contains__, _FABRIC_PACKAGES):
        sys.modules[f"{package}.plugins"].CheckpointIO.register(kind)


def checkpoint_io_of(owner: Any) -> Any:
    """Of a Trainer, a Fabric or a strategy. The public property makes one, or raises where a strategy has none."""
    return vars(getattr(owner, "strategy", owner)).get("_checkpoint_io")


def _select_ckpt_path(original: Callable[..., Any], connector: Any, *arguments: Any, **keywords: Any) -> Any:
    trainer = connector.trainer
    if installer := next((each for each in trainer.callbacks if hasattr(type(each), "_install_plugin")), None):
        installer._install_plugin(trainer)
    if hasattr(type(io := checkpoint_io_of(trainer)), "_attach_to_trainer"):
        io._attach_to_trainer(trainer)
    return original(connector, *arguments, **keywords)


def _init_fabric(original: Callable[..., Any], fabric: Any, *arguments: Any, **keywords: Any) -> None:
    """Fabric's FSDP strategies refuse any `CheckpointIO`, so ours goes past the connector."""
    given = keywords.get("plugins") or []
    others = list(given) if isinstance(given, Iterable) else [given]
    ours = next((plugin for plugin in others if hasattr(type(plugin), "_attach_to_fabric")), None)
    if ours:
        others.remove(ours)
    vars(fabric)[_HAS_THE_PLUGIN] = bool(ours)
    original(fabric, *arguments, **keywords | ({"plugins": others} if others or ours else {}))
    del vars(fabric)[_HAS_THE_PLUGIN]
    if ours and (present := checkpoint_io_of(fabric)):
        raise SettingsError(f"This Fabric has a {type(present).__name__} too. Give it one CheckpointIO.")
    if hasattr(type(io := ours or checkpoint_io_of(fabric)), "_attach_to_fabric"):
        give_to_fabric(fabric, io)


def give_to_fabric(fabric: Any, io: Any) -> None:
    fabric.strategy._checkpoint_io = io
    io._attach_to_fabric(fabric)


def let_fabric_meet_its_callbacks() -> None:
    """For the variable, whose entry point runs inside `Fabric.__init__` and is not told whose."""
    _wrap(_FABRIC_PACKAGES, "fabric:Fabric._prepare_run_method", _prepare_run_method)


def _prepare_run_method(original: Callable[..., Any], fabric: Any) -> None:
    for callback in [callback for callback in fabric._callbacks if hasattr(type(callback), "_install_in_fabric")]:
        fabric._callbacks.remove(callback)
        if not vars(fabric).get(_HAS_THE_PLUGIN):
            callback._install_in_fabric(fabric)
    original(fabric)


class _Unopened:
    """A filesystem that is made when it is first used. With the plugin it never is."""

    def __init__(self, url: str) -> None:
        self._url = url

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_url":
            raise AttributeError(name)
        return getattr(fsspec.core.url_to_fs(self._url)[0], name)


def defer_filesystems() -> None:
    """ModelCheckpoint opens its store at once, with default credentials. Azure then raises, and GCS searches long."""

    def get_filesystem(original: Callable[..., Any], path: Any, **keywords: Any) -> Any:
        is_eager = backend_of(str(path)).connects_at_once and not keywords
        return _Unopened(str(path)) if is_eager else original(path, **keywords)

    _wrap(_TRAINER_PACKAGES, "callbacks.model_checkpoint.get_filesystem", get_filesystem)

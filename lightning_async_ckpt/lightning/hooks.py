"""Every use of Lightning's private API, apart from ModelCheckpoint's in `model_checkpoint.py`.

A `CheckpointIO` sees neither the Trainer nor the saves of DeepSpeed and FSDP, and no callback runs
before `ckpt_path` is resolved. So a few methods are wrapped, on their classes, which also survives
pickling a Trainer. Each wrapper only calls the original unless the Trainer has our plugin.
tests/lightning/test_hooks.py fails when one of them moves.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from .. import critical, ranks
from ..errors import CorruptCheckpointError
from ..patching import shadowed, wrap
from ..reporting import log
from . import dcp_strategy, deepspeed_strategy, fabric, model_checkpoint
from .attach import attach
from .formats import is_a
from .plugin import AsyncS3CheckpointIO, plugin_of
from .resume import find_last

_PACKAGES = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}
_installed: set[str] = set()


class _Last(str):
    """Stands for "last" until the ranks can agree on it and ModelCheckpoint knows its folder."""


def install() -> None:
    import_module("lightning.pytorch")
    for package, fabric_package in _PACKAGES.items():
        if package in sys.modules and package not in _installed:
            _installed.add(package)
            _install(package, fabric_package)


def _install(package: str, fabric_package: str) -> None:
    import_module(f"{fabric_package}.plugins").CheckpointIO.register(AsyncS3CheckpointIO)
    pl, strategies = import_module(package), import_module(f"{package}.strategies")
    connector = import_module(f"{package}.trainer.connectors.checkpoint_connector")._CheckpointConnector
    signals = import_module(f"{package}.trainer.connectors.signal_connector")._SignalConnector
    wrap(connector, "_select_ckpt_path", _select_ckpt_path)
    wrap(connector, "_parse_ckpt_path", _parse_ckpt_path)
    wrap(connector, "_restore_modules_and_callbacks", _restore)
    wrap(connector, "resume_start", _resume_start)
    wrap(signals, "_slurm_sigusr_handler_fn", _requeue)
    wrap(pl.Trainer, "save_checkpoint", _save_checkpoint)
    wrap(strategies.DeepSpeedStrategy, "save_checkpoint", deepspeed_strategy.save_checkpoint)
    wrap(strategies.DeepSpeedStrategy, "load_checkpoint", deepspeed_strategy.load_checkpoint)
    wrap(strategies.DeepSpeedStrategy, "load_model_state_dict", deepspeed_strategy.load_model_state_dict)
    for strategy in (strategies.FSDPStrategy, strategies.ModelParallelStrategy):
        wrap(strategy, "save_checkpoint", dcp_strategy.save_checkpoint)
        wrap(strategy, "load_checkpoint", dcp_strategy.load_checkpoint)
    model_checkpoint.install(pl.callbacks.ModelCheckpoint)
    fabric_class = import_module(fabric_package).Fabric
    for name, wrapper in {"save": fabric.save, "load": fabric.load, "backward": fabric.backward}.items():
        wrap(fabric_class, name, wrapper)
    wrap(fabric_class, "_wrap_with_setup", fabric.run_launched)


def saves_shards(strategy: Any) -> bool:
    if is_a(strategy, "FSDPStrategy"):
        return bool(strategy._state_dict_type == "sharded")
    return bool(strategy._save_distributed_checkpoint)


def restore_zero_state(strategy: Any, checkpoint: Any, strict: bool) -> None:
    strategy._restore_zero_state(checkpoint, strict=strict)


def _select_ckpt_path(original: Callable[..., Any], connector: Any, state_fn: Any, path: Any, **keywords: Any) -> Any:
    trainer = connector.trainer
    if attach(trainer) and path is None and state_fn == "fit" and not connector._user_managed:
        for callback in trainer.callbacks:
            if is_a(callback, "RayAsyncReportCallback"):
                path = callback.resume_path(trainer)
    return original(connector, state_fn, path, **keywords)


def _parse_ckpt_path(original: Callable[..., Any], connector: Any, state_fn: Any, path: Any, **keywords: Any) -> Any:
    trainer = connector.trainer
    if plugin_of(trainer):
        if path == "last":
            return _Last("last")
        # Stock Lightning takes an OnExceptionCheckpoint as a request to resume, unless SLURM has requeued the job.
        if path is None and state_fn == "fit" and any(is_a(cb, "OnExceptionCheckpoint") for cb in trainer.callbacks):
            from lightning.fabric.plugins.environments import SLURMEnvironment

            if not (SLURMEnvironment.detect() and connector._hpc_resume_path):
                return _Last("")
    return original(connector, state_fn, path, **keywords)


def _restore(original: Callable[..., Any], connector: Any, path: Any = None, *rest: Any, **keywords: Any) -> Any:
    trainer = connector.trainer
    io = plugin_of(trainer)
    if not (io and isinstance(path, _Last)):
        return original(connector, path, *rest, **keywords)
    candidates = ranks.from_first(lambda: find_last(io.saver, trainer), single=trainer.world_size == 1)
    if not candidates and path and trainer.is_global_zero:
        log.warning('ckpt_path="last" is set, but there is no last checkpoint available. None will be loaded.')
    for index, candidate in enumerate(candidates[:-1]):
        try:
            return original(connector, candidate, *rest, **keywords)
        except CorruptCheckpointError as error:
            log.warning("%s Falling back to %s.", error, candidates[index + 1])
    return original(connector, candidates[-1] if candidates else None, *rest, **keywords)


def _resume_start(original: Callable[..., Any], connector: Any, path: Any = None, *rest: Any, **keywords: Any) -> Any:
    io = plugin_of(connector.trainer)
    if io and io.fit and path:
        io.fit.drain()  # another rank may still be uploading it
    return original(connector, path, *rest, **keywords)


def _save_checkpoint(original: Callable[..., Any], trainer: Any, *arguments: Any, **keywords: Any) -> Any:
    with critical.section():
        return original(trainer, *arguments, **keywords)


def _requeue(original: Callable[..., Any], connector: Any, *arguments: Any) -> None:
    io = plugin_of(connector.trainer)
    if io is None:
        original(connector, *arguments)
        return

    def save_and_requeue() -> None:
        # SLURM kills the job soon after the requeue, so the checkpoint must be committed before it.
        with shadowed(io, overlap=False):
            original(connector, *arguments)

    critical.run_outside(save_and_requeue)

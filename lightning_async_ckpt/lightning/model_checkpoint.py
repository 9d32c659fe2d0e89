"""Every use of ModelCheckpoint's private API. tests/lightning/test_hooks.py fails when one of them moves."""

import copy
import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

from .. import ranks
from ..patching import shadowed, wrap
from ..reporting import log
from ..storage import urls
from ..ticket import Ticket
from .companion import fit_of
from .fit import Fit
from .formats import is_a
from .plugin import AsyncS3CheckpointIO, plugin_of

Original = Callable[..., Any]
_LIGHTNING = ("lightning.pytorch.", "pytorch_lightning.")


def install(model_checkpoint: type) -> None:
    wrap(model_checkpoint, "setup", _setup)
    wrap(model_checkpoint, "file_exists", _file_exists)
    wrap(model_checkpoint, "_save_checkpoint", _save_checkpoint)
    wrap(model_checkpoint, "_save_last_checkpoint", _save_last_checkpoint)
    wrap(model_checkpoint, "_link_checkpoint", _link_checkpoint)
    wrap(model_checkpoint, "_should_remove_checkpoint", _should_remove_checkpoint)
    for hook in ("on_train_batch_end", "on_train_epoch_end", "on_validation_end"):
        wrap(model_checkpoint, hook, _saving_hook)


def _overrides(thing: Any, method: str) -> bool:
    owner = next(kind for kind in type(thing).__mro__ if method in vars(kind))
    return method in vars(thing) or owner.__name__ not in ("Callback", "CheckpointHooks", "Logger")


def _setup(original: Original, callback: Any, trainer: Any, pl_module: Any, stage: str) -> None:
    io = plugin_of(trainer)
    if io is None:
        original(callback, trainer, pl_module, stage)
        return
    unnamed, target = callback.dirpath is None, _destination(io, callback, trainer)
    if target:
        callback.dirpath = "."
    # Stock set-up would list the folder with default credentials, and refuse links on a store.
    with shadowed(callback, save_top_k=0, save_last=True):
        original(callback, trainer, pl_module, stage)
    if target or urls.scheme(str(callback.dirpath)):
        callback.dirpath = trainer.strategy.broadcast(target or str(callback.dirpath))
    folder = io.saver.access.locate(callback.dirpath)
    callback._fs = io.saver.access.filesystem(folder)
    fit = io.fit
    if fit is None or not (callback.save_top_k or callback.save_last):
        return
    try:
        fit.prepare(folder)
    except ranks.NotSharedError as error:
        if not (unnamed and any(is_a(other, "RayAsyncReportCallback") for other in trainer.callbacks)):
            raise
        log.warning("%s Lightning's default ModelCheckpoint is turned off; Ray's checkpoints are unaffected.", error)
        callback.save_top_k, callback.save_last = 0, False
        return
    depth = (callback.filename or "").count("/")
    if trainer.is_global_zero and fit.names.survey(folder, depth) and callback.save_top_k:
        warnings.warn(f"Checkpoint directory {callback.dirpath} exists and is not empty.", stacklevel=1)


def _destination(io: AsyncS3CheckpointIO, callback: Any, trainer: Any) -> str | None:
    """Where the callback writes, unless that is a local folder that stock Lightning chooses or the script named."""
    url, named = io.saver.settings.url, callback.dirpath and str(callback.dirpath)
    if named and urls.scheme(urls.canonical(named)):
        return named
    if url is None or (named and not io.toggled):
        return None
    url = io.saver.access.locate(url)
    if named and not io.redirects:
        # The script's folders keep their places relative to each other.
        folders = [urls.canonical(cb.dirpath) for cb in trainer.callbacks if is_a(cb, "ModelCheckpoint") and cb.dirpath]
        io.redirects[os.path.commonpath([folder for folder in folders if not urls.scheme(folder)])] = url
    return io.redirected(named) if named else url


def _file_exists(original: Original, callback: Any, filepath: Any, trainer: Any) -> bool:
    fit = fit_of(trainer)
    if fit is None:
        return bool(original(callback, filepath, trainer))
    exists = trainer.is_global_zero and fit.saver.access.locate(filepath) in fit.names
    return bool(trainer.strategy.reduce_boolean_decision(exists, all=False))


def _saving_hook(original: Original, callback: Any, trainer: Any, *arguments: Any, **keywords: Any) -> None:
    """Between the saves of consecutive stock callbacks no code of the user's runs, so they can share one copy."""
    fit = fit_of(trainer)
    if fit is None:
        original(callback, trainer, *arguments, **keywords)
        return
    keep_open = False
    try:
        if _is_stock(callback) and not fit.is_unchanged and _saving_changes_nothing(trainer):
            fit.assume_unchanged()
        original(callback, trainer, *arguments, **keywords)
        following = [after for before, after in pairwise(trainer.callbacks) if before is callback]
        keep_open = any(map(_is_stock, following)) and trainer.lightning_module.automatic_optimization
    finally:
        if not keep_open:
            fit.unchanged.close()
        fit.release_removals()


def _is_stock(callback: Any) -> bool:
    return type(callback).__name__ == "ModelCheckpoint" and type(callback).__module__.startswith(_LIGHTNING)


def _saving_changes_nothing(trainer: Any) -> bool:
    return not any(_overrides(thing, "on_save_checkpoint") for thing in (trainer.lightning_module, *trainer.callbacks))


def _save_checkpoint(original: Original, callback: Any, trainer: Any, filepath: str) -> None:
    io = plugin_of(trainer)
    if not (io and io.fit):
        original(callback, trainer, filepath)
        return
    fit, earlier = io.fit, io.last_ticket
    listeners = [logger for logger in trainer.loggers if _overrides(logger, "after_save_checkpoint")]
    # One of several best checkpoints is not replaced by the next one, so it must not be superseded.
    is_last, is_ranked = filepath == callback.last_model_path, callback.monitor and callback.save_top_k != 1
    fit.series = filepath if is_last or is_ranked else str(id(callback))
    if callback.save_last == "link" and fit.held_removals is None:
        fit.held_removals = []  # the link still points at the checkpoint that goes next
    try:
        with ExitStack() as stack:
            # A subclass under the toggle may open the file next.
            if _is_stock(callback) or not io.toggled:
                stack.enter_context(io.overlapped())
            for logger in listeners:
                stack.enter_context(shadowed(logger, after_save_checkpoint=lambda callback: None))
            original(callback, trainer, filepath)
    finally:
        fit.series = None
    if listeners and trainer.is_global_zero:
        _notify_on_commit(fit, io.last_ticket if io.last_ticket is not earlier else None, callback, listeners)


def _notify_on_commit(fit: Fit, ticket: Ticket | None, callback: Any, loggers: list[Any]) -> None:
    as_it_was = copy.copy(callback)
    as_it_was.best_k_models = dict(callback.best_k_models)

    def notify(ended: Ticket | None) -> None:
        if ended is None or ended.state == "committed":
            for logger in loggers:
                logger.after_save_checkpoint(as_it_was)

    if ticket and ticket.callbacks:
        ticket.callbacks.append(notify)
        fit.notifying = ticket
    else:
        notify(ticket)


def _save_last_checkpoint(original: Original, callback: Any, trainer: Any, *arguments: Any) -> None:
    original(callback, trainer, *arguments)
    if fit := fit_of(trainer):
        fit.release_removals()


def _link_checkpoint(original: Original, trainer: Any, filepath: str, linkpath: str) -> None:
    fit = fit_of(trainer)
    if fit is None:
        original(trainer, filepath, linkpath)
        return
    source, link = map(fit.saver.access.locate, (filepath, linkpath))
    # On a store a link is a copy, which is not worth making twice.
    if trainer.is_global_zero and source != link and fit.last_link != (source, link, fit.saver.latest_op(source)):
        fit.last_link = (source, link, fit.saver.latest_op(source))
        fit.names.add(fit.saver.link(source, link).url)


def _should_remove_checkpoint(original: Original, callback: Any, trainer: Any, previous: str, current: str) -> bool:
    io = plugin_of(trainer)
    if io is None or not urls.scheme(previous):
        return bool(original(callback, trainer, previous, current))
    # Stock Lightning applies these rules to local paths only.
    locate = io.saver.access.locate
    kept = {locate(current), trainer.ckpt_path and io.redirected(trainer.ckpt_path)}
    return locate(previous) not in kept and urls.is_inside(locate(previous), locate(callback.dirpath))

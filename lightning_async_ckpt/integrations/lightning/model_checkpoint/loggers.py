"""Loggers hear of a ModelCheckpoint's file only once it is committed."""

import copy
import weakref
from typing import Any

from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt.checkpointer.saving.run import TrainingRun
from lightning_async_ckpt.core.ticket import Ticket
from lightning_async_ckpt.errors import redact
from lightning_async_ckpt.storage import urls

from ..classes import is_a

_warned: "weakref.WeakSet[Any]" = weakref.WeakSet()


def notify_on_commit(run: TrainingRun, ticket: Ticket | None, callback: Any, loggers: list[Any]) -> None:
    as_it_was, operations = copy.copy(callback), run.saver.operations
    as_it_was.best_k_models = dict(callback.best_k_models)
    hold = operations.ledger.hold()  # a logger may upload any file that the callback knows now
    hooks = [(logger, logger.after_save_checkpoint) for logger in loggers]  # a later save hides them while it runs

    def notify(ended: Ticket | None) -> None:
        try:
            for logger, hook in hooks if ended is None or ended.state == "committed" else ():
                hook(as_it_was)
                _log_urls(logger, as_it_was)
        finally:
            operations.release(hold)

    if ticket and ticket in run.saver.operations.tickets:
        ticket.callbacks.append(notify)
    else:
        notify(ticket)


def _log_urls(logger: Any, callback: Any) -> None:
    """Lightning's loggers take only local files as artifacts, and skip all others without a word."""
    wants_models = any(vars(logger).get(name) for name in ("_log_model", "_log_model_checkpoints"))
    if not (wants_models and urls.scheme(str(callback.dirpath))):
        return
    name = type(logger).__name__
    if is_a(logger, "MLFlowLogger"):
        named = {"best": callback.best_model_path, "last": callback.last_model_path}
        references = {key: redact(url) for key, url in named.items() if url}
        for key, url in references.items():
            logger.experiment.set_tag(logger.run_id, f"checkpoint.{key}", url)
        kept = {"kept": [redact(url) for url in callback.best_k_models]}
        logger.experiment.log_dict(logger.run_id, references | kept, "checkpoints.json")
    elif logger not in _warned:
        _warned.add(logger)
        log.warning(
            "%s logs only local checkpoints as artifacts, so it gets none from %s.", name, redact(callback.dirpath)
        )

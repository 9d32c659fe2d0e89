"""Tell a Trainer's or a Fabric's callbacks and loggers what has become of its saves."""

import weakref
from collections.abc import Iterable
from typing import Any

from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt._util.units import MIB
from lightning_async_ckpt.core.saver import Saver
from lightning_async_ckpt.core.ticket import Ticket
from lightning_async_ckpt.errors import redact
from lightning_async_ckpt.storage import urls

from .checkpoint_io import run_of
from .classes import is_a

HOOKS = {"committed": "on_checkpoint_committed", "failed": "on_checkpoint_failed"}
_warned: "weakref.WeakSet[Any]" = weakref.WeakSet()


def report_to_trainer(saver: Saver, trainer: Any) -> None:
    """In place of any earlier Trainer."""
    reference, own = weakref.ref(trainer), weakref.proxy(saver)  # the saver holds this hook

    def report(ticket: Ticket) -> None:
        if (owner := reference()) is None:
            return
        module, name = owner.lightning_module, HOOKS[ticket.state]
        if owner.is_global_zero and run_of(owner):
            log_figures(own, owner.loggers, ticket.step, ticket)
        for callback in owner.callbacks:
            if hasattr(callback, name):
                getattr(callback, name)(owner, module, ticket)
        if hasattr(module, name):
            getattr(module, name)(ticket)

    saver.operations.hooks["adapter"] = report


def log_figures(saver: Saver, loggers: Iterable[Any], step: int | None, ticket: Ticket | None = None) -> None:
    figures = saver.operations.tickets.figures()
    if ticket and ticket.state == "committed":
        size = ticket.total_size / MIB
        figures |= {"size_mib": size, "pause_s": ticket.pause, "upload_mib_per_s": size / max(ticket.seconds, 1e-9)}
    for logger in loggers if figures else ():
        logger.log_metrics({f"checkpoint/{name}": value for name, value in figures.items()}, step=step)


def refer_to_checkpoints(logger: Any, callback: Any) -> None:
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

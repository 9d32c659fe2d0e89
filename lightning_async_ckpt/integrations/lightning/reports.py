"""Tell a Trainer's or a Fabric's callbacks and loggers what has become of its saves."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from lightning_async_ckpt._util.units import MIB
from lightning_async_ckpt.checkpointer.base import BaseCheckpointer
from lightning_async_ckpt.core.saver import Saver
from lightning_async_ckpt.core.ticket import Ticket

from .checkpoint_io import checkpointers_of, run_of
from .model_checkpoint.readers import with_reads

HOOKS = {"committed": "on_checkpoint_committed", "failed": "on_checkpoint_failed"}


def report_to_trainer(saver: Saver, trainer: Any) -> None:
    """In place of any earlier Trainer."""
    reference, own = weakref.ref(trainer), weakref.proxy(saver)  # the saver holds this hook

    def report(ticket: Ticket) -> None:
        if (owner := reference()) is None:
            return
        module, name = owner.lightning_module, HOOKS[ticket.state]
        if owner.is_global_zero and run_of(owner):
            log_figures(own, owner.loggers, ticket.step, checkpointers_of(owner), ticket)
        for callback in owner.callbacks:
            if hasattr(callback, name):
                getattr(callback, name)(owner, module, ticket)
        if hasattr(module, name):
            getattr(module, name)(ticket)

    saver.operations.hooks["adapter"] = with_reads(report, waiting=True)


def log_figures(
    saver: Saver,
    loggers: Iterable[Any],
    step: int | None,
    checkpointers: Sequence[BaseCheckpointer],
    ticket: Ticket | None = None,
) -> None:
    figures = saver.operations.tickets.figures()
    if checkpointers:
        figures |= checkpointers[0].watch.figures(0 if ticket else step or 0)
    if ticket and ticket.state == "committed":
        size = ticket.total_size / MIB
        figures |= {"size_mib": size, "pause_s": ticket.pause, "upload_mib_per_s": size / max(ticket.seconds, 1e-9)}
    for logger in loggers if figures else ():
        logger.log_metrics({f"checkpoint/{name}": value for name, value in figures.items()}, step=step)

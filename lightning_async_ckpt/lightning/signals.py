"""SIGTERM and SLURM's signal, for a Trainer that has the plugin.

Lightning's own handler broadcasts in the middle of a step, which deadlocks, and its check after each step hears only
rank 0. Here the handler only takes note, and that check becomes a vote.
"""

from importlib import import_module
from typing import Any

from .._util import critical
from .._util.reporting import log
from ..training.ranks import Ranks
from .checkpoint_io import plugin_of
from .classes import Mixin

_CHECK = "_broadcast_sigterm_tensor"  # which Lightning 2.5.0 has not, nor the broadcast in its handler


class SignalMixin(Mixin):
    trainer: Any
    has_heard_sigterm = False

    def register_signal_handlers(self) -> None:
        self.has_heard_sigterm = False
        self.stock.register_signal_handlers()

    def _sigterm_notifier_fn(self, *arguments: Any) -> None:
        io = plugin_of(self.trainer)
        if io:
            io.saver.operations.hurry()
        if io and self.trainer.world_size > 1 and isinstance(self.trainer.fit_loop.epoch_loop, EpochLoopMixin):
            self.has_heard_sigterm = True
        else:
            self.stock._sigterm_notifier_fn(*arguments)

    def _slurm_sigusr_handler_fn(self, *arguments: Any) -> None:
        io = plugin_of(self.trainer)
        if io is None:
            self.stock._slurm_sigusr_handler_fn(*arguments)
            return

        def save_and_requeue() -> None:
            # SLURM kills the job soon after the requeue, so the checkpoint must be committed before it.
            with io.saving_anew(overlap=False):
                self.stock._slurm_sigusr_handler_fn(*arguments)

        critical.run_outside(save_and_requeue)


class EpochLoopMixin(Mixin):
    trainer: Any

    def _broadcast_sigterm_tensor(self) -> None:
        stop_if_any_rank_has_heard(self.trainer)


def checks_for_sigterm(epoch_loop: Any) -> bool:
    return hasattr(epoch_loop, _CHECK)


def stop_if_any_rank_has_heard(trainer: Any) -> None:
    """On every rank."""
    signals = trainer._signal_connector
    if Ranks.current(trainer.world_size).any(signals.has_heard_sigterm or signals.received_sigterm):
        log.info("A rank has received SIGTERM, so all ranks stop after step %d.", trainer.global_step)
        signals.received_sigterm = True
        package = type(signals).__module__.partition(".trainer.")[0]
        raise import_module(f"{package}.utilities.exceptions").SIGTERMException

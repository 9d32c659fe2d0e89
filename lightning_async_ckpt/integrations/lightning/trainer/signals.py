"""SIGTERM and SLURM's signal, for a Trainer that has the plugin.

Lightning's own handler broadcasts in the middle of a step, which deadlocks, and its check after each step hears only
rank 0. Here the handler only takes note, and that check becomes a vote. A continuous run has a `Notice`, whose handlers
take the place of Lightning's.
"""

from typing import Any

from lightning_async_ckpt._util import critical
from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt.distributed.ranks import Ranks

from ..checkpoint_io import plugin_of
from ..classes import Mixin, is_a, module_of

_CHECK = "_broadcast_sigterm_tensor"  # Lightning 2.5.0 has none, so that each rank would stop alone


class SignalMixin(Mixin):
    trainer: Any
    has_heard_sigterm = False

    def register_signal_handlers(self) -> None:
        self.has_heard_sigterm = self.received_sigterm = False
        io, environment = plugin_of(self.trainer), self.trainer._accelerator_connector.cluster_environment
        if not (io and io.checkpointer):
            self.stock.register_signal_handlers()
        elif is_a(environment, "SLURMEnvironment"):
            io.checkpointer.notice.requeue_on(environment.requeue_signal if environment.auto_requeue else None)

    def _sigterm_notifier_fn(self, *arguments: Any) -> None:
        io = plugin_of(self.trainer)
        if io:
            io.saver.operations.hurry()
        if io and self.trainer.world_size > 1:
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


def checks_for_sigterm(epoch_loop: Any) -> bool:
    return hasattr(getattr(epoch_loop, "stock_class", epoch_loop), _CHECK)


def stop_if_any_rank_has_heard(trainer: Any) -> None:
    """On every rank."""
    signals, io = trainer._signal_connector, plugin_of(trainer)
    if io and io.checkpointer:  # it has a vote of its own, which holds up no GPU
        return
    if Ranks.current(trainer.world_size).any(signals.has_heard_sigterm or signals.received_sigterm):
        log.info("A rank has received SIGTERM, so all ranks stop after step %d.", trainer.global_step)
        raise termination(trainer)


def termination(trainer: Any, *status: Any) -> BaseException:
    trainer._signal_connector.received_sigterm = True
    error: BaseException = module_of(trainer, "utilities.exceptions").SIGTERMException(*status)
    return error

"""The plugin's state for the length of one `fit`."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from .. import ranks
from ..errors import CheckpointError
from ..patching import shadowed
from ..reporting import log, wait_with_bar
from ..saver import Saver
from ..snapshot.fence import Guard, state_tensors
from ..snapshot.ownership import Ownership, Regions, bytes_of
from ..ticket import Ticket
from ..units import MIB
from .formats import format_of, is_a
from .names import Names


class Fit:
    def __init__(self, saver: Saver, trainer: Any) -> None:
        self.saver, self.trainer = saver, trainer
        self.format = format_of(trainer.strategy, saver.settings.consolidate)
        self.sharded = self.format in ("deepspeed", "dcp")
        self.guard = Guard(saver.fence)
        self.names = Names(saver)
        self.exception: BaseException | None = None
        self.series: str | None = None  # of the save in progress
        self.unchanged = ExitStack()  # open while saves may share one copy
        self.is_unchanged = False
        self.last_link: tuple[str, str, int] | None = None
        self.held_removals: list[str] | None = None
        self.notifying: Ticket | None = None  # the newest save that loggers have yet to hear of
        self.engine: Any = None  # DeepSpeed's, as an `AttachedEngine`
        self._prepared: list[str] = []
        self._warmed_at: int | None = None
        if is_a(trainer.strategy, "DeepSpeedStrategy") or self.sharded:
            ranks.join_run(saver)

    @property
    def saves_here(self) -> bool:
        return bool(self.sharded or self.trainer.is_global_zero)

    def prepare(self, folder: str) -> None:
        """On every rank: fail now if checkpoints cannot be written in `folder`."""
        if folder in self._prepared or self.trainer.fast_dev_run:
            return
        if self.sharded:
            ranks.check_on_all(self.saver, folder)
        else:
            ranks.from_first(lambda: self.saver.check(folder), single=self.trainer.world_size == 1)
        self._prepared.append(folder)
        if self.saver.tier:
            if self.saves_here:
                self.saver.recover(folder)
            self.drain()

    def warm(self) -> None:
        """Prepare the arena from an estimate, and again once the first step has built the optimizer's state."""
        trainer = self.trainer
        if self._warmed_at is None:
            self._warmed_at = trainer.global_step
        elif 0 <= self._warmed_at < trainer.global_step:
            self._warmed_at = -1
        else:
            return
        if self.saves_here and not trainer.fast_dev_run:
            self.saver.warm(next(iter(self._prepared), "/"), self._expected_size(), trainer.strategy.root_device)

    def _expected_size(self) -> int:
        if self.engine:
            return int(self.engine.expected_size(consolidated=not self.sharded))
        module, checkpointers = self.trainer.lightning_module, self.trainer.checkpoint_callbacks
        size = bytes_of([*module.parameters(), *module.buffers()])
        if not (checkpointers and all(getattr(callback, "save_weights_only", False) for callback in checkpointers)):
            for optimizer in self.trainer.optimizers:
                trained = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
                predicted = 2 * bytes_of(trained) if "Adam" in type(optimizer).__name__ else 0
                size += bytes_of(state_tensors(optimizer)) or predicted
        return size * (self.trainer.world_size if self.format == "gathered" else 1) + MIB

    def save(self, start: Callable[[Ownership, int | None], Ticket], step: int | None, overlap: bool) -> Ticket:
        module = self.trainer.lightning_module
        defer = self.saver.settings.defer if overlap and self.exception is None else "none"
        parameters = list(module.parameters())
        optimizers, tensors = [], []
        if defer != "none" and self.engine:
            optimizers, tensors = self.engine.deferrable(self.guard)
        elif defer != "none":
            optimizers = [optimizer for optimizer in self.trainer.optimizers if self.guard.can_guard(optimizer)]
            tensors = [tensor for optimizer in optimizers for tensor in state_tensors(optimizer)]
        # FSDP and DeepSpeed free and refill parameters during the forward pass.
        with_parameters = defer == "parameters" and self.format == "file"
        with_parameters &= len(optimizers) == len(self.trainer.optimizers) > 0
        deferrable = Regions(tensors + parameters if with_parameters else tensors)
        ticket = start(Ownership(deferrable, Regions(p for p in parameters if not p.requires_grad)), step)
        self.guard.arm(optimizers, module.modules() if with_parameters else ())
        self.names.add(ticket.url)
        ticket.callbacks.append(self._log_figures)
        return ticket

    def _log_figures(self, ticket: Ticket) -> None:
        if ticket.state == "committed" and self.trainer.is_global_zero:
            figures = {"size_mib": ticket.size / MIB, "pause_s": ticket.pause, "upload_mib_per_s": ticket.speed / MIB}
            for logger in self.trainer.loggers:
                logger.log_metrics({f"checkpoint/{name}": value for name, value in figures.items()}, step=ticket.step)

    def assume_unchanged(self) -> None:
        """Until `unchanged` is closed, no code runs that could change a tensor."""
        self.unchanged.enter_context(shadowed(self, is_unchanged=True))
        self.unchanged.enter_context(self.saver.unchanged_state())
        self.unchanged.enter_context(self.guard.reading())

    def release_removals(self) -> None:
        held, self.held_removals = self.held_removals, None
        for url in held or ():
            self.remove(url)

    def remove(self, url: str) -> None:
        self.names.discard(url)
        if self.held_removals is not None:
            self.held_removals.append(url)
            return
        waits_for, replacement = self.notifying, self.saver.last_write
        if not (waits_for and waits_for.callbacks and replacement):
            self.saver.remove(url)
            return

        # A logger may be about to upload this file.
        def remove_now(ticket: Ticket) -> None:
            if ticket.state == "committed" and self.saver.latest_op(url) < ticket.op:
                self.saver.remove(url)

        if replacement.ended.is_set() and replacement.op > waits_for.op:
            waits_for.callbacks.append(lambda _: remove_now(replacement))
        else:
            (replacement if replacement.op >= waits_for.op else waits_for).callbacks.append(remove_now)

    def drain(self) -> None:
        """On every rank: return when every rank's saves are committed, or raise on all."""
        self.guard.fence()
        saver, trainer = self.saver, self.trainer
        if trainer.world_size == 1:
            saver.wait(progress=True)
            return
        errors: list[CheckpointError] = []

        def is_over(seconds: float) -> bool:
            for ticket in saver.pending()[:1]:
                ticket.ended.wait(seconds)
            idle = not saver.pending()
            try:
                saver.poll()
            except CheckpointError as error:
                errors.append(error)
            # Many short collectives, since one long one would outlast the process group's timeout.
            return bool(trainer.strategy.reduce_boolean_decision(idle and not saver.pending(), all=True))

        def conclude() -> None:
            saver.wait()
            if errors:
                raise errors[0]

        with saver.impatient():
            wait_with_bar(saver.pending(), is_over, trainer.is_global_zero)
        ranks.together(conclude)

    def abandon(self) -> None:
        """After an exception or a signal: let pending saves land, without raising over the cause."""
        self.unchanged.close()
        self.guard.fence()
        interrupted = not isinstance(self.exception, Exception)
        if interrupted and self.saver.pending():
            log.warning("Waiting up to %g s for pending checkpoints. Ctrl-C abandons them.", self.saver.settings.grace)
        try:
            with _interruptible():
                self.saver.finish(interrupted, quiet=True, progress=self.trainer.is_global_zero)
        except KeyboardInterrupt:
            log.warning("Abandoned the pending checkpoints.")


@contextmanager
def _interruptible() -> Iterator[None]:
    """Lightning ignores Ctrl-C from the first one on."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        yield
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)

"""Gradients that no step has used yet, as at a validation in the middle of an accumulation."""

from functools import partial
from typing import Any

import torch

from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt._util.units import MIB
from lightning_async_ckpt.snapshot.ownership import bytes_of

from ...checkpoint_io import run_of
from .callbacks import steps_on_old_gradients

_MAX_GATHERED = 1024 * MIB  # each rank has gradients of its own, and rank 0 stores them all


class Gradients:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._stepped: set[int] = set()  # optimizers, in this batch
        self._step: int | None = None  # ahead of this batch
        self._handles: list[Any] = []

    def watch(self) -> None:
        """Under manual optimization, one optimizer may accumulate while another steps."""
        optimizers = self._trainer.optimizers
        if len(optimizers) > 1 and not self._handles:
            self._handles = [each.register_step_post_hook(partial(self._note_step, id(each))) for each in optimizers]

    def _note_step(self, key: int, *_: Any) -> None:
        self._stepped.add(key)

    def before_batch(self) -> None:
        self._stepped.clear()
        self._step = self._trainer.global_step

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _holders(self) -> list[Any]:
        """The optimizers whose gradients a later step will use."""
        trainer = self._trainer
        # DeepSpeed accumulates across epochs, so its steps need not be those that Lightning counts.
        if engine := getattr(trainer.strategy, "deepspeed_engine", None):
            return list(trainer.optimizers) * bool(engine.micro_steps % engine.gradient_accumulation_steps())
        if trainer.lightning_module.automatic_optimization:
            is_held = trainer.fit_loop._should_accumulate() or steps_on_old_gradients(trainer)
            return list(trainer.optimizers) * is_held
        if self._handles:
            return [optimizer for optimizer in trainer.optimizers if id(optimizer) not in self._stepped]
        return list(trainer.optimizers) * (self._step in (None, trainer.global_step))

    def _parameters(self) -> list[torch.Tensor]:
        return [
            p for each in self._holders() for group in each.param_groups for p in group["params"] if p.requires_grad
        ]

    def fit_in_checkpoint(self) -> bool:
        """The same on every rank."""
        run, ranks = run_of(self._trainer), self._trainer.world_size
        if run and run.state.is_sharded:
            return not self._holders()
        return ranks == 1 or ranks * bytes_of(self._parameters()) <= _MAX_GATHERED

    def capture(self) -> dict[str, torch.Tensor] | None:
        """None if some are left out."""
        if not self.fit_in_checkpoint():
            return None
        held = {id(parameter) for parameter in self._parameters() if parameter.grad is not None}
        parameters = self._trainer.lightning_module.named_parameters() if held else ()
        return {name: parameter.grad for name, parameter in parameters if id(parameter) in held}

    def restore(self, saved: dict[str, torch.Tensor] | None) -> None:
        if saved is None and self._trainer.is_global_zero:
            log.warning(
                "The resumed run may differ from an unbroken one: the checkpoint was saved while gradients were being "
                "accumulated, and these were sharded or too large for it."
            )
        for name, parameter in self._trainer.lightning_module.named_parameters() if saved else ():
            if saved and name in saved:
                parameter.grad = saved[name].to(parameter.device, copy=True)

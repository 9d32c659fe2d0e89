"""What is being trained, as far as a checkpoint cares."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from lightning_async_ckpt._util.units import MIB
from lightning_async_ckpt.core.saver import Saver
from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.snapshot.capture import RankFiles
from lightning_async_ckpt.snapshot.ownership import Regions, bytes_of

from .fence import Guard, state_tensors


class TrainingState:
    """Modules and optimizers that rank 0 saves as one file. Both are asked for anew, since frameworks replace them."""

    is_sharded = False
    may_defer_parameters = True

    def __init__(
        self,
        modules: Callable[[], Sequence[torch.nn.Module]],
        optimizers: Callable[[], Sequence[Any]],
        device: torch.device | None,
        saves_optimizers: bool = True,
    ) -> None:
        self.modules, self.optimizers, self._saves_optimizers = modules, optimizers, saves_optimizers
        self.device = device  # that snapshots come from

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for module in self.modules() for parameter in module.parameters()]

    def schedulers(self) -> list[Any]:
        """Those that belong to the state itself, as an engine's does."""
        return []

    def frozen(self) -> Regions:
        return Regions(parameter for parameter in self.parameters() if not parameter.requires_grad)

    def trained(self) -> list[torch.Tensor]:
        """What must be finite for the state to be good. Buffers and frozen parameters may hold anything."""
        optimizers = [optimizer for optimizer in self.optimizers() if hasattr(optimizer, "state")]
        stepped = [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]
        parameters = {id(p): p for p in (*self.parameters(), *stepped) if p.requires_grad}
        return [*parameters.values(), *(tensor for optimizer in optimizers for tensor in state_tensors(optimizer))]

    def expected_size(self) -> int:
        """Of this rank's snapshot, also before the first step has built the optimizers' state."""
        size = bytes_of([*self.parameters(), *(buffer for module in self.modules() for buffer in module.buffers())])
        for optimizer in self.optimizers() if self._saves_optimizers else ():
            trained = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
            predicted = 2 * bytes_of(trained) if "Adam" in type(optimizer).__name__ else 0
            size += bytes_of(state_tensors(optimizer)) or predicted
        return size + MIB

    def watch(self, guard: Guard) -> None:
        """Lead whatever changes the deferrable tensors through `guard`. It is called between steps."""
        guard.watch(self.optimizers())

    def deferrable(self, guard: Guard) -> tuple[list[Any], list[torch.Tensor]]:
        """The optimizers to arm `guard` on, and the tensors that nothing changes before its fence."""
        optimizers = [optimizer for optimizer in self.optimizers() if guard.can_guard(optimizer)]
        return optimizers, [tensor for optimizer in optimizers for tensor in state_tensors(optimizer)]

    def close(self) -> None:
        """Undo `watch`, where that changed more than the guard."""


class ShardedFormat(TrainingState, ABC):
    """State that lives in shards. Each rank saves its own, unless they are gathered into one file."""

    is_sharded = True
    may_defer_parameters = False  # they are freed and refilled during the forward pass

    @abstractmethod
    def collect(self, ranks: Ranks, *arguments: Any, **keywords: Any) -> RankFiles:
        """On every rank. The arguments are those of the framework's own save."""

    @abstractmethod
    def restoring(self, saver: Saver, ranks: Ranks, url: str, **keywords: Any) -> AbstractContextManager[str]:
        """On every rank. Gives a local path on which the framework's own load reads from `saver`'s sources."""

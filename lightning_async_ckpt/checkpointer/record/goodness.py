"""Which numbers must be finite for a state to be good. The uploader checks them in each continuous snapshot."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch

from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.snapshot.trained import floating

from ..saving.state import TrainingState


def _holds(test: Callable[[torch.Tensor], torch.Tensor], tensor: torch.Tensor) -> bool:
    """It synchronises the GPU, so it is for the start of a job alone."""
    parts = (part.detach() for part in floating([tensor]) if part.is_floating_point())
    return any(test(torch.stack(torch.aminmax(part))).any() for part in parts)


def has_nan(modules: Sequence[torch.nn.Module], ranks: Ranks) -> bool:
    """On every rank."""
    return ranks.any(any(_holds(torch.isnan, p) for module in modules for p in module.parameters() if p.requires_grad))


class Goodness:
    """Make it on every rank, before the first step. What is not finite by then is no sign of divergence."""

    def __init__(self, state: TrainingState, ranks: Ranks) -> None:
        self._state = state
        odd = [t for t in state.trained() if t.requires_grad and _holds(lambda ends: ~ends.isfinite(), t)]
        # Such as a flat shard whose padding was never written.
        self._exempt = {id(tensor): tensor for tensor in odd if _holds(torch.isnan, tensor)}
        # Such as the forbidden transitions of a CRF. The copies that a sharded save makes have them too.
        has_infinities = ranks.any(len(odd) > len(self._exempt))
        self.must_be: Literal["finite", "not NaN"] = "not NaN" if has_infinities else "finite"

    def tensors(self) -> list[torch.Tensor]:
        return [tensor for tensor in self._state.trained() if id(tensor) not in self._exempt]

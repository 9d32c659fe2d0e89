"""This rank's own buffers, such as BatchNorm's statistics. A checkpoint has rank 0's.

DDP mostly hands those to all ranks ahead of a batch. It does not after a validation or a batch that only accumulates,
under manual optimization, or with `broadcast_buffers=False`.
"""

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ...classes import is_a

SMALL = 1 << 12  # elements. Such a tensor may be a counter or a statistic, and costs little to copy.


def _small_buffers(trainer: Any) -> list[torch.Tensor]:
    averages = [callback._average_model for callback in trainer.callbacks if is_a(callback, "WeightAveraging")]
    buffers = (buffer for module in (trainer.lightning_module, *averages) for buffer in module.buffers())
    return [each for each in buffers if 0 < each.numel() <= SMALL and each.device == trainer.strategy.root_device]


def capture(trainer: Any) -> dict[str, Any] | None:
    ddp = trainer.strategy.model
    if not isinstance(ddp, DistributedDataParallel) or (ddp.require_forward_param_sync and ddp.broadcast_buffers):
        return None
    parts = [buffer.detach().reshape(-1).view(torch.uint8) for buffer in _small_buffers(trainer)]
    own = torch.cat(parts) if parts and not trainer.is_global_zero else None  # in one piece, for one copy to the host
    return {"syncs": ddp.require_forward_param_sync, "bytes": own}


def restore(trainer: Any, saved: dict[str, Any] | None) -> None:
    if not (saved and isinstance(ddp := trainer.strategy.model, DistributedDataParallel)):
        return
    ddp.require_forward_param_sync, buffers = saved["syncs"], _small_buffers(trainer)
    sizes = [buffer.nbytes for buffer in buffers]
    if saved["bytes"] is not None and len(saved["bytes"]) == sum(sizes):
        for buffer, part in zip(buffers, saved["bytes"].split(sizes), strict=True):
            buffer.detach().copy_(part.clone().view(buffer.dtype).view(buffer.shape))

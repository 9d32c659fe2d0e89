"""A model whose weights and AdamW state have a chosen size, and whose steps all do the same work."""

import ctypes
import io
import math
import pickle
import time
from collections.abc import Callable, Iterable
from statistics import median
from typing import Any

import torch
from lightning.pytorch import LightningModule

_LAYERS = 24
_BYTES_PER_PARAMETER = 12  # the weight and two moments
BATCH, _GPU_BATCH = 64, 8192
_WAITS_PER_GIB = 500
_NUDGE_STRIDE = 1 << 18
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def width_for(size: int) -> int:
    return max(8, math.isqrt(size // _BYTES_PER_PARAMETER // _LAYERS))


def _keep_freed_memory() -> None:
    """As a GPU's allocator does. glibc gives it back now and then, and those steps spend a third more on faults."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)


def nudge(tensors: Iterable[torch.Tensor]) -> None:
    """In place of a GPU's optimizer step: it costs the host nothing, and leaves no part of an upload unchanged."""
    for tensor in tensors:
        if tensor.ndim:
            tensor.detach().view(-1)[::_NUDGE_STRIDE] += 1e-3


class Model(LightningModule):
    """With `device_bound`, the host mostly waits, as that of a GPU job does. Otherwise the step keeps a core busy.

    With `only_waits` too, the host does not even run the optimizer's arithmetic after the first step.
    """

    def __init__(self, size: int, device_bound: bool = False, only_waits: bool = False) -> None:
        super().__init__()
        _keep_freed_memory()
        self.width = width_for(size)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(self.width, self.width) for _ in range(_LAYERS))
        self.probe = torch.nn.Linear(8, 8)
        self._device_bound, self._waits = device_bound, max(5, _WAITS_PER_GIB * size >> 30)
        self._only_waits, self._has_gradients = only_waits, False
        self._primed: torch.optim.Optimizer | None = None

    def prime(self) -> None:
        """Take the long first step before `fit`. It would give a checkpointer more time than a GPU does."""
        self._primed = self.configure_optimizers()
        self.training_step(None, 0).backward()
        self._primed.step()

    def training_step(self, batch: Any, index: int) -> torch.Tensor:
        dtype, on_gpu = next(self.parameters()).dtype, self.device.type == "cuda"
        # The first step is a real one, which makes the gradients. They then stay.
        if self._device_bound and not on_gpu and self._has_gradients:
            for _ in range(self._waits):
                time.sleep(0.001)  # and each needs the GIL back, as a kernel's launch does
            return self.probe(torch.ones(8, dtype=dtype)).float().square().mean()
        self._has_gradients = True
        # Fresh input keeps the loss from reaching subnormal numbers, which would slow later steps.
        hidden = torch.randn(
            _GPU_BATCH if self._device_bound and on_gpu else BATCH, self.width, device=self.device, dtype=dtype
        )
        for layer in self.layers:
            hidden = hidden + layer(hidden).tanh()
        return hidden.float().square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self._primed or torch.optim.AdamW(self.parameters(), lr=1e-5, fused=True)

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        super().optimizer_step(epoch, batch_idx, optimizer, optimizer_closure)
        if self._only_waits and self.device.type != "cuda":
            self.zero_grad()  # AdamW passes over a parameter that has no gradient
            nudge([*self.parameters(), *tensors_in(optimizer.state)])

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: torch.optim.Optimizer) -> None:
        if self._device_bound and self.device.type != "cuda":
            return  # the same gradients again, so that every step changes all of the state
        optimizer.zero_grad(set_to_none=False)  # page faults in new gradients would make steps uneven


def typical_seconds(action: Callable[[], object], repeats: int = 7) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return median(times)


def tensors_in(state: Any) -> list[torch.Tensor]:
    if isinstance(state, dict | list | tuple):
        return [found for item in (state.values() if isinstance(state, dict) else state) for found in tensors_in(item)]
    return [state] if isinstance(state, torch.Tensor) else []


def copy_seconds(tensors: list[torch.Tensor]) -> float:
    """One copy of `tensors` into warm host memory, which is pinned if they are on a GPU."""
    targets = [torch.zeros(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda) for tensor in tensors]

    def copy() -> None:
        for target, tensor in zip(targets, tensors, strict=True):
            if tensor.is_cuda:
                target.copy_(tensor, non_blocking=True)
            else:
                target.copy_(tensor)
        if any(tensor.is_cuda for tensor in tensors):
            torch.cuda.synchronize()

    return typical_seconds(copy)


def pickle_seconds(state: Any) -> float:
    """To pickle all of `state` but its tensors' bytes."""

    class Skeleton(pickle.Pickler):
        def persistent_id(self, obj: Any) -> Any:
            return "storage" if isinstance(obj, torch.TypedStorage | torch.UntypedStorage) else None

    return typical_seconds(lambda: Skeleton(io.BytesIO(), protocol=2).dump(state))

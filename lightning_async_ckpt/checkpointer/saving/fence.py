"""Decide which optimizer state may be copied late, and stop anything from changing it until then."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_async_ckpt._util.torch_internals import has_other_step_hooks

from .held_tensors import TensorGuard, have_aliases

# These touch state and parameters only inside `step`, after the closure. A subclass might not.
_TORCH_OPTIMIZERS = (
    *("Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD"),
    *("Muon", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"),
)
_KNOWN = {getattr(torch.optim, name) for name in _TORCH_OPTIMIZERS if hasattr(torch.optim, name)}
_KNOWN_ELSEWHERE = {"deepspeed.ops.adam.cpu_adam.DeepSpeedCPUAdam", "deepspeed.ops.adam.fused_adam.FusedAdam"}


def is_predictable(optimizer: Any) -> bool:
    kind = type(optimizer)
    known = kind in _KNOWN or f"{kind.__module__}.{kind.__name__}" in _KNOWN_ELSEWHERE
    # A CUDA graph replays the step without running any hook.
    return known and not any(group.get("capturable") for group in optimizer.param_groups)


def _state_of(optimizer: Optimizer) -> Any:
    return optimizer.state.state if type(optimizer.state) is _FencedState else optimizer.state


def state_tensors(optimizer: Optimizer) -> list[torch.Tensor]:
    values = [value for own in _state_of(optimizer).values() for value in own.values()]
    return [value for value in values if isinstance(value, torch.Tensor) and value.ndim]


def _flat_partitions(optimizer: Optimizer) -> list[torch.Tensor]:
    """What DeepSpeed has it train in place of the module's parameters."""
    trained = _state_of(optimizer) if "deepspeed" in sys.modules else ()
    return [tensor for tensor in trained if type(tensor) is torch.Tensor and tensor.ndim == 1]


class _FencedState(MutableMapping[Any, Any]):
    """Stands in for `optimizer.state` while it is being copied. Whoever reaches for the state passes the fence."""

    def __init__(self, state: Any, fence: Callable[[], None]) -> None:
        self.state, self._fence = state, fence

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # so that `isinstance(optimizer.state, dict)` holds
        return defaultdict

    def _open(self) -> Any:
        self._fence()
        return self.state

    def __getitem__(self, key: Any) -> Any:
        return self._open()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._open()[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._open()[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._open())

    def __len__(self) -> int:
        return len(self.state)

    def __contains__(self, key: object) -> bool:
        return key in self.state

    def get(self, key: Any, default: Any = None) -> Any:
        return self._open().get(key, default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return self._open().setdefault(key, default)

    def pop(self, *arguments: Any) -> Any:
        return self._open().pop(*arguments)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._open(), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._open().__reduce_ex__(protocol)


class Guard:
    """From `arm` until the fence, every way to an optimizer's state leads through the fence."""

    def __init__(self, fence: Callable[[], None]) -> None:
        self._fence = fence
        self._watched: dict[int, tuple[Optimizer, Any]] = {}
        self._armed: list[Optimizer] = []
        self._handles: list[Any] = []
        self._tensors = TensorGuard(self.fence)
        self._reading = False

    def watch(self, optimizers: Iterable[Any]) -> None:
        """Between steps. A hook that came only with the save would miss a step that is under way."""
        for optimizer in optimizers:
            if id(optimizer) not in self._watched and is_predictable(optimizer):
                self._watched[id(optimizer)] = (optimizer, optimizer.register_step_pre_hook(self._before_step))

    def sees_steps(self, optimizer: Any) -> bool:
        return id(optimizer) in self._watched and is_predictable(optimizer)

    def can_guard(self, optimizer: Any) -> bool:
        if not self.sees_steps(optimizer) or has_other_step_hooks(optimizer, 1):
            return False
        with self.reading():
            # DeepSpeed keeps views of its own, and writes to them only behind the fence.
            return bool(_flat_partitions(optimizer)) or not have_aliases(state_tensors(optimizer))

    def arm(self, optimizers: Iterable[Optimizer], modules: Iterable[torch.nn.Module] = ()) -> None:
        self._armed += optimizers
        if not self._reading:
            self._cover()
        if not self._handles:
            self._handles = [module.register_load_state_dict_pre_hook(_Call(self._fence)) for module in modules]

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Each step passes the fence by itself, since each may run on a stream of its own."""
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self.fence()
            return None

        # Lightning runs the forward and backward pass inside the step.
        def closure_then_fence() -> Any:
            loss = closure()
            self.fence()
            return loss

        return args[:1], kwargs | {"closure": closure_then_fence}

    def fence(self) -> None:
        self._fence()
        self._uncover()
        for handle in self._handles:
            handle.remove()
        self._armed, self._handles = [], []

    def close(self) -> None:
        self.fence()
        while self._watched:
            self._watched.popitem()[1][1].remove()

    def _cover(self) -> None:
        self._tensors.cover(t for each in self._armed for t in (*state_tensors(each), *_flat_partitions(each)))
        for optimizer in self._armed:
            if type(optimizer.state) is not _FencedState:
                optimizer.state = _FencedState(optimizer.state, self.fence)  # type: ignore[assignment]

    def _uncover(self) -> None:
        self._tensors.uncover()
        for optimizer in self._armed:
            if type(optimizer.state) is _FencedState:
                optimizer.state = optimizer.state.state

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Let a second save read the state without waiting for the first one's copy."""
        self._uncover()
        was_reading, self._reading = self._reading, True
        try:
            yield
        finally:
            self._reading = was_reading
            if not was_reading:
                self._cover()


class _Call:
    """A module hook that a copy of the module does not take along."""

    def __init__(self, function: Callable[[], None] | None = None) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> None:
        if self._function:
            self._function()

    def __reduce__(self) -> Any:
        return _Call, ()

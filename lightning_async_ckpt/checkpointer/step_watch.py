"""Whether the body of a script's own loop has done all of a step, none of it, or only a part."""

from collections.abc import Hashable, Iterable, Mapping
from functools import partial
from typing import Any

import torch

from .._util.torch_internals import write_count
from .saving.state import TrainingState


class StepWatch:
    """It follows the optimizers' steps, the schedulers, the modules and the script's counters, and reads no tensor.

    A step is done when an optimizer has stepped, and all has changed that changed in each earlier step.
    """

    def __init__(self, trained: TrainingState, saved: Mapping[str, Any]) -> None:
        self._saved = saved
        things = [*trained.modules(), *trained.optimizers(), *saved.values()]
        modules = [thing for thing in things if isinstance(thing, torch.nn.Module)]
        # One parameter is enough to see the update of a moving average.
        groups = [group for module in modules for group in (module.buffers(), list(module.parameters())[-1:])]
        self._tensors = [[tensor for tensor in group if not tensor.is_inference()] for group in groups]
        self._optimizers = _optimizers_in(things)
        self._stepped: set[int] = set()
        self._handles = [
            optimizer.register_step_post_hook(partial(self._note_step, key))
            for key, optimizer in self._optimizers.items()
        ]
        self._in_every_step: set[Hashable] | None = None
        self._since_step: set[Hashable] = set()
        self._before: dict[Hashable, int] = {}

    def _note_step(self, key: int, *_: Any) -> None:
        self._stepped.add(key)

    def _counts(self) -> dict[Hashable, int]:
        counts: dict[Hashable, int] = {}
        for name, thing in self._saved.items():
            if isinstance(count := getattr(thing, "last_epoch", thing), int):
                counts["saved", name] = count
        for index, tensors in enumerate(self._tensors):
            counts["tensors", index] = sum(map(write_count, tensors))
        return counts

    def _changed(self) -> set[Hashable]:
        return {key for key, count in self._counts().items() if count != self._before.get(key)} | self._stepped

    def before_batch(self) -> None:
        self._before = self._counts()
        self._stepped.clear()

    def after_batch(self, ends_step: bool) -> None:
        changed = self._changed()
        self._since_step = set() if ends_step else self._since_step | changed
        if self._stepped:
            self._in_every_step = changed & (self._in_every_step or changed)

    @property
    def has_stepped(self) -> bool:
        """Since `before_batch`."""
        return bool(self._stepped)

    def is_step_done(self) -> bool:
        schedulers = (("saved", name) for name, thing in self._saved.items() if hasattr(thing, "last_epoch"))
        expected = self._in_every_step or {*self._optimizers, *schedulers}
        return bool(self._stepped) and expected <= self._changed()

    def is_untouched(self) -> bool:
        """Since the last step. That proves nothing unless a step has been seen: a CUDA graph runs no hook."""
        return bool(self._in_every_step) and not self._since_step and not self._changed()

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()


def _optimizers_in(things: Iterable[Any]) -> dict[int, torch.optim.Optimizer]:
    """The innermost ones, by their id. Fabric and DeepSpeed wrap them."""
    found = {}
    for thing in things:
        while (inner := getattr(thing, "optimizer", None)) is not None and inner is not thing:
            thing = inner
        if isinstance(thing, torch.optim.Optimizer):
            found[id(thing)] = thing
    return found

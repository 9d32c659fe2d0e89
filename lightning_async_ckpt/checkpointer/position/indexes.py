"""The sampler's iterator, as a DataLoader gets it in a pass that is followed."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import RandomSampler

from . import wrappers
from .draws import DrawLog
from .generators import GLOBAL, Generators
from .records import is_plain


def late_generators(loader: Any, generators: Generators) -> Generators:
    """Those that the samplers may draw from after their first index. torch's use no global one then."""
    samplers = [sampler for _, sampler in wrappers.samplers(loader)]
    if not all(type(sampler).__module__.startswith("torch.") for sampler in samplers):
        return generators
    is_any_late = any(isinstance(sampler, RandomSampler) for sampler in samplers)
    return {name: generator for name, generator in generators.items() if is_any_late and name not in GLOBAL}


class Indexes:
    """It gives the batches from number `first` on. Unless they are `is_past` the earlier ones, it skips those."""

    def __init__(
        self,
        items: Iterator[Any],
        draws: DrawLog,
        may_move: Generators,
        first: int,
        is_past: bool,
        kept: int,
        before_first: Callable[[], None],
    ) -> None:
        self._items, self._draws, self._may_move, self._next = items, draws, may_move, partial(next, items)
        self._drawn, self._to_skip = first, 0 if is_past else first
        self._newest: deque[Any] = deque(maxlen=kept)
        self._before_first: Callable[[], None] | None = before_first

    def __iter__(self) -> "Indexes":
        return self

    def __next__(self) -> Any:
        if self._before_first:
            self.skip()
        batch = self._draws.call(self._next, self._may_move)
        self._drawn += 1
        self._newest.append(batch)
        return batch

    def skip(self) -> None:
        if before_first := self._before_first:
            self._before_first = None
            self._draws.skip(self._items, self._to_skip, self._may_move)
            before_first()

    def since(self, number: int) -> list[Any]:
        """The batches from that one on that workers have been asked for, if a checkpoint can hold them."""
        batches = list(self._newest)[max(0, len(self._newest) - (self._drawn - number)) :]
        batches = _without_numpy(batches)
        return batches if is_plain(batches) else []


def _without_numpy(index: Any) -> Any:
    if type(index) in (list, tuple):
        return type(index)(map(_without_numpy, index))
    return index.tolist() if isinstance(index, np.generic | np.ndarray) else index

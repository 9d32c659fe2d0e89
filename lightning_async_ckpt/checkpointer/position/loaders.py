"""The loaders that a `Position` follows, and the hook that tells it of each pass over a DataLoader."""

import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch.utils.data import get_worker_info

from . import torch_loaders, wrappers
from .draws import DrawLog
from .followers import Iterate, OtherLoaders, TrainingLoader
from .generators import GLOBAL
from .records import Record

_open: "list[weakref.ref[Loaders]]" = []  # the newest first


def _iterate(original: Iterate, loader: Any) -> Any:
    # A forked worker has a copy of all this.
    everyone = [] if get_worker_info() else [loaders for reference in _open if (loaders := reference())]
    for loaders in everyone:
        if follower := loaders.follower_of(loader):
            for each in everyone:
                each.others.forget(loader)
            return follower.iterate(original, loader)
    for loaders in everyone:
        if loaders.is_fetching and not loaders.is_replayed:  # inside a loader that keeps its own place
            return original(loader)
        if loaders.follows_others:
            return loaders.others.iterate(original, loader, loaders.is_fetching)
    return original(loader)


class Loaders:
    """Where one of the training's loaders is opaque and has no state, the epoch `is_replayed` to find its place."""

    def __init__(self) -> None:
        self.members: list[Any] = []
        self.followers: list[TrainingLoader | None] = []
        self.others, self.follows_others = OtherLoaders(), False
        self.is_replayed = self.is_fetching = self.has_opaque = False
        self.draws = DrawLog(GLOBAL)  # of whole fetches, where they are replayed

    def open(self) -> None:
        torch_loaders.intercept(_iterate)
        _open[:] = [weakref.ref(self), *(other for other in _open if other() not in (None, self))]

    def close(self) -> None:
        _open[:] = [other for other in _open if other() not in (None, self)]
        self.members, self.followers = [], []

    def follow(self, loaders: Sequence[Any], are_new: bool = False) -> None:
        self.open()
        members = wrappers.members(loaders)
        if not are_new and [*map(id, members)] == [*map(id, self.members)]:
            return
        are_known = [wrappers.passes_batches_on(member) for member in members]
        self.members, self.has_opaque = members, not all(are_known)
        self.is_replayed = not all(known or wrappers.has_state(m) for m, known in zip(members, are_known, strict=True))
        is_read_ahead = any(map(wrappers.may_be_read_ahead, members))
        follower = partial(TrainingLoader, is_read_ahead, wrappers.combined_mode(loaders) == "max_size_cycle")
        self.followers = [follower() if is_known and not self.is_replayed else None for is_known in are_known]

    def follower_of(self, loader: Any) -> TrainingLoader | None:
        """Of a loader that is combined with itself, that whose turn it is."""
        pairs = zip(self.members, self.followers, strict=True)
        alike = [follower for member, follower in pairs if follower and wrappers.torch_loader(member) is loader]
        return next((follower for follower in alike if follower.awaits_pass), alike[0] if alike else None)

    def expect_epoch(self, draws: Record | None = None) -> None:
        self.draws, self.is_fetching = DrawLog(GLOBAL, draws), self.has_opaque
        self.others.expect_epoch()

    def watch_fetches(self, iterator: Iterator[Any]) -> Iterator[Any]:
        self.is_fetching = False
        return _Fetches(self, iterator) if self.has_opaque else iterator

    def mark(self, used: int | None) -> Record:
        return {
            "passes": [follower and follower.mark(used) for follower in self.followers],
            "others": self.others.mark(is_in_epoch=used is not None),
            "draws": self.draws.record() if self.is_replayed and used is not None else None,
        }


class _Fetches:
    def __init__(self, loaders: Loaders, iterator: Iterator[Any]) -> None:
        self._loaders, self._next = loaders, partial(next, iterator)
        self._draws = loaders.draws if loaders.is_replayed else DrawLog({})
        self._draws.call(lambda: None)  # the iterator has been made, in a state that the position has anyway

    def __iter__(self) -> "_Fetches":
        return self

    def __next__(self) -> Any:
        self._loaders.is_fetching = True
        try:
            return self._draws.call(self._next)
        finally:
            self._loaders.is_fetching = False

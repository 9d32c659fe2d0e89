"""Keep a prepared loader's place in the data.

Accelerate reads ahead of the batch that it yields. So the place is taken on the plain loader inside, before each fetch,
and a resume fetches the batches that were read ahead once more, with the RNG state that they had.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch

from lightning_async_ckpt._util.patching import shadowed, wrap
from lightning_async_ckpt.checkpointer.loop import LoopBatches
from lightning_async_ckpt.checkpointer.position import randomness
from lightning_async_ckpt.checkpointer.position.tracker import KEY, Position, has_state
from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.errors import SettingsError

from . import internals

Place = dict[str, Any]


@contextmanager
def keeping_rng() -> Iterator[None]:
    state = randomness.capture()
    try:
        yield
    finally:
        randomness.restore(state)


def start_persistent_workers(prepared: Any) -> None:
    """They draw their seed from the global generator only once, which the interrupted job has done."""
    loader = prepared.base_dataloader
    if loader.persistent_workers and not internals.has_workers_running(loader):
        with keeping_rng():
            iter(loader)


class LoaderPlace:
    """While `following`, it sees each pass over the prepared loader. After `load`, the next pass goes on from there."""

    def __init__(self, prepared: Any) -> None:
        if not hasattr(prepared, "base_dataloader"):
            raise SettingsError(
                f"A {type(prepared).__name__} cannot resume exactly. Use the loader that `accelerator.prepare` returns."
            )
        self.prepared, self._loader, self._position = prepared, prepared.base_dataloader, Position(Ranks())
        # With `dispatch_batches`, rank 0 fetches for all ranks, and the others fetch nothing.
        dispatcher = getattr(prepared, "state", None)
        self._fetches = not (dispatcher and dispatcher.process_index)
        self._per_batch = dispatcher.num_processes if dispatcher and not prepared.split_batches else 1
        self._pass: weakref.ref[_Pass] | None = None
        self._has_started = False
        self.pending: Place | None = None

    def following(self) -> Any:
        # Accelerate calls `__iter__` by name, so the loader's own attribute is enough.
        return shadowed(self._loader, __iter__=self._begin_pass)

    def state(self, ends_pass: bool = False) -> Place:
        """`batches` is None between two passes, and from the last batch of a pass on, when `is_last` is set."""
        if self.pending:
            return self.pending
        current = self._pass() if self._pass else None
        is_last = bool(current and (ends_pass or self.prepared.end_of_dataloader))
        place = {"epoch": self.prepared.iteration, "is_last": is_last, "has_started": self._has_started}
        if not current or is_last:
            mark = self._position.mark([self._loader], None)
            return place | {"batches": None, "mark": mark | {"loaders": None}}
        states = [self.prepared.dl_state_dict] if has_state(self._loader) else None
        return place | {
            "batches": current.mark["batches"] // self._per_batch,
            "mark": current.mark | {"loaders": states},
        }

    def load(self, place: Place) -> None:
        self.prepared.iteration, self._has_started = place["epoch"], place["has_started"]
        self.pending = place if place["batches"] is not None else None
        if not self.pending:
            if self._has_started:
                start_persistent_workers(self.prepared)
            with keeping_rng():
                self._position.loaded = place["mark"]
                self._position.restore(LoopBatches(self._loader))

    def skip(self, batches: int) -> None:
        """For a checkpoint without a place: the next pass draws its order anew, and leaves out its first `batches`."""
        self._position.before_iterator([self._loader], is_first=True)
        mark = self._position.mark([self._loader], batches * self._per_batch * self._fetches) | {"loaders": None}
        self.pending = {"mark": mark}

    def _begin_pass(self) -> Iterator[Any]:
        place, self.pending, data, position = self.pending, None, LoopBatches(self._loader), self._position
        if place:
            with keeping_rng():
                position.loaded = place["mark"]
                position.restore(data)
                data.iterator = chain(list(islice(data.iterator, self._per_batch * self._fetches)), data.iterator)
        else:
            position.before_iterator([self._loader], is_first=not self._has_started)
            data.start_epoch()
            position.before_first_batch()
        current = _Pass(data, position, place["mark"]["batches"] if place else 0, self._per_batch)
        self._pass, self._has_started = weakref.ref(current), True
        return current


class _Pass:
    """Only Accelerate's generator holds it, so it is gone once the script has left its loop."""

    def __init__(self, data: LoopBatches, position: Position, count: int, per_batch: int) -> None:
        self._data, self._position, self._count, self._per_batch = data, position, count, per_batch
        self.mark = position.mark(data.loaders, count)

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Any:
        if self._count % self._per_batch == 0:
            self.mark = self._position.mark(self._data.loaders, self._count)
        self._count += 1
        return next(self._data.iterator)


class PreparedLoaders:
    """The places of an Accelerator's loaders, which `save_state` stores and `load_state` gives back.

    Unless it `resumes_unasked`, a loader goes on in mid-pass only through `skip_first_batches`: a script that was not
    written for this package may skip the batches itself.
    """

    def __init__(self, accelerator: Any, hooks: ExitStack) -> None:
        self._accelerator, self._hooks, self.resumes_unasked = accelerator, hooks, True
        self._places: dict[int, LoaderPlace] = {}
        self._loaded: dict[int, Place] = {}
        hooks.callback(wrap(accelerator, "skip_first_batches", self._skip_first_batches))

    def place_of(self, loader: Any) -> LoaderPlace:
        if id(loader) not in self._places:
            self._places[id(loader)] = place = LoaderPlace(loader)
            self._hooks.enter_context(place.following())
        return self._places[id(loader)]

    def follow_new(self) -> list[LoaderPlace]:
        loaders = internals.prepared(self._accelerator, "dataloaders")()
        return [self.place_of(loader) for loader in loaders if hasattr(loader, "base_dataloader")]

    def write_places(self, folder: Path, ranks: Ranks) -> None:
        places = [place.state() for place in self.follow_new()]
        torch.save({"ranks": ranks.count, "places": places}, folder / f"{KEY}_{ranks.rank}.pt")

    def read_places(self, folder: Path, ranks: Ranks) -> None:
        path = folder / f"{KEY}_{ranks.rank}.pt"
        stored = torch.load(path, weights_only=True) if path.exists() else None
        if ranks.any(not stored or stored["ranks"] != ranks.count):
            return
        for place, state in zip(self.follow_new(), stored["places"] if stored else (), strict=False):
            place.load(state | {"epoch": state["epoch"] + state["is_last"]})
            if place.pending:
                self._loaded[id(place.prepared)] = place.pending
                place.pending = place.pending if self.resumes_unasked else None

    def _skip_first_batches(self, original: Callable[..., Any], dataloader: Any, num_batches: int = 0) -> Any:
        if place := self._places.get(id(dataloader)):
            loaded = self._loaded.pop(id(dataloader), None)
            place.pending = loaded if loaded and loaded["batches"] == num_batches else None
            if place.pending or not num_batches:
                return dataloader
        return original(dataloader, num_batches)

    def notice_stand_in(self) -> None:
        """During a step. The function `skip_first_batches` makes a new loader, which finishes the pass by itself."""
        active = self._accelerator.gradient_state.active_dataloader if self._loaded else None
        for key in list(self._loaded) if active is not None else ():
            if (place := self._places[key]).prepared.dataset is active.dataset:
                place.pending = None
                del self._loaded[key]

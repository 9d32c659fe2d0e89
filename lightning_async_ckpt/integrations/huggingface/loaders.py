"""Keep a prepared loader's place in the data, by following the plain DataLoader inside it.

Accelerate reads ahead of the batch that it yields, so a resume fetches those batches again, as they were.
"""

import math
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
from lightning_async_ckpt.checkpointer.position.seeking import batches_done
from lightning_async_ckpt.checkpointer.position.tracker import KEY, Position, Record, for_other_ranks, has_state
from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.errors import SettingsError

from . import internals


class _Pass(LoopBatches):
    """Once it is under way only Accelerate's generator holds it, so it is gone when the script has left its loop."""

    def __init__(self, followed: Any, loader: Any, count: int) -> None:
        super().__init__(followed)
        self._loader, self.count, self.first = loader, count, count
        self.before_fetch: Callable[[_Pass], None] | None = None
        self.mark: Record = {}

    def start_epoch(self) -> None:
        self.iterator = iter(self._loader)

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Any:
        if self.before_fetch:
            self.before_fetch(self)
        self.count += 1
        return next(self.iterator)


class LoaderPlace:
    """While `following`, it sees each pass over the prepared loader. After `load`, the next pass goes on from there."""

    def __init__(self, prepared: Any, position: Position) -> None:
        if not hasattr(prepared, "base_dataloader"):
            raise SettingsError(
                f"A {type(prepared).__name__} cannot resume exactly. Use the loader that `accelerator.prepare` returns."
            )
        self.prepared, self._loader, self._position = prepared, prepared.base_dataloader, position
        # With `dispatch_batches`, rank 0 fetches for all ranks, and `position` does not know how far ahead.
        ranks = getattr(prepared, "state", None)
        self._is_dispatched, self._followed = bool(ranks), self._loader if ranks else prepared
        self._per_batch = ranks.num_processes if ranks and not prepared.split_batches else 1
        self._fetches = not (ranks and ranks.process_index)
        self._pass: Callable[[], _Pass | None] = lambda: None
        self.resumed: _Pass | None = None  # until the script iterates

    @contextmanager
    def following(self) -> Iterator[None]:
        if self._loader.num_workers:
            self._clear_state()  # or the first pass would be one that Accelerate has begun unseen
        try:
            # Accelerate calls `__iter__` by name, so the loader's own attribute is enough.
            with shadowed(self._loader, __iter__=self._begin_pass):
                yield
        finally:
            self._position.close()

    def _clear_state(self) -> None:
        if has_state(self._loader):
            self._loader.load_state_dict({})
            self._loader.next_iter_state = None

    def state(self, ends_pass: bool = False) -> Record:
        """`batches` is None between two passes, and from the last batch of a pass on, when `is_last` is set."""
        current, mark = self._pass(), self._position.mark
        is_last = bool(current and (ends_pass or (self.prepared.end_of_dataloader and not self.resumed)))
        place = {"epoch": self.prepared.iteration, "is_last": is_last}
        states = {"loaders": [self.prepared.state_dict()] if has_state(self._loader) else None}
        if not current or is_last:
            return place | {"batches": None, "mark": mark([self._followed], None) | states}
        own = current.mark if self._is_dispatched else mark([self._followed], current.count - (not self.resumed))
        return place | {"batches": own["batches"] // self._per_batch, "mark": own | states}

    def load(self, place: Record) -> None:
        """It leaves the RNG state as it is."""
        self._clear_state()  # which is rank 0's
        self.prepared.set_epoch(place["epoch"])
        mark, random = place["mark"], randomness.capture()
        if mark["batches"] and not self._fetches:  # it may be that of the rank that does
            mark = mark | {"batches": 0, "passes": []}
        self._position.loaded, current = mark, _Pass(self._followed, self._loader, mark["batches"] or 0)
        if (count := self._position.restore(current)["batches"]) is not None:
            current.count = current.first = count
        self.prepared.iteration, self.resumed = place["epoch"], None
        if mark["batches"] is not None:
            if states := mark.get("loaders"):
                self.prepared.dl_state_dict = states[0]
            if self._is_dispatched:
                ahead = list(islice(current.iterator, self._per_batch * self._fetches))
                current.iterator = chain(ahead, current.iterator)
            current.mark, self.resumed = mark | {"batches": count}, current
        self._pass = weakref.ref(current)
        randomness.restore(random)

    def for_other_ranks(self, first: Record, ranks: float, batch_size: float = 1.0) -> Record:
        """Rank 0's place, for `load`. The numbers are those of the earlier job, divided by those of this one."""
        mark = for_other_ranks(first["mark"], batch_size * (1 if self._is_dispatched else ranks))
        return first | {"mark": mark}

    def batches_left(self, place: Record) -> int:
        """In a place from `for_other_ranks`, if the loader has a length."""
        if place["batches"] is None:
            return 0
        return math.ceil(max(0, len(self._followed) - batches_done(self._followed, place["mark"])) / self._per_batch)

    def skip(self, epoch: int, batches: int) -> None:
        """For a checkpoint without a place: draw the epoch's order anew, and leave out its first `batches`."""
        self.prepared.set_epoch(epoch)
        self._position.before_iterator([self._followed], is_first=True)
        mark = self._position.mark([self._followed], batches * self._per_batch * self._fetches)
        self.load({"epoch": epoch, "mark": mark})

    def _begin_pass(self) -> _Pass:
        current, self.resumed = self.resumed, None
        if current is None:
            current = _Pass(self._followed, self._loader, 0)
            self._position.before_iterator([self._followed], is_first=self.prepared.iteration == 0)
            current.start_epoch()
            self._position.before_first_batch()
        if self._is_dispatched:
            current.before_fetch = self._mark_ahead
            self._mark_ahead(current)
        self._pass = weakref.ref(current)
        return current

    def _mark_ahead(self, current: _Pass) -> None:
        if (current.count - current.first) % self._per_batch == 0:
            current.mark = self._position.mark([self._followed], current.count)


class PreparedLoaders:
    """The places of an Accelerator's loaders, which `save_state` stores and `load_state` gives back.

    Unless it `resumes_unasked`, a loader goes on in mid-pass only through `skip_first_batches`: a script that was not
    written for this package may skip the batches itself.
    """

    def __init__(self, accelerator: Any, hooks: ExitStack) -> None:
        self._accelerator, self._hooks, self.resumes_unasked = accelerator, hooks, True
        self._places: dict[int, LoaderPlace] = {}
        self._loaded: dict[int, Record] = {}  # of those in mid-pass, until they are iterated
        hooks.callback(wrap(accelerator, "skip_first_batches", self._skip_first_batches))

    def place_of(self, loader: Any) -> LoaderPlace:
        if id(loader) not in self._places:
            self._places[id(loader)] = place = LoaderPlace(loader, Position(Ranks()))
            self._hooks.enter_context(place.following())
        return self._places[id(loader)]

    def follow_new(self) -> list[LoaderPlace]:
        loaders = internals.prepared(self._accelerator, "dataloaders")()
        return [self.place_of(loader) for loader in loaders if hasattr(loader, "base_dataloader")]

    def write_places(self, folder: Path, ranks: Ranks) -> None:
        places = [place.state() for place in self.follow_new()]
        torch.save({"ranks": ranks.count, "places": places}, folder / f"{KEY}_{ranks.rank}.pt")

    def read_places(self, folder: Path, ranks: Ranks) -> None:
        def read(rank: int) -> Record:
            path = folder / f"{KEY}_{rank}.pt"
            return torch.load(path, weights_only=True) if path.exists() else {}

        first, self._loaded = read(0), {}
        has_changed = bool(first) and first["ranks"] != ranks.count
        if ranks.any(not (stored := first if has_changed else read(ranks.rank))):
            return
        if has_changed:  # a new rank finds no count of its own, and all must end an accumulation together
            self._accelerator.step = 0
        for place, state in zip(self.follow_new(), stored["places"], strict=False):
            state = place.for_other_ranks(state, first["ranks"] / ranks.count) if has_changed else state
            if state["batches"] is not None:
                self._loaded[id(place.prepared)] = state
            if state["batches"] is None or self.resumes_unasked:
                place.load(state | {"epoch": state["epoch"] + state["is_last"]})

    def _skip_first_batches(self, original: Callable[..., Any], dataloader: Any, num_batches: int = 0) -> Any:
        if place := self._places.get(id(dataloader)):
            loaded = self._loaded.pop(id(dataloader), None)
            if not (loaded and loaded["batches"] == num_batches):
                place.resumed = None
            elif not place.resumed:
                place.load(loaded)
            if place.resumed or not num_batches:
                return dataloader
        return original(dataloader, num_batches)

    def notice_stand_in(self) -> None:
        """During a step. The function `skip_first_batches` makes a new loader, which finishes the pass by itself."""
        for key in list(self._loaded):
            active, place = self._accelerator.gradient_state.active_dataloader, self._places[key]
            if active is not None and place.prepared.dataset is active.dataset:
                place.resumed = None
                del self._loaded[key]

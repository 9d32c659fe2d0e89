"""Follow loaders from pass to pass: those that give the training's batches, and the script's others."""

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from . import torch_loaders, wrappers
from .passes import Pass
from .records import Record, instances

Iterate = Callable[[Any], Any]


def _revive(loader: Any, record: Record, is_seekable: bool) -> Pass | None:
    """Leave the loader as a pass of the earlier job has: with its persistent workers running, or its state taken in."""
    if (
        "count" in record
        and wrappers.has_torchs_iterator(loader)
        and (wrappers.is_persistent(loader) or record["is_stateful"])
    ):
        revived = Pass(loader, is_seekable)
        revived.resume(loader, record | {"share": None})
        return revived
    return None


class TrainingLoader:
    """One of the loaders that an epoch's batches come from. In `max_size_cycle`, it `may_start_over` in an epoch."""

    def __init__(self, is_read_ahead: bool, may_start_over: bool) -> None:
        self._new_pass = partial(Pass, is_seekable=True, is_read_ahead=is_read_ahead)
        self._may_start_over = may_start_over
        self._pass: Pass | None = None
        self._recorded: Record | None = None  # until the loader is iterated
        self._goes_on = False  # with the recorded pass
        self._is_expected = False  # the next pass is the epoch's first
        self._to_skip = 0
        self._earlier: int | None = 0  # the epoch's batches ahead of this pass; None if the script has taken some
        self.has_started_over = False

    @property
    def awaits_pass(self) -> bool:
        return self._is_expected or bool(self._recorded and self._goes_on)

    def expect_epoch(self, skip: int = 0) -> None:
        self._goes_on, self._is_expected, self._to_skip = False, True, skip
        self._earlier, self.has_started_over = 0, False

    def load(self, record: Record | None, goes_on: bool) -> None:
        self._pass, self._recorded, self._goes_on, self._is_expected = None, record, goes_on, False
        if record and goes_on:
            self._earlier, self.has_started_over = record["earlier"], record["has_started_over"]

    def revive(self, loader: Any) -> None:
        record, self._recorded = self._recorded, None
        if record:
            self._pass = _revive(loader, record, is_seekable=True)

    def iterate(self, original: Iterate, loader: Any) -> Any:
        if self._recorded and self._goes_on:
            record, self._recorded, self._pass = self._recorded, None, self._new_pass(loader)
            return self._pass.resume(loader, record)
        self.revive(loader)
        if self._is_expected:
            self._is_expected = False
        elif self._may_start_over and self._pass and self._pass.has_run_out:
            self._earlier = None if self._earlier is None else self._earlier + self._pass.count
            self.has_started_over = True
        elif wrappers.is_persistent(loader):  # whose one iterator starts over, for the training too
            self._earlier = None
        else:  # the script has a look at its data
            return original(loader)
        self._pass, skip, self._to_skip = self._new_pass(loader), self._to_skip, 0
        return self._pass.start(loader, partial(original, loader), skip)

    def skip_now(self) -> None:
        if self._pass and not self._goes_on:
            self._pass.skip_now()

    def set_earlier_batches(self, count: int) -> None:
        self._earlier = count
        if self._recorded:
            self._recorded = self._recorded | {"earlier": self._earlier}

    def mark(self, used: int | None) -> Record | None:
        """After so many batches of the epoch, or between epochs."""
        if used is None:
            return self._recorded or (self._pass.mark_end() if self._pass else None)
        if self._is_expected or not self._pass:
            return self._recorded if self._goes_on else None
        unused = 0 if self._earlier is None else max(0, self._earlier + self._pass.count - used)
        epochs = {"earlier": self._earlier, "has_started_over": self.has_started_over}
        return self._pass.mark(min(unused, self._pass.count)) | epochs


def _describe(loader: Any) -> str:
    """It tells a script's loaders apart, and is the same after a restart."""
    dataset = getattr(loader, "dataset", None)
    size = None if isinstance(dataset, IterableDataset) else wrappers.length(dataset)
    sampler, batch_size = type(getattr(loader, "sampler", None)).__name__, getattr(loader, "batch_size", None)
    return f"{type(dataset).__name__} {size} {sampler} {batch_size}"


class _Other:
    def __init__(self, loader: Any) -> None:
        self.loader, self.description = weakref.ref(loader), _describe(loader)
        self.last_pass: Pass | None = None
        self.at_epoch_start: Record | None = None  # if a replay of the epoch will iterate it again

    def mark(self, loader: Any) -> Record:
        generators = [generator.get_state() for _, generator in wrappers.own_generators(loader)]
        last_pass = self.last_pass.mark_end() if self.last_pass else None
        return {"loader": self.description, "generators": generators, "pass": last_pass}


class OtherLoaders:
    """Such as those of validation. Their own generators and their persistent workers outlast a pass.

    Persistent workers also draw their seed from the global generator, and only once.
    """

    def __init__(self) -> None:
        self._seen: dict[int, _Other] = {}
        self._recorded: list[Record] = []  # of loaders that this job has not iterated yet
        self._candidates: dict[int, weakref.ref[Any]] = {}

    def iterate(self, original: Iterate, loader: Any, is_replayed: bool) -> Any:
        is_persistent = wrappers.is_persistent(loader) and wrappers.has_torchs_iterator(loader)
        keeps_state = wrappers.has_state(loader.dataset) or (
            wrappers.has_state(loader) and not wrappers.is_torchs(loader)
        )
        if keeps_state or not (is_persistent or any(wrappers.own_generators(loader))):
            return original(loader)
        if not ((other := self._seen.get(id(loader))) and other.loader() is loader):
            other = self._seen[id(loader)] = _Other(loader)
            self._take_over(loader, other.description)
        before = other.mark(loader) if is_replayed and not other.at_epoch_start else None
        other.last_pass = Pass(loader) if is_persistent else None
        iterator = other.last_pass.start(loader, partial(original, loader)) if other.last_pass else original(loader)
        if before:
            other.at_epoch_start = before | {"pass": other.last_pass and other.last_pass.mark_start()}
        return iterator

    def _take_over(self, loader: Any, description: str) -> None:
        """One that the script has made since the restore would have been new in an unbroken run too."""
        if (candidate := self._candidates.pop(id(loader), None)) and candidate() is loader:
            at = next((at for at, record in enumerate(self._recorded) if record["loader"] == description), None)
            if at is not None:
                torch_loaders.drop_iterator(loader)  # which this job has made ahead of the restore
                _revive(loader, self._recorded.pop(at)["pass"] or {}, is_seekable=False)

    def forget(self, loader: Any) -> None:
        self._seen.pop(id(loader), None)

    def expect_epoch(self) -> None:
        for other in self._seen.values():
            other.at_epoch_start = None

    def mark(self, is_in_epoch: bool) -> list[Record]:
        seen = [(is_in_epoch and other.at_epoch_start) or other.mark(loader) for loader, other in self._living()]
        return seen + self._recorded

    def _living(self) -> Iterator[tuple[Any, _Other]]:
        for key, other in list(self._seen.items()):
            if (loader := other.loader()) is None:
                del self._seen[key]
            else:
                yield loader, other

    def restore(self, records: list[Record]) -> None:
        existing = [(loader, _describe(loader)) for loader in instances(DataLoader)] if records else []
        self._seen, self._candidates = {}, {id(loader): weakref.ref(loader) for loader, _ in existing}
        self._recorded = [record for record in records if any(record["loader"] == name for _, name in existing)]
        # Where loaders share a generator, the records of those that had been iterated come first, and are newer.
        for record in reversed(self._recorded):
            alike = [other for other in self._recorded if other["loader"] == record["loader"]]
            loaders = [loader for loader, name in existing if name == record["loader"]]
            if len(alike) > 1:
                at = next(at for at, other in enumerate(alike) if other is record)
                loaders = loaders[-len(alike) :][at : at + 1]
            for loader in loaders:
                for (_, generator), state in zip(wrappers.own_generators(loader), record["generators"], strict=False):
                    generator.set_state(state.cpu())

"""How one save is to be made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from ..snapshot.ownership import Ownership
from ..tiers.entry import Origin
from ..uploader.messages import Helpers
from .leases import SharedCopy


@dataclass(frozen=True, slots=True)
class SaveOptions:
    step: int | None = None
    # False waits for the commit. None leaves it to the training run, and does not wait without one.
    overlap: bool | None = None
    # Each save of a series makes the one before it obsolete. By default, a series is the saves to one path.
    series: str | None = None
    author: str | None = None  # goes into the stamp
    name_was_free: bool = False  # so what lies at the path by the commit is another job's, and is kept aside
    disposable: bool = False  # the path is this save's alone: erase it if this process goes first
    urgent: bool = False  # it takes more memory rather than wait for older saves
    consolidate: bool = False  # one file of full weights, in place of shards
    barrier_follows: bool = False  # on every rank, so the others can be kept waiting for any length of time
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    for_store: bool = True  # if not, it goes no further than the tiers
    number: int = 0  # of a rolling snapshot, which the next one replaces in the tiers
    attempt: int = 0  # of the run, for a continuous checkpoint
    # The uploader refuses it if the trained tensors hold a NaN, or with "finite" an infinity.
    must_be: Literal["finite", "not NaN"] | None = None
    trained: Sequence[torch.Tensor] = field(default=(), repr=False)
    helpers: Helpers | None = None
    origin: Origin | None = None
    ownership: Ownership = field(default_factory=Ownership)
    shared_copy: SharedCopy | None = None
    started: float | None = None  # `time.perf_counter()` when training stopped for it

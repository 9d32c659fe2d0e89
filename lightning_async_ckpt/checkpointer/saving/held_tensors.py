"""Tensors that a script took hold of before a save. torch counts no write through `.data` or NumPy, so none may happen.

The very tensor objects can be guarded. Other tensors on the same memory can only be counted.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch

from lightning_async_ckpt._util.torch_internals import base_of, storage_identity, storage_users, without_subclass_hooks
from lightning_async_ckpt.snapshot.ownership import PLAIN_TYPES, ordinary_parts

# These give no way to the tensor's memory. DeepSpeed uses them on its fp32 partitions during the backward pass.
_HARMLESS = {
    *(getattr(torch.Tensor, name).__get__ for name in ("device", "dtype", "grad", "ndim", "requires_grad", "shape")),
    *(getattr(torch.Tensor, name) for name in ("dim", "element_size", "numel", "size")),
    torch.Tensor.grad.__set__,  # type: ignore[union-attr]
}


def _objects_of(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Each once: the tensors, a DTensor's local part, and what a view was taken from."""
    parts = ordinary_parts(tensors := list(tensors))
    wrappers = [each for each in tensors if type(each) is not torch.Tensor and ordinary_parts([each])]
    found = [*parts, *wrappers, *(base for base in map(base_of, parts) if base is not None)]
    return list(dict(zip(map(id, found), found, strict=True)).values())


def have_aliases(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether a view, a `.data`, a `detach()` or a NumPy array of any of them is alive."""
    storages = [each.untyped_storage() for each in _objects_of(tensors) if type(each) in PLAIN_TYPES]
    known = Counter(identities := list(map(storage_identity, storages)))
    return any(storage_users(each) > known[identity] for each, identity in zip(storages, identities, strict=True))


class TensorGuard:
    """From `cover` until `uncover`, any use of the tensors passes the fence first. For that they change their class."""

    def __init__(self, fence: Callable[[], None]) -> None:
        self._fence = fence
        self._subclasses: dict[type, type] = {}
        self._covered: list[torch.Tensor] = []
        self._kinds: list[type] = []

    def cover(self, tensors: Iterable[torch.Tensor]) -> None:
        self.uncover()
        covered = _objects_of(tensors)
        self._covered, self._kinds = covered, list(map(type, covered))
        for tensor, kind in zip(covered, self._kinds, strict=True):
            tensor.__class__ = self._subclasses.get(kind) or self._subclass(kind)

    def uncover(self) -> None:
        for tensor, kind in zip(self._covered, self._kinds, strict=True):
            tensor.__class__ = kind
        self._covered, self._kinds = [], []

    def _subclass(self, kind: type) -> type:
        def on_use(cls: type, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
            if function in _HARMLESS:
                with without_subclass_hooks():
                    return function(*arguments, **keywords or {})
            self._fence()
            self.uncover()
            return function(*arguments, **keywords or {})

        members = {"__slots__": (), "__torch_function__": classmethod(on_use)}
        return self._subclasses.setdefault(kind, type(kind.__name__, (kind,), members))

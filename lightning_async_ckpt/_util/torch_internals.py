"""Every use of torch's private API. tests/_util/test_torch_internals.py fails when one of them moves."""

import inspect
import io
import os
import pickle
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import _weights_only_unpickler

from ..errors import CorruptCheckpointError
from . import plain_pickles
from .memory import without_collections

_TYPED_STORAGES = {
    torch.float64: torch.DoubleStorage,
    torch.float32: torch.FloatStorage,
    torch.float16: torch.HalfStorage,
    torch.bfloat16: torch.BFloat16Storage,
    torch.int64: torch.LongStorage,
    torch.int32: torch.IntStorage,
    torch.uint8: torch.ByteStorage,
    torch.bool: torch.BoolStorage,
}
_STORAGE_CLASSES = (torch.TypedStorage, torch.UntypedStorage)


class _Reference(list[Any]):
    """Stands where torch would build a TypedStorage, which costs more than the rest of a tensor. It holds the id."""

    __slots__ = ()


class _NoHooks:
    """Is pickled as an empty OrderedDict, whose own reduction is slow."""

    __slots__ = ()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=torch.serialization.DEFAULT_PROTOCOL)
        self.storages: list[torch.UntypedStorage] = []
        self._seen: dict[int, tuple[str, torch.dtype]] = {}

    def _identify(self, storage: torch.UntypedStorage, kind: type, dtype: torch.dtype, where: str) -> tuple[Any, ...]:
        size = storage.nbytes()
        seen = self._seen.get(storage._cdata)
        if seen is None:
            seen = self._seen[storage._cdata] = (str(len(self.storages)), dtype)
            self.storages.append(storage)
        elif seen[1] != dtype and size:
            raise RuntimeError("Cannot save multiple tensors or storages that view the same data as different types")
        return ("storage", kind, seen[0], where, size // dtype.itemsize)

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) in _PLAIN:  # some twenty times for each tensor
            return None
        if type(obj) is _Reference:
            return obj[0]
        if not isinstance(obj, _STORAGE_CLASSES):
            return None
        if isinstance(obj, torch.TypedStorage):
            storage, kind, dtype = obj._untyped_storage, getattr(torch, obj._pickle_storage_type()), obj.dtype
        else:
            storage, kind, dtype = obj, torch.UntypedStorage, torch.uint8
        return self._identify(storage, kind, dtype, torch.serialization.location_tag(storage))

    def reducer_override(self, obj: Any) -> Any:
        """Ordinary tensors, reduced to just what torch reduces them to. Torch handles all others."""
        if type(obj) is not torch.Tensor:
            return (OrderedDict, ()) if type(obj) is _NoHooks else NotImplemented
        dtype = obj.dtype
        kind = _TYPED_STORAGES.get(dtype)
        if not kind or obj.layout is not torch.strided or obj.is_nested or obj.__dict__ or obj.is_neg():
            return NotImplemented
        if obj.requires_grad or not ((is_cpu := obj.is_cpu) or obj.is_cuda):
            return NotImplemented
        storage = _Reference([self._identify(obj.untyped_storage(), kind, dtype, "cpu" if is_cpu else str(obj.device))])
        arguments = (storage, obj.storage_offset(), tuple(obj.shape), obj.stride(), False, _NoHooks())
        return torch._utils._rebuild_tensor_v2, arguments


_PLAIN = frozenset({int, str, tuple, bool, float, type, dict, _NoHooks, torch.Tensor, type(_Pickler.persistent_id)})


def pickle_state(state: Any) -> tuple[memoryview, list[torch.UntypedStorage]]:
    """The `data.pkl` of `torch.save(state)`, and the storages that it calls "0", "1" and so on."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(state)
    return file.getbuffer(), pickler.storages


def storage_identity(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def write_count(tensor: torch.Tensor) -> int:
    """Grows with every in-place change, except those made through `.data`."""
    return tensor._version


def has_other_step_hooks(optimizer: torch.optim.Optimizer, ours: int) -> bool:
    """Whether code that we do not know runs at the start of `optimizer.step`."""
    from torch.optim.optimizer import _global_optimizer_pre_hooks

    return len(optimizer._optimizer_step_pre_hooks) > ours or bool(_global_optimizer_pre_hooks)


def storage_users(storage: torch.UntypedStorage) -> int:
    """The number of tensors on it, views and aliases included."""
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1  # less `storage` itself


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that a view was taken from, and keeps alive."""
    return tensor._base


def without_subclass_hooks() -> AbstractContextManager[None]:
    """In the block, no subclass's `__torch_function__` is called."""
    return torch._C.DisableTorchFunctionSubclass()


def rendezvous_store() -> Any:
    """The key-value store through which the default process group was set up."""
    return torch.distributed.distributed_c10d._get_default_store()


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class _LoadedArchive:
    """Answers torch's loader as its own zip reader would, from records that are in memory already."""

    def __init__(self, url: str, small: Mapping[str, bytes], storages: dict[str, torch.UntypedStorage]) -> None:
        self._url, self._small, self._storages = url, small, storages

    def has_record(self, name: str) -> bool:
        return name in self._small and name != ".format_version"  # which only serves offsets in a mapped file

    def get_record(self, name: str) -> bytes:
        return self._small[name]

    def get_record_offset(self, name: str) -> int:
        return 0

    def get_storage_from_record(self, name: str, size: int, kind: type) -> torch.Tensor:
        return as_bytes(self.take(name, size))

    def take(self, name: str, size: int) -> torch.UntypedStorage:
        # Popped, so that a storage that moves to a device frees its host memory at once.
        storage = self._storages.pop(name, None) if size else torch.UntypedStorage(0)
        if storage is None or storage.nbytes() != size:
            raise CorruptCheckpointError(f"{self._url} is corrupt: record {name} is missing or has the wrong size.")
        return storage

    def serialization_id(self) -> str:
        return ""


def _resolve_weights_only(weights_only: bool | None) -> bool:
    def is_set(variable: str) -> bool:
        return os.environ.get(variable, "0").lower() in ("1", "y", "yes", "true")

    if is_set("TORCH_FORCE_WEIGHTS_ONLY_LOAD"):
        return True
    return not is_set("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD") if weights_only is None else weights_only


@without_collections()
def unpickle_state(
    url: str,
    small: Mapping[str, bytes],
    storages: dict[str, torch.UntypedStorage],
    map_location: Any,
    weights_only: bool | None,
    pickle_module: Any = pickle,
) -> Any:
    """`torch.load`, given the records of the file. The tensors use `storages` as they are."""
    archive, data = _LoadedArchive(url, small, storages), small["data.pkl"]
    is_usual = small.get("byteorder") == sys.byteorder.encode() and torch._guards.detect_fake_mode(None) is None
    if is_usual and plain_pickles.is_plain(data):
        move = torch.serialization._get_restore_location(map_location)
        return plain_pickles.load(data, lambda key, size, device: move(archive.take(f"data/{key}", size), device))
    restricted = _resolve_weights_only(weights_only)
    load: Callable[..., Any] = torch.serialization._load
    module = _weights_only_unpickler if restricted else pickle_module
    # Newer versions check the indices of sparse tensors only if they are told that the file is not trusted.
    told = {"weights_only": restricted} if "weights_only" in inspect.signature(load).parameters else {}
    try:
        return load(archive, map_location, module, encoding="utf-8", **told)
    except pickle.UnpicklingError as error:
        if not restricted:
            raise
        raise pickle.UnpicklingError(
            f"Weights only load failed for {url}. If you trust the file, pass weights_only=False. {error}"
        ) from None

"""Unpickle plain tensors and containers with Python's C unpickler. torch's weights-only one is written in Python.

Limiting the globals is not enough for that: a pickle can also call methods of what they return, and set their
attributes. So it is first rehearsed on stand-ins that allow neither. A pickle has no branches, so it then does the same
to the real objects.
"""

import codecs
import copyreg
import io
import pickle
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch

_REBUILD = "torch._utils._rebuild_tensor_v2"
_ORDERED_DICT = "collections.OrderedDict"
# `weights_only` allows each of these too.
_FUNCTIONS = {"collections.Counter": Counter, "__builtin__.set": set, "_codecs.encode": codecs.encode}
_FUNCTIONS |= {"torch.Size": torch.Size, "torch.device": torch.device}
_STORAGES = {"Double": torch.float64, "Float": torch.float32, "Half": torch.float16, "BFloat16": torch.bfloat16}
_STORAGES |= {"Long": torch.int64, "Int": torch.int32, "Byte": torch.uint8, "Bool": torch.bool}
_DTYPES = {f"torch.{name}Storage": dtype for name, dtype in _STORAGES.items()}


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, names: Mapping[str, Any], load_storage: Callable[[Any], Any]) -> None:
        self._names, self._load_storage = names, load_storage
        super().__init__(io.BytesIO(data), encoding="utf-8")

    def find_class(self, module: str, name: str) -> Any:
        return self._names[f"{module}.{name}"]

    def persistent_load(self, saved: Any) -> Any:
        return self._load_storage(saved)


class _Inert:
    """A pickle can put it in a container or pass it to a function, and nothing else."""

    __slots__ = ()

    def __setstate__(self, state: Any) -> None:
        raise pickle.UnpicklingError


class _InertFunction(_Inert):
    __slots__ = ("__call__",)

    def __init__(self, function: Callable[..., _Inert]) -> None:
        self.__call__ = function


def is_plain(data: bytes) -> bool:
    """Whether `load` may be given this pickle. It runs nothing that the pickle names, other than OrderedDict."""
    # A registered extension code would get past `find_class`.
    if not data.startswith(pickle.PROTO + b"\x02") or copyreg._inverted_registry:  # type: ignore[attr-defined]
        return False
    value, storage, kind, unused = _Inert(), _Inert(), _Inert(), []

    def load_storage(saved: Any) -> _Inert:
        if type(saved) is not tuple or saved[:2] != ("storage", kind) or tuple(map(type, saved[2:])) != (str, str, int):
            raise pickle.UnpicklingError
        unused.append(saved)
        return storage

    def rebuild(first: Any, offset: Any, size: Any, stride: Any, requires_grad: Any, hooks: Any) -> _Inert:
        if first is not storage or hooks:
            raise pickle.UnpicklingError
        unused.pop()
        return value

    names: dict[str, Any] = dict.fromkeys(_FUNCTIONS, _InertFunction(lambda *arguments: value))
    names |= dict.fromkeys(_DTYPES, kind) | {_ORDERED_DICT: OrderedDict, _REBUILD: _InertFunction(rebuild)}
    try:
        _Unpickler(data, names, load_storage).load()
    except Exception:  # torch will load it, or say what is wrong
        return False
    return not unused  # a storage without a tensor needs torch's wrapper


def load(data: bytes, storage_of: Callable[[str, int, str], torch.UntypedStorage]) -> Any:
    """Only if it `is_plain`. `storage_of` is given a storage's key, its size in bytes and its saved device."""
    storages: dict[tuple[str, int], torch.UntypedStorage] = {}

    def load_storage(saved: Any) -> tuple[torch.UntypedStorage, torch.dtype]:
        _, dtype, key, location, count = saved
        if (identity := (key, count * dtype.itemsize)) not in storages:
            storages[identity] = storage_of(*identity, location)
        return storages[identity], dtype

    def rebuild(typed: Any, offset: int, size: Any, stride: Any, requires_grad: bool, hooks: Any) -> torch.Tensor:
        storage, dtype = typed
        tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, size, stride)
        return tensor.requires_grad_() if requires_grad else tensor

    return _Unpickler(data, _FUNCTIONS | _DTYPES | {_ORDERED_DICT: OrderedDict, _REBUILD: rebuild}, load_storage).load()

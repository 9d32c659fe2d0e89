"""Read DCP's `.metadata` without running code. torch's weights-only unpickler cannot: it lacks newer protocols.

It names three private objects of torch's. tests/export/test_untrusted.py fails when one of them moves.
"""

import io
import pickle
from enum import EnumMeta
from pathlib import PurePosixPath
from typing import Any

import torch
from torch.distributed.checkpoint import Metadata

_CLASSES = "Metadata MetadataIndex StorageMeta TensorProperties _MEM_FORMAT_ENCODING"
_CLASSES += " BytesStorageMetadata ChunkStorageMetadata TensorStorageMetadata"
_ALLOWED = {
    *(f"torch.distributed.checkpoint.metadata.{name}" for name in _CLASSES.split()),
    "torch.distributed.checkpoint.filesystem._StorageInfo",
    "torch.serialization._get_layout",
    "torch.Size",
    "collections.OrderedDict",
}


class RefusedGlobalError(pickle.UnpicklingError):
    """The pickle names something that is not plain metadata."""


def _member(enum: Any, name: str) -> Any:
    """Some releases of Python 3.11 pickle an enum's member as a call of `getattr`."""
    if not isinstance(enum, EnumMeta):
        raise RefusedGlobalError("Unsupported global: GLOBAL getattr")
    return enum[name]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" in _ALLOWED or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype)):
            return super().find_class(module, name)
        if module.partition(".")[0] == "pathlib":  # where it was saved
            return PurePosixPath
        if (module, name) == ("builtins", "getattr"):
            return _member
        raise RefusedGlobalError(f"Unsupported global: GLOBAL {module}.{name}")  # in torch's words


def load_metadata(data: bytes, weights_only: bool | None) -> Metadata:
    metadata: Metadata = pickle.loads(data) if weights_only is False else _Unpickler(io.BytesIO(data)).load()
    return metadata

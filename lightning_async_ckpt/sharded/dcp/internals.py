"""The one use of `torch.distributed.checkpoint`'s private API: the class that says where a chunk is stored."""

from collections.abc import Callable

import torch
from torch.distributed.checkpoint import metadata

from lightning_async_ckpt.format.dcp_metadata import Item


def example_metadata(folder: str) -> tuple[list[list[Item]], Callable[[], metadata.Metadata]]:
    """A plan with a chunk and an object, and a function that describes it with torch's own classes, by keyword."""
    chunk = Item(
        key="a",
        path=["a"],
        file="file",
        offset=1,
        length=2,
        dtype="float16",
        shape=[5],
        chunk_offsets=[3],
        chunk_sizes=[2],
    )
    other = Item(
        key="b",
        path=["b"],
        file="file",
        offset=1,
        length=2,
        dtype=None,
        shape=None,
        chunk_offsets=None,
        chunk_sizes=None,
    )

    def described() -> metadata.Metadata:
        from torch.distributed.checkpoint.filesystem import _StorageInfo

        stored = _StorageInfo(relative_path=f"{folder}/file", offset=1, length=2)
        tensor = metadata.TensorStorageMetadata(
            properties=metadata.TensorProperties(dtype=torch.float16),
            size=torch.Size([5]),
            chunks=[metadata.ChunkStorageMetadata(offsets=torch.Size([3]), sizes=torch.Size([2]))],
        )
        return metadata.Metadata(
            state_dict_metadata={"a": tensor, "b": metadata.BytesStorageMetadata()},
            planner_data={"a": ("a",), "b": ("b",)},
            storage_data={metadata.MetadataIndex(fqn="a", offset=[3]): stored, metadata.MetadataIndex(fqn="b"): stored},
        )

    return [[chunk, other]], described

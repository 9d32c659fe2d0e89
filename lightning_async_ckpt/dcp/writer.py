"""One rank's part of a distributed checkpoint, planned without a collective."""

from typing import Any

import torch
from torch.distributed.checkpoint import DefaultSavePlanner
from torch.distributed.tensor import DTensor

from .. import ranks
from ..saver import Place, Saver
from ..sharded.dcp_metadata import Item
from ..sharded.layout import DCP_EXTRAS, DCP_TAG
from ..sharded.rendezvous import Shard
from ..snapshot.capture import Capture
from ..snapshot.ownership import Ownership
from ..ticket import Ticket


def _is_mine(value: Any, rank: int) -> bool:
    """Of the ranks that hold the same data, the first one saves it."""
    if isinstance(value, DTensor):
        places = zip(value.placements, value.device_mesh.get_coordinate() or (), strict=True)
        return all(index == 0 for placement, index in places if placement.is_replicate())
    return rank == 0 or hasattr(value, "local_shards")


def _alone(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor without the rest of the flat buffer that it may be a view of, and without a copy if possible."""
    tensor = tensor.detach().contiguous()
    if tensor.nbytes == tensor.untyped_storage().nbytes():
        return tensor
    start = tensor.storage_offset() * tensor.itemsize
    return tensor.new_empty(0).set_(tensor.untyped_storage()[start : start + tensor.nbytes], 0, tensor.shape)  # type: ignore[call-overload]


def save(
    saver: Saver,
    state: dict[str, Any],
    extras: Any,
    place: Place,
    ownership: Ownership,
    step: int | None,
    started: float,
) -> Ticket:
    rank = ranks.rank()
    planner = DefaultSavePlanner()
    planner.set_up_planner(state, is_coordinator=rank == 0)
    name, captures, items, offset = f"__{rank}_0.distcp", [], [], 0
    for write in planner.create_local_plan().items:
        key, data = write.index.fqn, write.tensor_data
        # An empty shard of a tensor that has data adds nothing to it.
        if not _is_mine(planner.state_dict[key], rank) or (data and data.size.numel() and not data.chunk.sizes.numel()):
            continue
        value = planner.lookup_object(write.index)
        captures.append(Capture.of(_alone(value) if data else value))
        length = captures[-1].archive().size()
        items.append(
            Item(
                key=key,
                path=list(planner.mappings[key]),
                file=name,
                offset=offset,
                length=length,
                dtype=str(data.properties.dtype).removeprefix("torch.") if data else None,
                shape=list(data.size) if data else None,
                chunk_offsets=list(data.chunk.offsets) if data else None,
                chunk_sizes=list(data.chunk.sizes) if data else None,
            )
        )
        offset += length
    files = {name: captures} if captures else {}
    if rank == 0:
        files[DCP_EXTRAS] = [Capture.of(extras)]
    shard = Shard(rank, ranks.world_size(), "dcp", DCP_TAG, index=items)
    return saver.save_shard(files, place, shard, step=step, ownership=ownership, started=started)

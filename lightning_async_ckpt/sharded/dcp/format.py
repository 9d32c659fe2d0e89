"""`torch.distributed.checkpoint`'s shards, each rank's planned without a collective."""

import pickle
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor

from lightning_async_ckpt._util.patching import shadowed
from lightning_async_ckpt.checkpointer.saving.fence import Guard, state_tensors
from lightning_async_ckpt.checkpointer.saving.state import ShardedFormat
from lightning_async_ckpt.core.saver import Saver
from lightning_async_ckpt.distributed.nodes import node_scratch
from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.errors import CheckpointError, NotFoundError
from lightning_async_ckpt.format import catalog, dcp_metadata, styles
from lightning_async_ckpt.format.dcp_metadata import Item
from lightning_async_ckpt.format.manifest import Shard
from lightning_async_ckpt.restore.files import download
from lightning_async_ckpt.snapshot import devices
from lightning_async_ckpt.snapshot.capture import Capture, RankFiles
from lightning_async_ckpt.snapshot.ownership import Regions, local_part, own_bytes

from .internals import example_metadata
from .optimizer_state import allowing_stateless_parameters, is_optimizer_state, leave_out_unsaved
from .reader import StoreReader


def _is_sharded(value: Any) -> bool:
    return isinstance(value, DTensor) or hasattr(value, "local_shards")


def _is_mine(value: Any, on_first_rank_too: bool) -> bool:
    """Of the ranks that hold the same data, the first one saves it."""
    if isinstance(value, DTensor):
        places = zip(value.placements, value.device_mesh.get_coordinate() or (), strict=True)
        return all(index == 0 for placement, index in places if placement.is_replicate())
    return _is_sharded(value) or not on_first_rank_too


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)
    elif isinstance(value, torch.Tensor):
        yield value


def _local_tensors(tensor: Any) -> list[torch.Tensor]:
    return (
        [shard.tensor for shard in tensor.local_shards()] if hasattr(tensor, "local_shards") else [local_part(tensor)]
    )


def _planner(state: dict[str, Any]) -> dcp.DefaultSavePlanner:
    planner = dcp.DefaultSavePlanner()
    planner.set_up_planner(state, is_coordinator=True)  # so that it leaves out nothing by rank
    return planner


def unsharded_keys(state: dict[str, Any]) -> set[str]:
    return {key for key, value in _planner(state).state_dict.items() if not _is_sharded(value)}


@cache
def check_metadata_format() -> None:
    """The uploader spells `.metadata` without torch, so a torch that has changed its classes must not get one."""
    plans, expected = example_metadata("folder")
    try:
        fits = pickle.loads(dcp_metadata.build("folder", plans)) == expected()
    except (AttributeError, ImportError, TypeError):
        fits = False
    if not fits:
        raise CheckpointError(
            f"torch {torch.__version__} has changed the metadata of distributed checkpoints. Upgrade "
            "lightning-async-ckpt, use an older torch, or save full checkpoints."
        )


def _alone(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor without the rest of the flat buffer that it may be a view of, and without a copy if possible."""
    tensor = tensor.detach().contiguous()
    if tensor.nbytes == tensor.untyped_storage().nbytes():
        return tensor
    return tensor.new_empty(0).set_(own_bytes(tensor), 0, tensor.shape)  # type: ignore[call-overload]


class DcpFormat(ShardedFormat):
    def __init__(
        self,
        modules: Callable[[], Sequence[torch.nn.Module]],
        optimizers: Callable[[], Sequence[Any]],
        device: torch.device | None,
        is_sharded: bool,
    ) -> None:
        """Unless it `is_sharded`, the framework gathers the state on rank 0."""
        super().__init__(modules, optimizers, device)
        self.is_sharded = is_sharded
        self._from_framework: list[weakref.ref[torch.Tensor]] = []
        if is_sharded:
            check_metadata_format()

    def expected_size(self) -> int:
        return super().expected_size() * (1 if self.is_sharded else Ranks.current().count)

    def note_state_dict(self, state_dict: Any, trains_on: torch.device) -> None:
        """What the framework has copied for this save belongs to nobody else, and need not be copied again at once."""
        platform = devices.platform
        offloads = platform.device_at(trains_on) is not None
        self._from_framework = [reference for reference in self._from_framework if reference() is not None] + [
            weakref.ref(tensor)
            for tensor in _tensors_in(state_dict)
            if _is_sharded(tensor)
            or (offloads and not any(platform.device_of(t.untyped_storage()) for t in Regions([tensor]).tensors))
        ]

    def deferrable(self, guard: Guard) -> tuple[list[Any], list[torch.Tensor]]:
        optimizers, tensors = super().deferrable(guard)
        buffers = [buffer for module in self.modules() for buffer in module.buffers()]
        live = Regions([*self.parameters(), *buffers, *(t for each in self.optimizers() for t in state_tensors(each))])
        noted = [tensor for reference in self._from_framework if (tensor := reference()) is not None]
        copies = Regions(local for tensor in noted for local in _local_tensors(tensor)).tensors
        return optimizers, tensors + [copy for copy in copies if not live.covers(copy.untyped_storage())]

    def collect(
        self, ranks: Ranks, state: Any = None, extras: Any = None, first_ranks_keys: Collection[str] = (), **_: Any
    ) -> RankFiles:
        """`first_ranks_keys` are rank 0's `unsharded_keys`, which no other rank need save."""
        files, items = plan(state, ranks.rank, first_ranks_keys if ranks.rank else ())
        if ranks.rank == 0:
            files[styles.DCP_EXTRAS] = [Capture.of(extras)]
        return RankFiles(files, Shard(ranks.rank, ranks.count, styles.DCP.name, styles.DCP_TAG, index=items))

    @contextmanager
    def restoring(self, saver: Saver, ranks: Ranks, url: str, **_: Any) -> Iterator[str]:
        sources = saver.sources(url)
        store, concurrency = sources.store, sources.concurrency
        found = ranks.from_first(lambda: catalog.examine(store, url))
        if found is None:
            raise NotFoundError(f"Checkpoint file not found: {url}")
        found.require_whole()
        with ExitStack() as stack:
            stand_in, is_maker = stack.enter_context(node_scratch(ranks))
            file = catalog.extras_of(found) if found.folder else url
            local = str(stand_in / styles.DCP_EXTRAS)
            ranks.together(lambda: download(store, file, local, concurrency) if is_maker else None)
            stack.enter_context(allowing_stateless_parameters())
            if found.folder is None:
                yield local
                return
            reader, stock_load = StoreReader(ranks, sources, found), dcp.load

            def load(state: dict[str, Any], checkpoint_id: Any) -> None:
                leave_out_unsaved(state, reader.read_metadata().state_dict_metadata)
                stock_load(state, storage_reader=reader)

            stack.enter_context(shadowed(dcp, FileSystemReader=lambda path: reader, load=load))
            with reader.explained():
                yield str(stand_in)


def _trained_paths(state: dict[str, Any], paths: Iterable[tuple[Any, ...]]) -> set[tuple[Any, ...]]:
    """The optimizers' state, and the parameters that have any. Those are known by name, since they may be copies."""
    optimizers = {key for key, value in state.items() if is_optimizer_state(value)}
    names = {name for key in optimizers for name in state[key]["state"]}
    return {
        path for path in paths if len(path) > 1 and (path[1] == "state" if path[0] in optimizers else path[1] in names)
    }


def plan(state: dict[str, Any], rank: int, taken: Collection[str] = ()) -> tuple[dict[str, list[Capture]], list[Item]]:
    """This rank's files, and its share of their metadata. Another rank saves the unsharded keys in `taken`."""
    planner = _planner(state)
    name, captures, items, offset = f"__{rank}_0.distcp", [], [], 0
    trained = _trained_paths(state, planner.mappings.values())
    for write in planner.create_local_plan().items:
        key, data = write.index.fqn, write.tensor_data
        # An empty shard of a tensor that has data adds nothing to it.
        if not _is_mine(planner.state_dict[key], key in taken) or (
            data and data.size.numel() and not data.chunk.sizes.numel()
        ):
            continue
        value = planner.lookup_object(write.index)
        value = _alone(value) if data else value
        is_trained = data and value.ndim and planner.mappings[key] in trained
        captures.append(Capture.of(value, trained=Regions([value]) if is_trained else None))
        length = captures[-1].layout.size()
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
    return {name: captures} if captures else {}, items

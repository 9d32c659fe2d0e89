"""Resume a ZeRO checkpoint on another number of ranks: each reads only the elements that it will own.

Every stage cuts each parameter into consecutive fragments, in rank order, and keeps a rank's fragments in flat tensors:
the fp32 weights, and each kind of optimizer state. So a rank's new files can be put together in memory.
"""

import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt._util.torch_internals import as_bytes
from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.distributed.shared_reads import Span, StoredRecord, read_spans
from lightning_async_ckpt.errors import CheckpointError, CorruptCheckpointError
from lightning_async_ckpt.format.catalog import Checkpoint
from lightning_async_ckpt.restore.buffers import untouched_storage
from lightning_async_ckpt.restore.lazy import LazyArchive
from lightning_async_ckpt.restore.sources import Sources
from lightning_async_ckpt.storage import urls

from . import internals

_OPTIMIZER, _FROZEN = "optimizer_state_dict", "frozen_param_fragments"
_FP32 = "fp32"
# By whether it is stage 3: the keys of the fp32 partitions, and of the inner optimizer's state dict.
_KEYS = {True: ("fp32_flat_groups", _OPTIMIZER), False: ("single_partition_of_fp32_groups", "base_optimizer_state")}
_LAYOUT_KEYS = ("partition_count", "group_paddings", "param_slice_mappings", "param_alignment_paddings")

Group = int | str  # a flat partition, or a frozen parameter's name


class _UnsupportedError(CheckpointError):
    """A layout that only `ds_to_universal` knows."""


class _Fragment(NamedTuple):
    group: Group
    start: int
    size: int


class _Array(NamedTuple):
    stored: StoredRecord
    start: int  # in the record, in elements
    dtype: torch.dtype


@dataclass(slots=True)
class _Partition:
    """Where one of the ranks that saved has what."""

    fragments: dict[str, _Fragment]
    arrays: dict[Group, dict[str, _Array]] = field(default_factory=dict)
    scalars: dict[Group, dict[str, Any]] = field(default_factory=dict)  # such as the step
    rest: Any = None  # of rank 0's file


def reshard(ranks: Ranks, sources: Sources, found: Checkpoint, engine: Any, with_state: bool) -> dict[str, Any] | None:
    """On every rank. This rank's files that differ from the stored ones, by name; None if the layout is unknown."""
    try:
        return _Resharding(ranks, sources, found, engine, with_state).files()
    except _UnsupportedError as error:
        if ranks.rank == 0:
            log.info("%s cannot be read in ranges: %s", found.url, error)
        return None


def _cut(
    shapes: Sequence[Mapping[str, torch.Size]], groups: Sequence[Group], rank: int, count: int
) -> dict[str, _Fragment]:
    """Stage 3 gives each rank an equal slot of every parameter. The last slots end in padding."""
    fragments = {}
    for group, named in zip(groups, shapes, strict=True):
        start = 0
        for name, shape in named.items():
            slot = -(-shape.numel() // count)
            fragments[name] = _Fragment(group, start, max(0, min(slot, shape.numel() - rank * slot)))
            start += slot
    return fragments


def _mapped(state: Mapping[str, Any]) -> dict[str, _Fragment]:
    return {
        name: _Fragment(group, address.start, address.numel)
        for group, addresses in enumerate(state.get("param_slice_mappings") or ())
        for name, address in addresses.items()
    }


class _Resharding:
    def __init__(self, ranks: Ranks, sources: Sources, found: Checkpoint, engine: Any, with_state: bool) -> None:
        self._ranks, self._sources, self._found, self._engine = ranks, sources, found, engine
        self._with_state, self._is_stage3 = with_state, bool(engine.zero_optimization_partition_weights())
        self._fp32_key, self._inner_key = _KEYS[self._is_stage3]
        self._masters = internals.master_weights(engine) or []
        self._models, self._optimizers = self._urls("_model_states.pt"), self._urls("_optim_states.pt")
        is_plain = not any(re.search(r"exp|mp_rank_(?!00_)|^layer_", urls.name(file.url)) for file in found.files)
        if not (is_plain and self._masters and engine.seq_dp_world_size == ranks.count) or engine.has_moe_layers:
            raise _UnsupportedError("the model or its optimizer is parallel in other ways too.")
        if urls.name(self._models[0]).startswith("zero_pp_rank") != self._is_stage3:
            raise _UnsupportedError("it is from another ZeRO stage.")
        self._model: dict[str, Any] = {}

    def _urls(self, suffix: str) -> list[str]:
        chosen = [file.url for file in self._found.files if file.url.endswith(suffix)]
        if not chosen:
            raise CorruptCheckpointError(f"{self._found.folder} has no file that ends in {suffix}.")
        return sorted(chosen, key=lambda url: [int(number) for number in re.findall(r"rank_(\d+)", urls.name(url))])

    @contextmanager
    def _opened(self, url: str) -> Iterator[LazyArchive]:
        with closing(self._sources.store.open(url)) as reader:
            archive, stamp = LazyArchive(reader, pickle.Unpickler, 4, lambda size: None), self._found.stamp
            if stamp and (archive.stamp is None or archive.stamp.save_id != stamp.save_id):
                raise CorruptCheckpointError(f"{url} is from another save than its manifest.")
            yield archive

    def files(self) -> dict[str, Any]:
        ranks, live = self._ranks, self._engine.optimizer.state_dict()
        if self._is_stage3:
            self._model = ranks.from_first(self._read_model)
        described = ranks.together(
            lambda: {rank: self._describe(rank) for rank in range(ranks.rank, len(self._optimizers), ranks.count)}
        )
        described = {rank: partition for some in ranks.gather(described) for rank, partition in some.items()}
        old = [described[rank] for rank in sorted(described)]
        new = ranks.gather(self._fragments(live, internals.parameter_shapes(self._engine), ranks.rank, ranks.count))
        if _totals([partition.fragments for partition in old]) != _totals(new) or not _totals(new):
            raise _UnsupportedError("its parameters are not those of this model.")
        tensors = self._read(old, new[ranks.rank], _totals(new[: ranks.rank]))
        model_name, optimizer_name = internals.own_files(self._engine, True)[:2]
        files = {optimizer_name: self._optimizer_file(old, live, tensors)}
        if self._is_stage3:
            frozen = {name: tensors[name][_FROZEN] for name in self._frozen_shapes}
            files[model_name] = self._model | ({_FROZEN: frozen} if frozen else {})
        return files

    def _read_model(self) -> dict[str, Any]:
        with self._opened(self._models[0]) as archive:
            return dict(archive.fill(archive.state | {_FROZEN: None}))

    @property
    def _frozen_shapes(self) -> dict[str, torch.Size]:
        return self._model.get("frozen_param_shapes") or {}

    def _fragments(self, state: Any, shapes: Any, rank: int, count: int) -> dict[str, _Fragment]:
        if not self._is_stage3:
            return _mapped(state)
        frozen = [{name: shape} for name, shape in self._frozen_shapes.items()]
        return _cut([*shapes, *frozen], [*range(len(shapes)), *self._frozen_shapes], rank, count)

    def _describe(self, rank: int) -> _Partition:
        url, count = self._optimizers[rank], len(self._optimizers)
        with self._opened(url) as archive:
            state = archive.state[_OPTIMIZER]
            inner, saved_by = state.get(self._inner_key), state["partition_count"]
            if not isinstance(inner, dict) or state.get("ds_zero_partition_groups"):
                raise _UnsupportedError("it is elastic, or has partition groups.")
            if set(saved_by if isinstance(saved_by, list) else [saved_by]) != {count}:
                raise _UnsupportedError(f"it has {count} partitions of {saved_by}.")
            partition = _Partition(self._fragments(state, self._model.get("param_shapes"), rank, count))
            for group, fp32 in enumerate(state[self._fp32_key]):
                values = {_FP32: fp32} | (inner["state"].get(group, {}) if self._with_state else {})
                flat = {key: value for key, value in values.items() if isinstance(value, torch.Tensor) and value.ndim}
                partition.scalars[group] = archive.fill({key: values[key] for key in values.keys() - flat.keys()})
                partition.arrays[group] = _arrays(archive, url, flat, partition, group)
            if rank == 0:
                rest = state | {self._fp32_key: None, self._inner_key: inner | {"state": None}}
                partition.rest = archive.fill(archive.state | {_OPTIMIZER: rest})
        if self._frozen_shapes:
            with self._opened(self._models[rank]) as archive:
                for name, tensor in archive.state[_FROZEN].items():
                    partition.arrays[name] = _arrays(archive, self._models[rank], {_FROZEN: tensor}, partition, name)
        return partition

    def _read(
        self, old: list[_Partition], own: dict[str, _Fragment], before: dict[str, int]
    ) -> dict[Group, dict[str, Any]]:
        """`before` counts the elements of each parameter that lower ranks own."""
        sizes: dict[Group, int] = {group: master.numel() for group, master in enumerate(self._masters)}
        sizes |= {name: -(-shape.numel() // self._ranks.count) for name, shape in self._frozen_shapes.items()}
        values: dict[Group, dict[str, Any]] = {}
        spans: list[Span] = []
        for group, size in sizes.items():
            fragments = {name: fragment for name, fragment in own.items() if fragment.group == group}
            # Under stage 3, another number of ranks makes other groups.
            former = old[0].fragments[next(iter(fragments))].group if self._is_stage3 and fragments else group
            values[group] = dict(old[0].scalars.get(former, {}))
            for key, dtype in {k: a.dtype for each in old for k, a in each.arrays.get(former, {}).items()}.items():
                values[group][key], view = _flat(size, dtype, list(fragments.values()))
                for name, fragment in fragments.items():
                    target = view[fragment.start * dtype.itemsize : (fragment.start + fragment.size) * dtype.itemsize]
                    spans += _spans(old, name, key, before.get(name, 0) * dtype.itemsize, target)
        read_spans(self._ranks, self._sources, spans)
        return values

    def _optimizer_file(self, old: list[_Partition], live: Any, values: dict[Group, dict[str, Any]]) -> Any:
        file, groups = old[0].rest, range(len(self._masters))
        state = file[_OPTIMIZER] | {key: live[key] for key in _LAYOUT_KEYS if key in live}
        state[self._fp32_key] = [values[group].pop(_FP32, self._masters[group]) for group in groups]
        pairs = zip(state[self._inner_key]["param_groups"], live[self._inner_key]["param_groups"], strict=False)
        state[self._inner_key] = state[self._inner_key] | {
            "state": {group: values[group] for group in groups if values[group]},
            "param_groups": [saved | {"params": now["params"]} for saved, now in pairs],
        }
        return file | {_OPTIMIZER: state}


def _totals(partitions: Sequence[Mapping[str, _Fragment]]) -> dict[str, int]:
    totals: dict[str, int] = {}
    for fragments in partitions:
        for name, fragment in fragments.items():
            totals[name] = totals.get(name, 0) + fragment.size
    return totals


def _arrays(
    archive: LazyArchive, url: str, tensors: dict[str, torch.Tensor], partition: _Partition, group: Group
) -> dict[str, _Array]:
    end = max((f.start + f.size for f in partition.fragments.values() if f.group == group and f.size), default=0)
    if any(tensor.ndim != 1 or len(tensor) < end or not tensor.is_contiguous() for tensor in tensors.values()):
        raise _UnsupportedError("its optimizer does not keep one value for each weight.")
    return {
        key: _Array(StoredRecord(url, *archive.place_of(tensor)), int(tensor.storage_offset()), tensor.dtype)
        for key, tensor in tensors.items()
        if len(tensor)
    }


def _flat(size: int, dtype: torch.dtype, fragments: list[_Fragment]) -> tuple[torch.Tensor, memoryview]:
    """Only its padding is set."""
    storage, view = untouched_storage(size * dtype.itemsize)
    tensor, position = as_bytes(storage).view(dtype), 0
    for fragment in (*sorted(fragments, key=lambda fragment: fragment.start), _Fragment(0, size, 0)):
        tensor[position : fragment.start] = 0
        position = fragment.start + fragment.size
    return tensor, view


def _spans(old: list[_Partition], name: str, key: str, skip: int, target: memoryview) -> Iterator[Span]:
    """Where the bytes of one parameter's `key` lie, from `skip` on."""
    for partition in old:
        if target and (fragment := partition.fragments.get(name)) and fragment.size:
            array = partition.arrays[fragment.group][key]
            size = fragment.size * array.dtype.itemsize
            if skip < size:
                yield array.stored, (array.start + fragment.start) * array.dtype.itemsize + skip, target[: size - skip]
                target = target[size - skip :]
            skip = max(0, skip - size)

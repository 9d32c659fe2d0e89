"""Put a stored ZeRO checkpoint's weights together, reading no optimizer state. It works without DeepSpeed."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import chain
from typing import Any

import torch

from lightning_async_ckpt.errors import CheckpointError, CorruptCheckpointError
from lightning_async_ckpt.format.catalog import Checkpoint
from lightning_async_ckpt.format.directory import read_directory
from lightning_async_ckpt.format.ranges import read_records
from lightning_async_ckpt.restore.lazy import Absent, LazyArchive, TolerantUnpickler
from lightning_async_ckpt.storage import urls
from lightning_async_ckpt.storage.base import Reader, Store

_CONCURRENCY = 16
_ENGINE_KEYS = frozenset(
    "module buffer_names optimizer param_shapes frozen_param_shapes shared_params frozen_param_fragments lr_scheduler "  # noqa: SIM905
    "data_sampler random_ltd sparse_tensor_module_names skipped_steps global_steps global_samples dp_world_size "
    "mp_world_size ds_config ds_version universal_checkpoint_info optimizer_states".split()
)

# Where the next elements of a stream go: into a flat tensor, or, for a count, nowhere.
Slot = torch.Tensor | int


class _Unpickler(TolerantUnpickler):
    def find_class(self, module: str, name: str) -> Any:
        # None of DeepSpeed's own objects holds a weight.
        return Absent if module.startswith("deepspeed.") else super().find_class(module, name)


def _open(reader: Reader, tick: Callable[[int], object], weights_only: bool | None) -> LazyArchive:
    with torch.serialization.safe_globals([] if weights_only is False else _stand_ins(reader)):
        return LazyArchive(reader, _Unpickler, _CONCURRENCY, tick, weights_only)


def _stand_ins(reader: Reader) -> list[Any]:
    """What `_Unpickler` does, for torch's weights-only one. It takes only exact names, which vary with DeepSpeed."""
    record = read_directory(reader).records["data.pkl"]
    pickled = memoryview(bytearray(record.size))
    read_records(reader, [record], {record.name: pickled}, _CONCURRENCY)
    names = {b".".join(pair).decode() for pair in re.findall(rb"c(deepspeed\.[\w.]+)\n(\w+)\n", pickled)}
    # Some releases of Python 3.11 pickle an enum's member, such as the ZeRO stage, as a call of `getattr`.
    return [(Absent, name) for name in (*names, "builtins.getattr")]


def consolidate(
    store: Store,
    found: Checkpoint,
    dtype: torch.dtype,
    tick: Callable[[int], object],
    weights_only: bool | None = False,
) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The module's state dict, and the client state that was saved with it."""
    names = [urls.name(file.url) for file in found.files]
    if any("expert" in name or "expp_rank" in name for name in names):
        raise CheckpointError(f"{found.url} is of a MoE model, whose experts cannot be put in one file.")
    if any(re.search(r"mp_rank_(?!00_)|^layer_", name) for name in names):
        raise CheckpointError(f"{found.url} is tensor- or pipeline-parallel. Use DeepSpeed's ds_to_universal.")
    with ExitStack() as stack:

        def open_all(suffix: str) -> list[LazyArchive]:
            chosen = [file.url for file in found.files if file.url.endswith(suffix)]
            chosen.sort(key=lambda url: [int(number) for number in re.findall(r"rank_(\d+)", urls.name(url))])
            readers = [stack.enter_context(closing(store.open(url))) for url in chosen]
            archives = [_open(reader, tick, weights_only) for reader in readers]
            if found.stamp and any(not a.stamp or a.stamp.save_id != found.stamp.save_id for a in archives):
                raise CorruptCheckpointError(f"{found.folder} holds a file from another save than its manifest.")
            return archives

        models, optimizers = open_all("_model_states.pt"), open_all("_optim_states.pt")
        try:
            return _Assembly(models, optimizers, dtype).weights(), models[0].fill_keys(
                models[0].state.keys() - _ENGINE_KEYS
            )
        except (KeyError, IndexError, ValueError) as error:
            raise CorruptCheckpointError(f"{found.folder} is not a whole ZeRO checkpoint: {error!r}.") from None


def _pour(pieces: Iterable[torch.Tensor], slots: Iterable[Slot]) -> None:
    stream, piece = iter(pieces), torch.empty(0)
    for slot in slots:
        done, size = 0, slot if isinstance(slot, int) else len(slot)
        while done < size:
            while not len(piece):
                if (following := next(stream, None)) is None:
                    raise ValueError("a partition is too short")
                piece = following
            count = min(size - done, len(piece))
            if not isinstance(slot, int):
                slot[done : done + count] = piece[:count]
            piece, done = piece[count:], done + count
    for _ in stream:  # to its checksum
        pass


class _Assembly:
    def __init__(self, models: list[LazyArchive], optimizers: list[LazyArchive], dtype: torch.dtype) -> None:
        self._models, self._optimizers, self._dtype = models, optimizers, dtype
        self._state = models[0].state
        self._weights: dict[str, Any] = {}

    def weights(self) -> dict[str, Any]:
        partitions = [archive.state["optimizer_state_dict"] for archive in self._optimizers]
        if partitions:
            expected = partitions[0]["partition_count"]
            if len(partitions) != (max(expected) if isinstance(expected, list) else expected):
                raise ValueError("a rank's file is missing")
            (self._join_slices if "fp32_flat_groups" in partitions[0] else self._join_groups)(partitions)
        module, aliases = self._state["module"], self._state.get("shared_params") or {}
        for name, value in module.items():
            if name not in self._weights and name not in aliases:
                self._copy(name, value)
        self._weights |= {alias: self._weights[name] for alias, name in aliases.items() if name in self._weights}
        return {name: self._weights[name] for name in chain(module, self._weights) if name in self._weights}

    def _make(self, name: str, shape: torch.Size, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        self._weights[name] = tensor = torch.empty(shape, dtype=self._dtype if dtype.is_floating_point else dtype)
        return tensor.view(-1)

    def _copy(self, name: str, value: Any) -> None:
        model = self._models[0]
        if not isinstance(value, torch.Tensor):
            self._weights[name] = model.fill(value)
        elif value.nbytes == value.untyped_storage().nbytes():
            _pour(model.stream(value), [self._make(name, value.shape, value.dtype)])
        else:  # a view of a flat buffer, which is read once for all its views
            self._make(name, value.shape, value.dtype).copy_(model.fill(value).reshape(-1))

    def _join_groups(self, partitions: list[Any]) -> None:
        """Stages 1 and 2: a group's parameters lie end to end, and the whole is cut among the ranks."""
        paddings = partitions[0].get("param_alignment_paddings")
        for group, shapes in enumerate(self._state["param_shapes"]):
            slots: list[Slot] = []
            for index, (name, shape) in enumerate(shapes.items()):
                slots += [self._make(name, shape), paddings[group][index] if paddings else 0]
            streams = (
                archive.stream(partition["single_partition_of_fp32_groups"][group])
                for archive, partition in zip(self._optimizers, partitions, strict=True)
            )
            _pour(chain.from_iterable(streams), slots[:-1])

    def _join_slices(self, partitions: list[Any]) -> None:
        """Stage 3: every parameter is cut among the ranks, and a rank's slices lie end to end."""

        def slots(flat: torch.Tensor, rank: int) -> Iterator[Slot]:
            size = -(-len(flat) // len(partitions))
            yield (own := flat[rank * size : (rank + 1) * size])
            yield size - len(own)

        trained = [self._make(name, shape) for shapes in self._state["param_shapes"] for name, shape in shapes.items()]
        for rank, (archive, partition) in enumerate(zip(self._optimizers, partitions, strict=True)):
            pieces = chain.from_iterable(map(archive.stream, partition["fp32_flat_groups"]))
            _pour(pieces, (slot for flat in trained for slot in slots(flat, rank)))
        for name, shape in (self._state.get("frozen_param_shapes") or {}).items():
            flat = self._make(name, shape, self._state["frozen_param_fragments"][name].dtype)
            for rank, model in enumerate(self._models):
                _pour(model.stream(model.state["frozen_param_fragments"][name]), slots(flat, rank))
        # What is left of the module here is buffers, and empty stand-ins for parameters that were not saved.
        kept = {*self._state["buffer_names"], *self._weights, *self._state["shared_params"]}
        self._state["module"] = {
            name: value
            for name, value in self._state["module"].items()
            if name in kept or not isinstance(value, torch.Tensor) or value.numel()
        }

"""Put a stored ZeRO checkpoint's weights together, reading no optimizer state. It works without DeepSpeed."""

import pickle
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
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

Named = Iterator[tuple[str, Any]]


class _Unpickler(TolerantUnpickler):
    def find_class(self, module: str, name: str) -> Any:
        # None of DeepSpeed's own objects holds a weight.
        return Absent if module.startswith("deepspeed.") else super().find_class(module, name)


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

    def open_archive(reader: Reader, concurrency: int) -> LazyArchive:
        with torch.serialization.safe_globals([] if weights_only is False else _stand_ins(reader)):
            return LazyArchive(reader, _Unpickler, concurrency, tick, weights_only)

    with _opened(store, found, open_archive) as (models, optimizers):
        weights, state = dict(_Assembly(models, optimizers, dtype).weights()), models[0].state
        in_order = {name: weights[name] for name in chain(state["module"], weights) if name in weights}
        return in_order, models[0].fill_keys(state.keys() - _ENGINE_KEYS)


def one_by_one(
    store: Store, found: Checkpoint, unpickler: type[pickle.Unpickler], tick: Callable[[int], object]
) -> Named:
    """The module's weights as float32. Their checksums have been checked only when the iteration ends."""
    with _opened(store, found, lambda reader, concurrency: LazyArchive(reader, unpickler, concurrency, tick)) as files:
        yield from _Assembly(*files, torch.float32).weights()


@contextmanager
def _opened(
    store: Store, found: Checkpoint, open_archive: Callable[[Reader, int], LazyArchive]
) -> Iterator[tuple[list[LazyArchive], list[LazyArchive]]]:
    """The model's files and the optimizer's, each in the order of the ranks."""
    names = [urls.name(file.url) for file in found.files]
    if any("expert" in name or "expp_rank" in name for name in names):
        raise CheckpointError(f"{found.url} is of a MoE model, whose experts cannot be put in one file.")
    if any(re.search(r"mp_rank_(?!00_)|^layer_", name) for name in names):
        raise CheckpointError(f"{found.url} is tensor- or pipeline-parallel. Use DeepSpeed's ds_to_universal.")
    # Stage 3 has a model file for each rank, and its ranks are read side by side.
    concurrency = max(1, _CONCURRENCY // max(1, sum(name.endswith("_model_states.pt") for name in names)))
    with ExitStack() as stack:

        def open_all(suffix: str) -> list[LazyArchive]:
            chosen = [file.url for file in found.files if file.url.endswith(suffix)]
            chosen.sort(key=lambda url: [int(number) for number in re.findall(r"rank_(\d+)", urls.name(url))])
            readers = [stack.enter_context(closing(store.open(url))) for url in chosen]
            archives = [open_archive(reader, concurrency) for reader in readers]
            if found.stamp and any(not a.stamp or a.stamp.save_id != found.stamp.save_id for a in archives):
                raise CorruptCheckpointError(f"{found.folder} holds a file from another save than its manifest.")
            return archives

        models, optimizers = open_all("_model_states.pt"), open_all("_optim_states.pt")
        try:
            yield models, optimizers
        except (KeyError, IndexError, ValueError) as error:
            raise CorruptCheckpointError(f"{found.folder} is not a whole ZeRO checkpoint: {error!r}.") from None


class _Flow:
    """The elements of several flat pieces, end to end."""

    def __init__(self, pieces: Iterable[torch.Tensor]) -> None:
        self._pieces, self._piece = iter(pieces), torch.empty(0)

    def pour(self, target: torch.Tensor, padding: int = 0) -> None:
        """Fill a flat tensor, and pass over the `padding` behind it."""
        done = 0
        while done < len(target) + padding:
            while not len(self._piece):
                if (following := next(self._pieces, None)) is None:
                    raise ValueError("a partition is too short")
                self._piece = following
            count = min(len(target) + padding - done, len(self._piece))
            (own := target[done : done + count]).copy_(self._piece[: len(own)])
            self._piece, done = self._piece[count:], done + count

    def finish(self) -> None:
        for _ in self._pieces:  # to the checksum
            pass


class _Assembly:
    def __init__(self, models: list[LazyArchive], optimizers: list[LazyArchive], dtype: torch.dtype) -> None:
        self._models, self._optimizers, self._dtype = models, optimizers, dtype
        self._state = models[0].state
        self._aliases: dict[str, str] = self._state.get("shared_params") or {}

    def weights(self) -> Named:
        for name, value in self._without_aliases():
            yield from ((same, value) for same in (name, *(a for a, of in self._aliases.items() if of == name)))

    def _without_aliases(self) -> Named:
        partitions = [archive.state["optimizer_state_dict"] for archive in self._optimizers]
        is_sliced, done = bool(partitions) and "fp32_flat_groups" in partitions[0], set(self._aliases)
        if partitions:
            expected = partitions[0]["partition_count"]
            if len(partitions) != (max(expected) if isinstance(expected, list) else expected):
                raise ValueError("a rank's file is missing")
            for name, value in (self._join_slices if is_sliced else self._join_groups)(partitions):
                if name not in done:
                    done.add(name)
                    yield name, value
        for name, value in self._state["module"].items():
            # Stage 3 leaves empty stand-ins for the parameters that were not saved.
            is_stand_in = is_sliced and isinstance(value, torch.Tensor) and not value.numel()
            if name not in done and not (is_stand_in and name not in self._state["buffer_names"]):
                yield name, self._copy(value)

    def _make(self, shape: torch.Size, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=self._dtype if dtype.is_floating_point else dtype)

    def _copy(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return self._models[0].fill(value)
        return self._models[0].copy(value, self._make(value.shape, value.dtype))

    def _join_groups(self, partitions: list[Any]) -> Named:
        """Stages 1 and 2: a group's parameters lie end to end, and the whole is cut among the ranks."""
        paddings = partitions[0].get("param_alignment_paddings")
        for group, shapes in enumerate(self._state["param_shapes"]):
            streams = (
                archive.stream(partition["single_partition_of_fp32_groups"][group])
                for archive, partition in zip(self._optimizers, partitions, strict=True)
            )
            flow = _Flow(chain.from_iterable(streams))
            for index, (name, shape) in enumerate(shapes.items()):
                padding = paddings[group][index] if paddings and index + 1 < len(shapes) else 0
                flow.pour((tensor := self._make(shape)).view(-1), padding)
                yield name, tensor
            flow.finish()

    def _join_slices(self, partitions: list[Any]) -> Named:
        """Stage 3: every parameter is cut among the ranks, and a rank's slices lie end to end."""

        def join(flows: list[_Flow], tensor: torch.Tensor) -> torch.Tensor:
            size = -(-tensor.numel() // len(partitions))
            slices = [tensor.view(-1)[rank * size : (rank + 1) * size] for rank in range(len(flows))]
            list(pool.map(lambda flow, own: flow.pour(own, size - len(own)), flows, slices))
            return tensor

        with ThreadPoolExecutor(_CONCURRENCY) as pool:
            flows = [
                _Flow(chain.from_iterable(map(archive.stream, partition["fp32_flat_groups"])))
                for archive, partition in zip(self._optimizers, partitions, strict=True)
            ]
            for shapes in self._state["param_shapes"]:
                yield from ((name, join(flows, self._make(shape))) for name, shape in shapes.items())
            list(pool.map(_Flow.finish, flows))
            for name, shape in (self._state.get("frozen_param_shapes") or {}).items():
                flows = [_Flow(model.stream(model.state["frozen_param_fragments"][name])) for model in self._models]
                yield name, join(flows, self._make(shape, self._state["frozen_param_fragments"][name].dtype))
                list(pool.map(_Flow.finish, flows))

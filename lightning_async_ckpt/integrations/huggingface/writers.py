"""Let a stock save run into a scratch folder, and take the files that hold tensors straight from memory."""

import os
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from lightning_async_ckpt._util.patching import wrap
from lightning_async_ckpt.checkpointer.saving.state import TrainingState
from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.format.styles import LATEST
from lightning_async_ckpt.sharded.deepspeed.internals import waiting_for_gathers
from lightning_async_ckpt.snapshot.capture import Capture, RankFiles
from lightning_async_ckpt.snapshot.ownership import Regions
from lightning_async_ckpt.snapshot.trained import addresses_of, spans_in

from . import internals

TRAINER_STATE = "trainer_state.json"
_LAST = (LATEST, TRAINER_STATE)  # stock readers take these for a sign that the folder is whole

Collect = Callable[[dict[str, bytes]], list[dict[str, bytes]] | None]
"""On every rank that saves. Rank 0 gets the small files of them all."""


class StockSave:
    """On every rank that the stock save runs on:

        with StockSave(state, ranks) as save:
            with save.capturing():
                model.save_pretrained(save.scratch)
            files = save.files(save.scratch, ranks.collect)

    A captured file leaves a token on the disk, so the stock code can still rename or delete it. With `copies_weights`,
    the weights may change as soon as they have been written.
    """

    def __init__(self, state: TrainingState, ranks: Ranks, engine: Any = None, copies_weights: bool = False) -> None:
        self._state, self._ranks, self._engine, self._copies_weights = state, ranks, engine, copies_weights
        self._captures: dict[bytes, list[Capture]] = {}  # by token
        self._dcp: dict[Path, Any] = {}
        self._directory = tempfile.TemporaryDirectory(prefix="async-ckpt-")
        self.scratch = Path(self._directory.name)

    def __enter__(self) -> "StockSave":
        return self

    def __exit__(self, *details: object) -> None:
        self._directory.cleanup()

    @contextmanager
    def capturing(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._ranks.rank == 0:  # the others write only small files, such as their RNG state
                stack.callback(wrap(torch, "save", self._torch_save))
                for module, name in internals.safetensors_writers():
                    stack.callback(wrap(module, name, self._save_safetensors))
            if self._engine is not None:
                stack.callback(wrap(self._engine, "save_checkpoint", self._save_engine))
                stack.enter_context(waiting_for_gathers())
            elif self._state.is_sharded:
                import torch.distributed.checkpoint as dcp

                stack.callback(wrap(dcp, "save", self._save_shards))
            yield

    def _is_inside(self, place: Any) -> bool:
        return isinstance(place, str | os.PathLike) and Path(place).is_relative_to(self.scratch)

    def add(self, path: Any, *captures: Capture) -> None:
        token = f"The tensors of this file are still in memory: {uuid.uuid4()}".encode()
        self._captures[token] = [self._with_own_weights(each) if self._copies_weights else each for each in captures]
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(token)

    def _with_own_weights(self, capture: Capture) -> Capture:
        buffers = (buffer for module in self._state.modules() for buffer in module.buffers())
        weights = Regions([*self._state.parameters(), *buffers])
        copies = [
            (storage.clone() if storage.device.type == "cpu" else storage.cpu()) if weights.covers(storage) else storage
            for storage in capture.storages
        ]
        spans = spans_in(capture.storages, [*addresses_of(self._state.trained()), *capture.trained])
        trained = [(copies[i].data_ptr() + start, copies[i].data_ptr() + end, kind) for i, (start, end, kind) in spans]
        return Capture(capture.layout, copies, trained)

    def _torch_save(self, original: Callable[..., None], obj: Any, f: Any, *options: Any, **keywords: Any) -> None:
        if self._is_inside(f) and not (options or keywords):
            self.add(f, Capture.of(obj))
        else:
            original(obj, f, *options, **keywords)

    def _save_safetensors(
        self, original: Callable[..., None], tensors: Any, filename: Any, metadata: Any = None
    ) -> None:
        if self._is_inside(filename):
            self.add(filename, Capture.safetensors(tensors, metadata))
        else:
            original(tensors, filename, metadata)

    def _save_engine(
        self,
        original: Callable[..., Any],
        save_dir: Any,
        tag: Any = None,
        client_state: Any = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> Any:
        more = {"client_state": client_state or {}, "exclude_frozen_parameters": exclude_frozen_parameters}
        if not self._is_inside(save_dir):
            return original(save_dir, tag, save_latest=save_latest, **more)
        state: Any = self._state
        own = state.collect(self._ranks, tag, save_latest, **more)
        for name, captures in own.files.items():
            self.add(Path(save_dir, own.shard.tag, name), *captures)
        beside = dict(own.shard.root_files) | ({LATEST: own.shard.tag.encode()} if save_latest else {})
        for name, data in beside.items() if self._ranks.rank == 0 else ():
            Path(save_dir, name).write_bytes(data)
        return True

    def _save_shards(self, original: Callable[..., Any], state_dict: Any, **keywords: Any) -> Any:
        from lightning_async_ckpt.sharded.dcp.format import plan, unsharded_keys

        folder, rank = getattr(keywords.get("storage_writer"), "path", None), self._ranks.rank
        if not (folder and self._is_inside(folder)):
            return original(state_dict, **keywords)
        first_ranks_keys = self._ranks.gather(None if rank else unsharded_keys(state_dict))[0]
        files, self._dcp[Path(folder)] = plan(state_dict, rank, (first_ranks_keys or ()) if rank else ())
        for name, captures in files.items():
            self.add(Path(folder, name), *captures)
        return None

    def files(self, folder: Path, collect: Collect) -> RankFiles | None:
        """What this rank stores of `folder`. Rank 0 stores all small files, so only shards need another uploader."""
        written = {path.relative_to(folder).as_posix(): path.read_bytes() for path in _files_in(folder)}
        own = {name: self._captures[data] for name, data in written.items() if data in self._captures}
        by_rank = collect({name: data for name, data in written.items() if name not in own})
        small = {name: data for files in reversed(by_rank or ()) for name, data in files.items() if name not in own}
        last = {name: small.pop(name) for name in _LAST if name in small}
        files: Mapping[str, list[Capture]] = own | {name: [Capture.bytes(data)] for name, data in small.items()}
        if self._state.is_sharded:
            dcp = {path.relative_to(folder).as_posix(): items for path, items in self._dcp.items()}
            return RankFiles.folder(files, self._ranks.rank, self._ranks.count, last, dcp or None)
        return None if self._ranks.rank else RankFiles.folder(files, last=last)


class SavedOnce:
    """Stands in for a tokenizer in continuous checkpoints. It takes longer to serialize than the rest of a save."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._files: dict[Path, bytes] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def save_pretrained(self, folder: str) -> None:
        if self._files is None:
            with tempfile.TemporaryDirectory(prefix="async-ckpt-") as own:
                self._tokenizer.save_pretrained(own)
                self._files = {path.relative_to(own): path.read_bytes() for path in _files_in(Path(own))}
        for name, data in self._files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(data)


def _files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())

"""Resume on another number of ranks, where `reshard` cannot, through DeepSpeed's universal checkpoints."""

import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt.distributed.nodes import node_scratch
from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.errors import CheckpointError
from lightning_async_ckpt.format.catalog import Checkpoint
from lightning_async_ckpt.format.styles import LIGHTNING_TAG
from lightning_async_ckpt.restore.files import download
from lightning_async_ckpt.storage import urls
from lightning_async_ckpt.storage.base import Store

from . import internals
from .weights import set_parameter

_MODEL_FILE = re.compile(r"(zero_pp_rank_(?P<rank>\d+)_)?mp_rank_(?P<part>\d+)_model_states\.pt")


@contextmanager
def converted(ranks: Ranks, store: Store, checkpoint: Checkpoint, concurrency: int) -> Iterator[str]:
    """On every rank. Yields a local folder that holds the checkpoint in universal form."""
    with node_scratch(ranks) as (root, is_maker):
        ranks.together(lambda: _convert(store, checkpoint, root, concurrency) if is_maker else None)
        yield str(root)


def load_untrained(engine: Any, root: str) -> None:
    """On every rank. DeepSpeed restores only what the optimizer has: no frozen parameter, and in 0.18 no buffer."""
    frozen = {name: parameter for name, parameter in engine.module.named_parameters() if not parameter.requires_grad}
    states = [torch.load(file, "cpu", weights_only=False, mmap=True) for file in _model_files(engine, root)]
    module = (states[0]["module"] if states else None) or {}
    for name, buffer in engine.module.named_buffers() if engine.mp_world_size == 1 else ():
        if name in module:
            buffer.data.copy_(module[name])
    shapes = (states[0].get("frozen_param_shapes") if states else None) or {}
    for name in list(frozen):
        if name in shapes:  # stage 3 gives each rank a slice, and pads the last
            slices = torch.cat([state["frozen_param_fragments"][name].reshape(-1) for state in states])
            set_parameter(frozen.pop(name), slices[: shapes[name].numel()].view(shapes[name]))
        elif name in module and module[name].numel():
            set_parameter(frozen.pop(name), module[name])
    if frozen and engine.global_rank == 0:
        log.warning(
            "%d frozen parameters, such as %s, are not in the converted checkpoint, and keep their present values.",
            *(len(frozen), next(iter(frozen))),
        )


def _model_files(engine: Any, root: str) -> list[Path]:
    """Of this rank's part of the model, in rank order. Empty if the model was cut into other parts."""
    parts: dict[int, dict[int, Path]] = defaultdict(dict)
    for file in Path(root, LIGHTNING_TAG).iterdir():
        if match := _MODEL_FILE.fullmatch(file.name):
            parts[int(match["part"])][int(match["rank"] or 0)] = file
    own = _MODEL_FILE.fullmatch(internals.own_files(engine, with_optimizer=False)[0])
    if own is None or len(parts) != engine.mp_world_size:
        return []
    return [file for _, file in sorted(parts[int(own["part"])].items())]


def _convert(store: Store, checkpoint: Checkpoint, root: Path, concurrency: int) -> None:
    assert checkpoint.folder
    source, target = root / "sharded", root / LIGHTNING_TAG
    for file in checkpoint.files:
        name = urls.relative(file.url, checkpoint.folder)
        if name.endswith(".pt") and urls.is_safe_name(name):
            download(store, file.url, os.path.join(source, name), concurrency)
    if (source / "zero").is_dir():
        source.rename(target)
    else:
        log.info("%s is from another number of ranks. Converting it in %s.", checkpoint.url, root)
        command = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", "--inject_missing_state"]
        command += ["--input_folder", str(source), "--output_folder", str(target)]
        command += ["--num_extract_workers", "2", "--num_merge_workers", "2"]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            raise CheckpointError(
                f"ds_to_universal could not convert {checkpoint.url} for this number of ranks. Resume with the number "
                f"that saved it. Its output ends:\n{result.stderr[-2000:]}"
            )
        shutil.rmtree(source)
    (root / "latest_universal").write_text(LIGHTNING_TAG)

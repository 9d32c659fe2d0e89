"""Resume on another number of ranks, where `reshard` cannot, through DeepSpeed's universal checkpoints."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from .._util.reporting import log
from ..errors import CheckpointError
from ..format.catalog import Checkpoint
from ..format.styles import LIGHTNING_TAG
from ..restore.files import download
from ..storage import urls
from ..storage.base import Store
from ..training.nodes import node_scratch
from ..training.ranks import Ranks


@contextmanager
def converted(ranks: Ranks, store: Store, checkpoint: Checkpoint, concurrency: int) -> Iterator[str]:
    """On every rank. Yields a local folder that holds the checkpoint in universal form."""
    with node_scratch(ranks) as (root, is_maker):
        ranks.together(lambda: _convert(store, checkpoint, root, concurrency) if is_maker else None)
        yield str(root)


def load_buffers(engine: Any, root: str) -> None:
    """DeepSpeed 0.18 takes only parameters from a universal checkpoint."""
    if engine.mp_world_size == 1:
        file = min(Path(root, LIGHTNING_TAG).glob("*mp_rank_00_model_states.pt"))
        saved = torch.load(file, "cpu", weights_only=False, mmap=True)["module"] or {}
        for name, buffer in engine.module.named_buffers():
            if name in saved:
                buffer.data.copy_(saved[name])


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

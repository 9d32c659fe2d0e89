"""`export`."""

import os
import tempfile
from argparse import Namespace
from dataclasses import replace
from typing import Any

import torch

from .._util.units import MIB, format_size
from ..core.saver import Saver
from ..deepspeed.consolidate import consolidate
from ..errors import CheckpointError
from ..format import catalog
from ..settings import Settings
from ..storage import urls
from ..uploader import direct, sources
from .output import Result, progress_bar
from .target import open_target

_STREAMING_BUDGET = 128 * MIB


def run(arguments: Namespace) -> Result:
    store, url = open_target(arguments.url)
    found = catalog.find_deepspeed(store, url, arguments.tag)
    with Saver(replace(Settings.read(), memory_budget=_STREAMING_BUDGET, on_error="raise", reuse=False)) as saver:
        output = saver.access.locate(arguments.output)
        if output == url or urls.is_inside(output, found.folder or url) or saver.store(output).children(output):
            raise CheckpointError(f"{output} is a folder, or inside the checkpoint. Name a file outside it.")
        is_safetensors = output.endswith(".safetensors")
        if is_safetensors:
            _require_safetensors()
        saver.check(urls.parent(output))
        with progress_bar("Reading weights", 0) as bar:
            weights, client_state = consolidate(store, found, getattr(torch, arguments.dtype), bar.update)
        if is_safetensors:
            _save_safetensors(saver, weights, output)
        else:
            step = found.stamp.step if found.stamp else None
            saver.save(client_state | {"state_dict": weights}, output, step=step)
            saver.wait(progress=True)
        written = saver.store(output).stat(output)
    size = written.size if written else 0
    data = {"url": output, "size": size, "tensors": len(weights), "dtype": arguments.dtype}
    return Result(data, f"Wrote {len(weights)} tensors to {output} ({format_size(size)}).")


def _require_safetensors() -> None:
    try:
        import safetensors.torch  # noqa: F401
    except ImportError:
        raise CheckpointError("This format needs the safetensors package: pip install safetensors.") from None


def _save_safetensors(saver: Saver, weights: dict[str, Any], url: str) -> None:
    from safetensors.torch import save_file

    if other := next((name for name, value in weights.items() if not isinstance(value, torch.Tensor)), None):
        raise CheckpointError(f"{other} is not a tensor, so safetensors cannot hold it. Export a .ckpt file.")
    first_names = {id(tensor): name for name, tensor in reversed(weights.items())}
    # The format has no tied tensors.
    untied = {name: tensor if first_names[id(tensor)] == name else tensor.clone() for name, tensor in weights.items()}
    with tempfile.TemporaryDirectory(prefix="async-ckpt-") as scratch:
        path = os.path.join(scratch, "weights")
        save_file(untied, path, metadata={"format": "pt"})
        store, content = saver.store(url), sources.on_disk("", path)
        with progress_bar("Writing", content.size) as bar:
            direct.send(store, store.check(urls.parent(url)), url, content, saver.settings, bar.update)

"""`export`."""

import pickle
import re
from argparse import Namespace
from dataclasses import replace

import torch

from .._util.units import MIB, format_size
from ..core.options import SaveOptions
from ..core.saver import Saver
from ..errors import CheckpointError
from ..export import weights as reading
from ..settings import Settings
from ..snapshot.capture import Capture, RankFiles
from ..storage import urls
from .output import Result, progress_bar
from .target import open_target

_STREAMING_BUDGET = 128 * MIB


def run(arguments: Namespace) -> Result:
    store, url = open_target(arguments.url)
    found = reading.find(store, url, arguments.tag)
    with Saver(replace(Settings.read(), memory_budget=_STREAMING_BUDGET, on_error="raise", reuse=False)) as saver:
        output = saver.access.locate(arguments.output)
        if (
            output in (url, found.url)
            or urls.is_inside(output, found.folder or found.url)
            or saver.store(output).children(output)
        ):
            raise CheckpointError(f"{output} is a folder, or inside the checkpoint. Name a file outside it.")
        is_safetensors = output.lower().endswith(".safetensors")
        saver.check(urls.parent(output))
        with progress_bar("Reading weights", 0) as bar:
            dtype = arguments.dtype and getattr(torch, arguments.dtype)
            wanted = reading.Wanted(
                dtype, arguments.key, arguments.strip_prefix, not is_safetensors, not arguments.allow_pickle, bar.update
            )
            try:
                weights, client_state = reading.read(store, found, wanted)
            except pickle.UnpicklingError as error:
                raise _refusal(found.url, error, arguments.allow_pickle) from None
        if is_safetensors:
            capture = Capture.safetensors(weights, {"format": "pt"})
        else:
            capture = Capture.of(client_state | {"state_dict": weights})
        saver.submit(RankFiles({"": [capture]}), output, SaveOptions(found.stamp.step if found.stamp else None))
        saver.wait(progress=True)
        written = saver.store(output).stat(output)
    size = written.size if written else 0
    floats = (
        value.dtype for value in weights.values() if isinstance(value, torch.Tensor) and value.is_floating_point()
    )
    data = {"url": output, "size": size, "tensors": len(weights), "dtype": str(next(floats, "")).removeprefix("torch.")}
    return Result(data, f"Wrote {len(weights)} tensors to {output} ({format_size(size)}).")


def _refusal(url: str, error: pickle.UnpicklingError, was_allowed: bool) -> CheckpointError:
    if was_allowed:
        return CheckpointError(f"Cannot unpickle {url}: {error}")
    named = re.search(r"GLOBAL ([\w.]+)", str(error))
    return CheckpointError(
        f"{url} holds more than weights and plain values{f' ({named[1]})' if named else ''}, and loading that could "
        "run code. None was run. If you trust the checkpoint, add --allow-pickle."
    )

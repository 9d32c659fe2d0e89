"""`export`."""

import os
import pickle
import re
from argparse import Namespace
from dataclasses import replace

import torch

from .._util.text import unquoted
from .._util.units import MIB, format_size
from ..core.options import SaveOptions
from ..core.saver import Saver
from ..errors import CheckpointError
from ..export import newest
from ..export import weights as reading
from ..export.folder import ModelFolder
from ..format.catalog import Checkpoint
from ..settings import Settings
from ..snapshot.capture import Capture, RankFiles
from ..storage import urls
from ..storage.base import Store
from .output import Result, progress_bar
from .target import open_target

_STREAMING_BUDGET = 128 * MIB


def run(arguments: Namespace) -> Result:
    store, url = open_target(arguments.url)
    settings = replace(Settings.read(), memory_budget=_STREAMING_BUDGET, on_error="raise", reuse=False)
    is_folder = unquoted(arguments.output).endswith("/") or os.path.basename(arguments.output) in (".", "..")
    with Saver(settings) as saver, progress_bar("Reading weights", 0) as bar:
        output, dtype = saver.access.locate(arguments.output), arguments.dtype and getattr(torch, arguments.dtype)
        wanted = reading.Wanted(dtype, arguments.key, arguments.strip_prefix, tick=bar.update)

        def export(found: Checkpoint) -> Result:
            if output == url or urls.is_within(output, found.url):
                raise CheckpointError(f"{output} is the checkpoint, or inside it. Name a place outside it.")
            if is_folder:
                return _to_folder(store, found, wanted, ModelFolder(saver.store(output), output, settings), output)
            return _to_file(store, found, replace(wanted, weights_only=not arguments.allow_pickle), saver, output)

        return newest.read(store, url, arguments.tag, export)


def _to_folder(store: Store, found: Checkpoint, wanted: reading.Wanted, folder: ModelFolder, output: str) -> Result:
    try:
        written = folder.write(store, found, wanted)
    except pickle.UnpicklingError as error:
        raise CheckpointError(f"Cannot read the weights of {found.url}: {error}") from None
    note = "" if written.has_config else " No Hugging Face config is stored with them, so there is no config.json."
    return _result(found, output, written.size, written.tensors, written.dtype, note)


def _to_file(store: Store, found: Checkpoint, wanted: reading.Wanted, saver: Saver, output: str) -> Result:
    if saver.store(output).children(output) or os.path.isdir(output):
        raise CheckpointError(f"{output} is a folder. Name a file, or add a slash to write the model's folder there.")
    is_safetensors, model = output.lower().endswith(".safetensors"), newest.model_of(store, found)
    saver.check(urls.parent(output))
    try:
        wanted = replace(wanted, with_extras=not is_safetensors, likely_key=model.key if model else None)
        weights, client_state = reading.read(store, found, wanted)
    except pickle.UnpicklingError as error:
        raise _refusal(found.url, error, not wanted.weights_only) from None
    if is_safetensors:
        capture = Capture.safetensors(weights, {"format": "pt"})
    else:
        capture = Capture.of(client_state | {"state_dict": weights})
    saver.submit(RankFiles({"": [capture]}), output, SaveOptions(found.stamp.step if found.stamp else None))
    saver.wait(progress=True)
    written = saver.store(output).stat(output)
    floats = (
        value.dtype for value in weights.values() if isinstance(value, torch.Tensor) and value.is_floating_point()
    )
    dtype = str(next(floats, "")).removeprefix("torch.")
    return _result(found, output, written.size if written else 0, len(weights), dtype)


def _result(found: Checkpoint, output: str, size: int, tensors: int, dtype: str, note: str = "") -> Result:
    data = {"url": output, "size": size, "tensors": tensors, "dtype": dtype, "checkpoint": found.url}
    return Result(data, f"Wrote {tensors} tensors of {found.url} to {output} ({format_size(size)}).{note}")


def _refusal(url: str, error: pickle.UnpicklingError, was_allowed: bool) -> CheckpointError:
    if was_allowed:
        return CheckpointError(f"Cannot unpickle {url}: {error}")
    named = re.search(r"GLOBAL ([\w.]+)", str(error))
    return CheckpointError(
        f"{url} holds more than weights and plain values{f' ({named[1]})' if named else ''}, and loading that could "
        "run code. None was run. If you trust the checkpoint, add --allow-pickle."
    )

"""Route `FSDPStrategy` and `ModelParallelStrategy`, which write to local paths themselves, through the plugin."""

import os
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from .. import catalog, ranks
from ..errors import NotFoundError
from ..patching import shadowed
from ..restore.files import download
from ..sharded.layout import DCP_EXTRAS
from ..storage import urls
from .deepspeed_strategy import saves_as_stock
from .formats import format_of, is_a
from .plugin import plugin_of

Original = Callable[..., Any]


def save_checkpoint(
    original: Original, strategy: Any, checkpoint: Any, filepath: Any, storage_options: Any = None
) -> None:
    io = plugin_of(strategy)
    if io is None or storage_options is not None or saves_as_stock(io, filepath):
        original(strategy, checkpoint, filepath, storage_options)
        return
    if format_of(strategy, consolidate=False) == "gathered":
        if strategy.is_global_zero:
            io.save_checkpoint(checkpoint, filepath)
        return
    from ..dcp import writer

    started, path = time.perf_counter(), strategy.broadcast(filepath)  # as stock: metrics in a name may differ by rank
    if io.fit is None:
        ranks.join_run(io.saver)
    state = {"model" if is_a(strategy, "FSDPStrategy") else "state_dict": checkpoint.pop("state_dict")}
    state |= {f"optimizer_{index}": value for index, value in enumerate(checkpoint.pop("optimizer_states", []))}
    io.submit(
        path,
        lambda ownership, step: writer.save(io.saver, state, checkpoint, path, ownership, step, started),
        checkpoint.get("global_step"),
    )


def load_checkpoint(original: Original, strategy: Any, path: Any, *rest: Any, **keywords: Any) -> Any:
    """Lightning's own loading runs on a local stand-in for the path."""
    io = plugin_of(strategy)
    if io is None:
        return original(strategy, path, *rest, **keywords)
    import torch.distributed.checkpoint as dcp

    from ..dcp.reader import StoreReader

    url = ranks.from_first(lambda: io.locate_for_loading(path))
    store, concurrency = io.saver.store(url), io.saver.settings.concurrency
    found = ranks.from_first(lambda: catalog.examine(store, url))
    if found is None:
        raise NotFoundError(f"Checkpoint file not found: {url}")
    found.require_whole()
    with ExitStack() as stack:
        stand_in = stack.enter_context(tempfile.TemporaryDirectory(prefix="async-ckpt-"))
        stack.enter_context(shadowed(strategy, broadcast=lambda value, src=0: value))
        if found.kind == "file":
            local = ranks.together(lambda: download(store, url, os.path.join(stand_in, "full.ckpt"), concurrency))
            return original(strategy, local, *rest, **keywords)
        # The copy inside the folder is the one that surely belongs to these shards.
        extras = urls.join(found.folder or url, DCP_EXTRAS)
        ranks.together(lambda: download(store, extras, os.path.join(stand_in, DCP_EXTRAS), concurrency, always=True))
        reader, load = StoreReader(store, found, concurrency), dcp.load
        stack.enter_context(
            shadowed(
                dcp,
                FileSystemReader=lambda path: reader,
                load=lambda state, checkpoint_id: load(state, storage_reader=reader),
            )
        )
        with reader.explained():
            return original(strategy, stand_in, *rest, **keywords)

"""Route `DeepSpeedStrategy`, which never calls a `CheckpointIO`, through the plugin."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from .. import catalog, ranks
from ..patching import shadowed
from ..reporting import log
from .plugin import AsyncS3CheckpointIO, plugin_of

if TYPE_CHECKING:
    from ..deepspeed.engine import AttachedEngine

Original = Callable[..., Any]


def engine_of(strategy: Any) -> "AttachedEngine":
    from ..deepspeed.engine import AttachedEngine

    io = plugin_of(strategy)
    assert io
    return AttachedEngine.of(strategy.deepspeed_engine, io.saver)


def saves_as_stock(io: AsyncS3CheckpointIO, path: Any) -> bool:
    """Under the toggle, a script's own local save blocks anyway, and its folder may not be shared between nodes."""
    return io.toggled and not io.overlaps(path) and ":/" not in str(path)


def save_checkpoint(
    original: Original, strategy: Any, checkpoint: Any, filepath: Any, storage_options: Any = None
) -> None:
    io = plugin_of(strategy)
    if io and io.consolidates:
        weights = engine_of(strategy).full_weights()
        if strategy.is_global_zero:
            kept = {key: value for key, value in checkpoint.items() if key != "optimizer_states"}
            io.save_checkpoint(kept | {"state_dict": weights}, filepath, storage_options)
    elif io is None or saves_as_stock(io, filepath):
        original(strategy, checkpoint, filepath, storage_options)
    else:
        engine = engine_of(strategy)
        if io.fit is None:
            ranks.join_run(io.saver)

        def save(path: Any, **keywords: Any) -> None:
            io.submit(path, engine.collect(path, **keywords), checkpoint.get("global_step"))

        with shadowed(strategy.deepspeed_engine, save_checkpoint=save):
            original(strategy, checkpoint, filepath, storage_options)


def load_checkpoint(original: Original, strategy: Any, path: Any, *rest: Any, **keywords: Any) -> Any:
    io = plugin_of(strategy)
    if io is None:
        return original(strategy, path, *rest, **keywords)
    url = ranks.together(lambda: io.locate_for_loading(path))
    if ranks.from_first(lambda: io.saver.store(url).stat(url) is not None):
        # Lightning passes no `weights_only` here, and loads DeepSpeed's own files without that restriction too.
        return ranks.together(lambda: io.load_checkpoint(url, weights_only=keywords.get("weights_only") or False))
    is_fitting = strategy.lightning_module.trainer.state.fn == "fit"
    if strategy.zero_stage_3 and not is_fitting:
        return _load_for_inference(io, strategy.lightning_module, url)
    with engine_of(strategy).restoring(url, None, is_fitting) as folder, shadowed(strategy, load_full_weights=False):
        return original(strategy, folder, *rest, **keywords)


def _load_for_inference(io: AsyncS3CheckpointIO, module: Any, url: str) -> Any:
    """ZeRO-3 keeps its weights in the optimizer's files, and an engine without an optimizer cannot read those."""
    from ..deepspeed.consolidate import consolidate

    store, weights = io.saver.store(url), {}

    def read() -> tuple[dict[str, Any], dict[str, Any]]:
        found = catalog.find_deepspeed(store, url, None)
        full, client_state = consolidate(store, found, torch.float32, lambda size: None)
        weights.update(full)
        return client_state, {name: full[name] for name, _ in module.named_buffers() if name in full}

    client_state, buffers = ranks.from_first(read)  # parameters reach the other ranks as they are partitioned
    return client_state | {"state_dict": weights or buffers}


def load_model_state_dict(original: Original, strategy: Any, checkpoint: Any, strict: bool = True) -> None:
    if plugin_of(strategy) is None:
        original(strategy, checkpoint, strict)
        return
    if "state_dict" not in checkpoint:  # sharded, and loaded by DeepSpeed already
        return
    from .hooks import restore_zero_state

    module, weights = strategy.lightning_module, checkpoint["state_dict"]
    if strategy.zero_stage_3:
        restore_zero_state(strategy, checkpoint, strict)
        for name, buffer in module.named_buffers():  # which that gives to rank 0 only
            if name in weights:
                buffer.copy_(weights[name])
    else:
        module.load_state_dict(weights, strict=strict)
    if module.trainer.state.fn == "fit":
        engine_of(strategy).adopt_module_weights()
        if strategy.is_global_zero:
            log.warning("A consolidated checkpoint has no optimizer state, so the optimizer starts afresh.")

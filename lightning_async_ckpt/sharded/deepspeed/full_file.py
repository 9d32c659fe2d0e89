"""`consolidate=True` for a plain engine: its tag's folder holds one file of full weights, and `latest` names it."""

from collections.abc import Mapping
from typing import Any

from lightning_async_ckpt.core.saver import Saver
from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.distributed.shared_reads import fetch_together
from lightning_async_ckpt.format import catalog, styles
from lightning_async_ckpt.format.manifest import Shard
from lightning_async_ckpt.restore import loader
from lightning_async_ckpt.snapshot.capture import Capture, RankFiles
from lightning_async_ckpt.storage import urls

from .format import DeepSpeedFormat

NAME = "consolidated_model_states.pt"
_COUNTERS = ("global_steps", "global_samples", "skipped_steps")


def collect(
    state: DeepSpeedFormat,
    engine: Any,
    ranks: Ranks,
    tag: Any,
    save_latest: bool,
    client_state: Mapping[str, Any],
    exclude_frozen_parameters: bool,
) -> RankFiles:
    """On every rank. The keys are those of DeepSpeed's own model file."""
    shard = Shard(ranks.rank, ranks.count, styles.DEEPSPEED.name, state.folder_for(tag), save_latest)
    weights = state.full_weights()
    if ranks.rank:
        return RankFiles({}, shard)
    for name, parameter in engine.module.named_parameters(remove_duplicate=False):
        if exclude_frozen_parameters and not parameter.requires_grad:
            weights.pop(name, None)
    scheduler = engine.lr_scheduler and engine.lr_scheduler.state_dict()
    content = {"module": weights, "lr_scheduler": scheduler} | {name: getattr(engine, name) for name in _COUNTERS}
    return RankFiles({NAME: [Capture.of(content | dict(client_state), state.frozen())]}, shard)


def read(saver: Saver, ranks: Ranks, url: str, tag: str | None) -> dict[str, Any] | None:
    """On every rank. None if that checkpoint is sharded."""
    sources = saver.sources(url)
    found = ranks.from_first(lambda: catalog.find_deepspeed(sources.store, url, tag))
    file, save_id = urls.join(found.folder or url, NAME), found.stamp.save_id if found.stamp else None
    if all(entry.url != file for entry in found.files):
        return None
    # Not `weights_only`, as DeepSpeed loads its files: the client state may be anything.
    if buffers := fetch_together(ranks, sources, file, range(ranks.count), save_id):
        return dict(buffers.unpickle(file, "cpu", False))
    return dict(ranks.together(lambda: loader.load(sources, file, "cpu", False, save_id)))


def restore(
    state: DeepSpeedFormat,
    engine: Any,
    content: dict[str, Any],
    load_module_strict: bool = True,
    load_optimizer_states: bool = True,
    load_lr_scheduler_states: bool = True,
    load_module_only: bool = False,
) -> dict[str, Any]:
    """On every rank, with the arguments of `engine.load_checkpoint`. Returns the client state."""
    state.load_full_weights(content.pop("module"), load_module_strict, load_optimizer_states and not load_module_only)
    scheduler, counters = content.pop("lr_scheduler"), {name: content.pop(name) for name in _COUNTERS}
    if not load_module_only:
        vars(engine).update(counters)
        if load_lr_scheduler_states and engine.lr_scheduler and scheduler:
            engine.lr_scheduler.load_state_dict(scheduler)
    return content

"""Mixed into a `DeepSpeedStrategy`."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from lightning_async_ckpt._util.patching import shadowed
from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.format import catalog

from ..checkpoint_io import PluginBase, plugin_of
from ..classes import Mixin, is_a
from .shared import intercept_engine_save, saves_as_stock

if TYPE_CHECKING:
    from lightning_async_ckpt.sharded.deepspeed.format import DeepSpeedFormat


class DeepSpeedMixin(Mixin):
    deepspeed_engine: Any
    lightning_module: Any
    config: Any
    root_device: torch.device
    is_global_zero: bool
    zero_stage_3: bool

    def training_state(self) -> "DeepSpeedFormat":
        from lightning_async_ckpt.sharded.deepspeed.format import DeepSpeedFormat
        from lightning_async_ckpt.sharded.deepspeed.internals import refuse_unsafe_config

        refuse_unsafe_config(self.config)
        io, callbacks = plugin_of(self), self.lightning_module.trainer.callbacks
        # Continuous checkpoints are shards whatever the setting, so the ranks must be ready to commit together.
        is_continuous = any(is_a(callback, "ContinuousCheckpoint") for callback in callbacks)
        only_consolidates = bool(io and io.options.consolidate) and not is_continuous
        return DeepSpeedFormat(lambda: self.deepspeed_engine, self.root_device, only_consolidates)

    def save_checkpoint(self, checkpoint: Any, filepath: Any, storage_options: Any = None) -> None:
        io = plugin_of(self)
        if io and io.options.consolidate:
            weights = self.training_state().full_weights()
            if self.is_global_zero:
                kept = {key: value for key, value in checkpoint.items() if key != "optimizer_states"}
                io.save_checkpoint(kept | {"state_dict": weights}, filepath, storage_options)
        elif io is None or saves_as_stock(io, filepath):
            self.stock.save_checkpoint(checkpoint, filepath, storage_options)
        else:
            save = partial(self.stock.save_checkpoint, checkpoint, filepath, storage_options)
            path, keywords = intercept_engine_save([self.deepspeed_engine], save)
            options = io.options_for(path, checkpoint)
            with io.training_run(Ranks.current(), self.training_state) as run:
                io.hand_over(run, self.training_state().collect(run.ranks, **keywords), path, options)

    def load_checkpoint(self, checkpoint_path: Any, *rest: Any, **keywords: Any) -> Any:
        io, ranks = plugin_of(self), Ranks.current()
        if io is None:
            return self.stock.load_checkpoint(checkpoint_path, *rest, **keywords)
        url = ranks.together(lambda: io.locate_for_loading(checkpoint_path))
        if ranks.from_first(lambda: io.saver.store(url).stat(url) is not None):
            # Lightning passes no `weights_only` here, and loads DeepSpeed's own files without that restriction too.
            weights_only = keywords.get("weights_only") or False
            with io.loading_together(ranks, url):
                return ranks.together(lambda: io.load_checkpoint(url, weights_only=weights_only))
        is_fitting = self.lightning_module.trainer.state.fn == "fit"
        if self.zero_stage_3 and not is_fitting:
            return _load_for_inference(io, ranks, self.lightning_module, url)
        restoring = self.training_state().restoring(io.saver, ranks, url, with_optimizer=is_fitting)
        with restoring as folder, shadowed(self, load_full_weights=False):
            return self.stock.load_checkpoint(folder, *rest, **keywords)

    def load_model_state_dict(self, checkpoint: Any, strict: bool = True) -> None:
        if plugin_of(self) is None:
            self.stock.load_model_state_dict(checkpoint, strict)
            return
        if "state_dict" not in checkpoint:  # sharded, and loaded by DeepSpeed already
            return
        module, weights = self.lightning_module, checkpoint["state_dict"]
        if self.zero_stage_3:
            self.stock._restore_zero_state(checkpoint, strict=strict)
            for name, buffer in module.named_buffers():  # which that gives to rank 0 only
                if name in weights:
                    buffer.copy_(weights[name])
        else:
            module.load_state_dict(weights, strict=strict)
        if module.trainer.state.fn == "fit":
            self.training_state().adopt_module_weights()


def _load_for_inference(io: PluginBase, ranks: Ranks, module: Any, url: str) -> Any:
    """ZeRO-3 keeps its weights in the optimizer's files, and an engine without an optimizer cannot read those."""
    from lightning_async_ckpt.sharded.deepspeed.consolidate import consolidate

    store, weights = io.saver.store(url), {}

    def read() -> tuple[dict[str, Any], dict[str, Any]]:
        found = catalog.find_deepspeed(store, url, None)
        full, client_state = consolidate(store, found, torch.float32, lambda size: None)
        weights.update(full)
        return client_state, {name: full[name] for name, _ in module.named_buffers() if name in full}

    client_state, buffers = ranks.from_first(read)  # parameters reach the other ranks as they are partitioned
    return client_state | {"state_dict": weights or buffers}

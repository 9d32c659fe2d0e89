"""Mixed into Fabric's strategies that write to local paths themselves. Lightning still decides what is saved."""

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch

from lightning_async_ckpt._util.patching import shadowed, wrap
from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.errors import CheckpointError
from lightning_async_ckpt.snapshot.capture import RankFiles

from ..checkpoint_io import PluginBase, plugin_of
from ..classes import Mixin, is_a
from ..strategies.shared import DcpMixin, intercept_engine_save, saves_as_stock

if TYPE_CHECKING:
    from lightning_async_ckpt.sharded.deepspeed.format import DeepSpeedFormat


class ShardingMixin(Mixin):
    root_device: torch.device
    is_global_zero: bool

    @property
    def saves_shards(self) -> bool:
        return True

    @property
    def _plugin(self) -> PluginBase:
        return plugin_of(self)  # type: ignore[return-value]

    def expected_size(self, of_local_tensors: int) -> int:
        return of_local_tensors * (1 if self.saves_shards else Ranks.current().count)

    def save_checkpoint(self, path: Any, state: Any, storage_options: Any = None, filter: Any = None) -> None:
        def save_to(place: Any) -> None:
            self.stock.save_checkpoint(place, state, storage_options, filter)

        if saves_as_stock(self._plugin, path):
            save_to(path)
        else:
            self._save(path, state, save_to)

    def _save(self, path: Any, state: Any, save_to: Callable[[Any], None]) -> None:
        raise NotImplementedError


class FabricDeepSpeedMixin(ShardingMixin):
    load_full_weights: bool
    zero_stage_3: bool

    def _format(self, engine: Any) -> "DeepSpeedFormat":
        from lightning_async_ckpt.sharded.deepspeed.format import DeepSpeedFormat
        from lightning_async_ckpt.sharded.deepspeed.internals import config_of, refuse_unsafe_config

        refuse_unsafe_config(config_of(engine))
        return DeepSpeedFormat(lambda: engine, self.root_device)

    def expected_size(self, of_local_tensors: int) -> int:
        engine = vars(self).get("_deepspeed_engine")
        return self._format(engine).expected_size() if engine else of_local_tensors

    def _save(self, path: Any, state: Any, save_to: Callable[[Any], None]) -> None:
        io, run, engines = self._plugin, self._plugin.fabric_run, _engines_in(state)
        path, keywords = intercept_engine_save(engines, lambda: save_to(path))
        assert run
        options = io.options_for(path, {"global_step": engines[0].global_steps} | state)
        sharded = self._format(engines[0])
        # A continuous checkpoint, which has a number, needs the optimizer's state whatever the setting.
        if options.number or not options.consolidate:
            io.hand_over(run, sharded.collect(run.ranks, **keywords), path, options)
            return
        weights = sharded.full_weights()
        if self.is_global_zero:
            content = keywords["client_state"] | {_key_of_engine(state): weights}
            io.hand_over(run, RankFiles.single(content, sharded.frozen()), path, options)

    def load_checkpoint(self, path: Any, state: Any = None, *rest: Any, **keywords: Any) -> Any:
        io, ranks = self._plugin, Ranks.current()
        url = ranks.together(lambda: io.locate_for_loading(path))
        engines = _engines_in(state) if isinstance(state, dict) else []
        is_file = ranks.from_first(lambda: io.saver.store(url).stat(url) is not None)
        if len(engines) != 1 or (is_file and self.load_full_weights and self.zero_stage_3):
            with io.loading_together(ranks, url):  # one file of full weights, or an error of Lightning's
                return self.stock.load_checkpoint(url, state, *rest, **keywords)
        with_optimizer = any(item is engines[0].optimizer or is_a(item, "Optimizer") for item in state.values())
        if is_file:
            return self._load_consolidated(url, state, with_optimizer, *rest, **keywords)
        restoring = self._format(engines[0]).restoring(io.saver, ranks, url, with_optimizer=with_optimizer)
        with restoring as folder, shadowed(self, load_full_weights=False):
            return self.stock.load_checkpoint(folder, state, *rest, **keywords)

    def _load_consolidated(
        self, url: str, state: dict[str, Any], with_optimizer: bool, strict: bool = True, **keywords: Any
    ) -> Any:
        io, ranks, key = self._plugin, Ranks.current(), _key_of_engine(state)
        with io.loading_together(ranks, url):
            content = ranks.together(lambda: io.load_checkpoint(url, **keywords))
        if key not in content:
            raise CheckpointError(f"{url} has no {key!r}. Give the model under one of its keys: {list(content)}.")
        (engine,) = _engines_in(state)
        self._format(engine).load_full_weights(content.pop(key), strict, with_optimizer)
        for name in [name for name in state if name in content and state[name] is not engine.optimizer]:
            if hasattr(state[name], "load_state_dict"):
                state[name].load_state_dict(content.pop(name))
            else:
                state[name] = content.pop(name)
        return content


def _key_of_engine(state: dict[str, Any]) -> str:
    return next(key for key, value in state.items() if _engines_in({key: value}))


def _engines_in(state: dict[str, Any]) -> list[Any]:
    modules = (module for value in state.values() if isinstance(value, torch.nn.Module) for module in value.modules())
    return [module for module in modules if is_a(module, "DeepSpeedEngine")]


class FabricDcpMixin(DcpMixin, ShardingMixin):
    def _save(self, path: Any, state: Any, save_to: Callable[[Any], None]) -> None:
        io, run = self._plugin, self._plugin.fabric_run
        assert run
        options = io.options_for(path, state)
        with self._keeping_own_path():
            shards, file = _intercept_dcp_save(save_to)
        if shards is not None:
            self._save_shards(io, run, path, options, shards, file)
        elif self.is_global_zero:
            io.save_checkpoint(file, path)


def _intercept_dcp_save(save_to: Callable[[str], None]) -> tuple[Any, Any]:
    """What it gives to `dcp.save`, and what to `torch.save`. Other threads' calls go through."""
    import torch.distributed.checkpoint as dcp

    given = {}
    with tempfile.TemporaryDirectory(prefix="async-ckpt-") as scratch, ExitStack() as stack:

        def take(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
            place = keywords.get("checkpoint_id", arguments[1] if len(arguments) > 1 else None)
            if not str(place).startswith(scratch):
                return original(*arguments, **keywords)
            given["checkpoint_id" in keywords] = arguments[0]
            return None

        for module in (dcp, torch):
            stack.callback(wrap(module, "save", take))
        save_to(os.path.join(scratch, "checkpoint"))
    return given.get(True), given.get(False)


STRATEGIES: dict[str, type[Mixin]] = {
    "DeepSpeedStrategy": FabricDeepSpeedMixin,
    "FSDPStrategy": FabricDcpMixin,
    "ModelParallelStrategy": FabricDcpMixin,
}

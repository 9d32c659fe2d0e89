"""Mixed into an `FSDPStrategy` or a `ModelParallelStrategy`, which write to local paths themselves."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Any

import torch

from lightning_async_ckpt._util.patching import shadowed
from lightning_async_ckpt.checkpointer.saving.run import TrainingRun
from lightning_async_ckpt.distributed.ranks import Ranks

from ..checkpoint_io import plugin_of, run_of
from ..classes import Mixin
from ..model_checkpoint.mixin import saving_changes_nothing
from .deepspeed import saves_as_stock

if TYPE_CHECKING:
    from lightning_async_ckpt.sharded.dcp.format import DcpFormat


class _DcpMixin(Mixin):
    model: Any
    lightning_module: Any
    optimizers: list[Any]
    root_device: torch.device
    is_global_zero: bool
    _model_key: str
    _copies_its_state: bool  # in `state_dict`, rather than giving views of it

    @abstractmethod
    def _saves_shards(self) -> bool: ...

    @abstractmethod
    def _state_on_device(self, optimizer: Any = None) -> Any:
        """Of the model or of an optimizer, as Lightning makes it, but without moving it to the CPU."""

    def training_state(self) -> "DcpFormat":
        from lightning_async_ckpt.sharded.dcp.format import DcpFormat

        # Where the state usually arrives on the CPU, the arena is pinned only once it has not.
        device = self.root_device if self._saves_shards() and not self._copies_its_state else None
        return DcpFormat(lambda: [self.lightning_module], lambda: self.optimizers, device, self._saves_shards())

    def _stays_on_device(self, run: TrainingRun) -> bool:
        """Lightning's move to the CPU blocks, and the snapshot would then copy the state again."""
        if not (self._saves_shards() and saving_changes_nothing(self.lightning_module.trainer)):
            return False
        return not self._copies_its_state or run.has_room_on(self.root_device)

    def _state(self, stock: Any, *optimizer: Any) -> Any:
        run: Any = run_of(self)
        if run is None:
            return stock(*optimizer)
        state = self._state_on_device(*optimizer) if self._stays_on_device(run) else stock(*optimizer)
        run.state.note_state_dict(state, self.root_device)
        return state

    def lightning_module_state_dict(self) -> Any:
        return self._state(self.stock.lightning_module_state_dict)

    def optimizer_state(self, optimizer: Any) -> Any:
        return self._state(self.stock.optimizer_state, optimizer)

    def save_checkpoint(self, checkpoint: Any, filepath: Any, storage_options: Any = None) -> None:
        io = plugin_of(self)
        if io is None or storage_options is not None or saves_as_stock(io, filepath):
            self.stock.save_checkpoint(checkpoint, filepath, storage_options)
            return
        if not self._saves_shards():
            if self.is_global_zero:
                io.save_checkpoint(checkpoint, filepath)
            return
        from lightning_async_ckpt.sharded.dcp.format import unsharded_keys

        options, state = io.options_for(filepath, checkpoint), {self._model_key: checkpoint.pop("state_dict")}
        state |= {f"optimizer_{index}": value for index, value in enumerate(checkpoint.pop("optimizer_states", []))}
        # Stock Lightning broadcasts the path too: metrics in a name may differ by rank.
        path, keys = self.stock.broadcast((filepath, unsharded_keys(state) if self.is_global_zero else None))
        with io.training_run(Ranks.current(), self.training_state) as run:
            io.hand_over(run, self.training_state().collect(run.ranks, state, checkpoint, keys), path, options)

    def load_checkpoint(self, checkpoint_path: Any, *rest: Any, **keywords: Any) -> Any:
        io, ranks = plugin_of(self), Ranks.current()
        if io is None:
            return self.stock.load_checkpoint(checkpoint_path, *rest, **keywords)
        url = ranks.from_first(lambda: io.locate_for_loading(checkpoint_path))
        # Each rank has a stand-in of its own.
        with (
            self.training_state().restoring(io.saver, ranks, url) as local,
            shadowed(self, broadcast=lambda value, src=0: value),
        ):
            return self.stock.load_checkpoint(local, *rest, **keywords)


class FsdpMixin(_DcpMixin):
    _model_key, _copies_its_state = "model", True

    def _saves_shards(self) -> bool:
        return bool(vars(self)["_state_dict_type"] == "sharded")

    def _state_on_device(self, optimizer: Any = None) -> Any:
        from torch.distributed import fsdp

        wrapper, kind = fsdp.FullyShardedDataParallel, fsdp.StateDictType.SHARDED_STATE_DICT
        configs = fsdp.ShardedStateDictConfig(False), fsdp.ShardedOptimStateDictConfig(False)
        with wrapper.state_dict_type(self.model, kind, *configs):
            return wrapper.optim_state_dict(self.model, optimizer) if optimizer else self.model.state_dict()


class ModelParallelMixin(_DcpMixin):
    _model_key, _copies_its_state = "state_dict", False

    def _saves_shards(self) -> bool:
        return bool(vars(self)["_save_distributed_checkpoint"])

    def _state_on_device(self, optimizer: Any = None) -> Any:
        from torch.distributed.checkpoint.state_dict import get_model_state_dict, get_optimizer_state_dict

        return get_optimizer_state_dict(self.model, optimizer) if optimizer else get_model_state_dict(self.model)

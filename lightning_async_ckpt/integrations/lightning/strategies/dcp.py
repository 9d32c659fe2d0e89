"""Mixed into an `FSDPStrategy` or a `ModelParallelStrategy`, which write to local paths themselves."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Any

from lightning_async_ckpt.checkpointer.saving.run import TrainingRun
from lightning_async_ckpt.distributed.ranks import Ranks

from ..checkpoint_io import plugin_of, run_of
from ..model_checkpoint.mixin import saving_changes_nothing
from .shared import DcpMixin, saves_as_stock

if TYPE_CHECKING:
    from lightning_async_ckpt.sharded.dcp.format import DcpFormat


class _TrainerDcpMixin(DcpMixin):
    model: Any
    lightning_module: Any
    optimizers: list[Any]
    _model_key: str
    _copies_its_state: bool  # in `state_dict`, rather than giving views of it

    @abstractmethod
    def _state_on_device(self, optimizer: Any = None) -> Any:
        """Of the model or of an optimizer, as Lightning makes it, but without moving it to the CPU."""

    def training_state(self) -> "DcpFormat":
        from lightning_async_ckpt.sharded.dcp.format import DcpFormat

        # Where the state usually arrives on the CPU, the arena is pinned only once it has not.
        device = self.root_device if self.saves_shards and not self._copies_its_state else None
        return DcpFormat(lambda: [self.lightning_module], lambda: self.optimizers, device, self.saves_shards)

    def _stays_on_device(self, run: TrainingRun) -> bool:
        """Lightning's move to the CPU blocks, and the snapshot would then copy the state again."""
        if not (self.saves_shards and saving_changes_nothing(self.lightning_module.trainer)):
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
        if not self.saves_shards:
            if self.is_global_zero:
                io.save_checkpoint(checkpoint, filepath)
            return
        options, state = io.options_for(filepath, checkpoint), {self._model_key: checkpoint.pop("state_dict")}
        state |= {f"optimizer_{index}": value for index, value in enumerate(checkpoint.pop("optimizer_states", []))}
        with io.training_run(Ranks.current(), self.training_state) as run:
            self._save_shards(io, run, filepath, options, state, checkpoint)

    def load_checkpoint(self, checkpoint_path: Any, *rest: Any, **keywords: Any) -> Any:  # type: ignore[override]
        """The Trainer and Fabric have different names for the path."""
        return super().load_checkpoint(checkpoint_path, *rest, **keywords)


class FsdpMixin(_TrainerDcpMixin):
    _model_key, _copies_its_state = "model", True

    def _state_on_device(self, optimizer: Any = None) -> Any:
        from torch.distributed import fsdp

        wrapper, kind = fsdp.FullyShardedDataParallel, fsdp.StateDictType.SHARDED_STATE_DICT
        configs = fsdp.ShardedStateDictConfig(False), fsdp.ShardedOptimStateDictConfig(False)
        with wrapper.state_dict_type(self.model, kind, *configs):
            return wrapper.optim_state_dict(self.model, optimizer) if optimizer else self.model.state_dict()


class ModelParallelMixin(_TrainerDcpMixin):
    _model_key, _copies_its_state = "state_dict", False

    def _state_on_device(self, optimizer: Any = None) -> Any:
        from torch.distributed.checkpoint.state_dict import get_model_state_dict, get_optimizer_state_dict

        return get_optimizer_state_dict(self.model, optimizer) if optimizer else get_model_state_dict(self.model)

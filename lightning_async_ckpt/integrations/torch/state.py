"""Collect and load a script's dictionary of state: one `torch.save` file, or a DCP folder if it has `DTensor`s."""

import os
from collections.abc import MutableMapping
from typing import Any

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

from lightning_async_ckpt.checkpointer.record.description import has_flat_shards
from lightning_async_ckpt.checkpointer.saving.state import TrainingState
from lightning_async_ckpt.core.saver import Saver
from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.distributed.shared_reads import fetch_together
from lightning_async_ckpt.errors import CheckpointError, SettingsError
from lightning_async_ckpt.format.styles import DCP_EXTRAS
from lightning_async_ckpt.snapshot.capture import RankFiles


def _is_distributed(value: Any) -> bool:
    tensors = value.parameters() if isinstance(value, torch.nn.Module) else [value]
    return any(isinstance(tensor, torch.Tensor) and hasattr(tensor, "to_local") for tensor in tensors)


def _unwrapped(value: Any) -> Any:
    """So that the file has the same keys on any number of ranks."""
    return value.module if isinstance(value, DistributedDataParallel | DataParallel) else value


def _value_of(thing: Any) -> Any:
    return _unwrapped(thing).state_dict() if hasattr(thing, "state_dict") else thing


class PlainState:
    """Every rank holds the same, and rank 0 saves it."""

    def __init__(self, state: MutableMapping[str, Any], weights_only: bool) -> None:
        self._state, self._weights_only = state, weights_only
        self._modules = [thing for thing in state.values() if isinstance(thing, torch.nn.Module)]
        self._optimizers = [thing for thing in state.values() if isinstance(thing, torch.optim.Optimizer)]
        self._device = next((p.device for module in self._modules for p in module.parameters()), None)
        self.trained = TrainingState(self._modules.copy, self._optimizers.copy, self._device)

    @staticmethod
    def of(state: Any, weights_only: bool) -> "PlainState":
        if not (isinstance(state, MutableMapping) and state and all(isinstance(key, str) for key in state)):
            raise SettingsError('state must be a dictionary with names as keys, such as {"model": model}.')
        if has_flat_shards(thing for thing in state.values() if isinstance(thing, torch.nn.Module)):
            raise SettingsError("Checkpointer does not serve FSDP 1. Use `fully_shard`, or Lightning's FSDPStrategy.")
        return (ShardedState if any(map(_is_distributed, state.values())) else PlainState)(state, weights_only)

    def collect(self, ranks: Ranks, extras: dict[str, Any]) -> RankFiles | None:
        """On every rank. None where this one stores nothing."""
        values = {key: _value_of(thing) for key, thing in self._state.items()}
        return None if ranks.rank else RankFiles.single(extras | values, self.trained.frozen())

    def load(self, saver: Saver, ranks: Ranks, url: str) -> dict[str, Any]:
        """On every rank. Returns what the checkpoint holds beside the state."""
        with saver.waiting_for(f"{url} to load"):
            buffers = fetch_together(ranks, saver.sources(url), url, range(ranks.count))
        read = buffers.unpickle if buffers else saver.load
        return self._put_back(url, list(self._state), ranks.together(lambda: read(url, "cpu", self._weights_only)))

    def _put_back(self, url: str, keys: list[str], stored: dict[str, Any]) -> dict[str, Any]:
        if missing := [key for key in keys if key not in stored]:
            raise CheckpointError(f"{url} has no {missing[0]!r}. Take that out of the state, or use another folder.")
        for key in keys:
            thing, value = self._state[key], stored.pop(key)
            if hasattr(thing, "state_dict"):
                _unwrapped(thing).load_state_dict(value)
            elif isinstance(thing, torch.Tensor) and isinstance(value, torch.Tensor) and thing.shape == value.shape:
                thing.detach().copy_(value)
            else:
                self._state[key] = value
        return stored


class ShardedState(PlainState):
    """Each rank saves its part of the modules, the optimizers and the `DTensor`s. The rest is rank 0's."""

    def __init__(self, state: MutableMapping[str, Any], weights_only: bool) -> None:
        from lightning_async_ckpt.sharded.dcp.format import DcpFormat  # whose imports take a second

        super().__init__(state, weights_only)
        self.trained = self._format = DcpFormat(self._modules.copy, self._optimizers.copy, self._device, True)
        self._sharded = [key for key, thing in state.items() if self._is_sharded(thing)]

    def _is_sharded(self, thing: Any) -> bool:
        return isinstance(thing, torch.nn.Module | torch.optim.Optimizer) or _is_distributed(thing)

    def _owner_of(self, optimizer: torch.optim.Optimizer) -> torch.nn.Module:
        stepped = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        for module in self._modules:
            if stepped <= set(module.parameters()):
                return module
        raise SettingsError("Each optimizer of sharded state needs one module in the state with all its parameters.")

    def _shards(self) -> dict[str, Any]:
        from torch.distributed.checkpoint import state_dict as dcp_state

        def shard(thing: Any) -> Any:
            if isinstance(thing, torch.optim.Optimizer):
                return dcp_state.get_optimizer_state_dict(self._owner_of(thing), thing)
            return dcp_state.get_model_state_dict(thing) if isinstance(thing, torch.nn.Module) else thing

        return {key: shard(self._state[key]) for key in self._sharded}

    def collect(self, ranks: Ranks, extras: dict[str, Any]) -> RankFiles:
        from lightning_async_ckpt.sharded.dcp.format import unsharded_keys

        unused = [key for key in self._sharded if getattr(self._state[key], "state", None) == {}]
        shards = self._shards()
        for key in unused:  # torch has just filled it by a step, which would count in Adam's bias correction
            self._state[key].state.clear()
            shards[key]["state"] = {}
        rest = {key: _value_of(thing) for key, thing in self._state.items() if key not in shards}
        first_ranks_keys = ranks.gather(None if ranks.rank else unsharded_keys(shards))[0]
        return self._format.collect(ranks, shards, extras | rest, first_ranks_keys or ())

    def load(self, saver: Saver, ranks: Ranks, url: str) -> dict[str, Any]:
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint import state_dict as dcp_state

        with saver.waiting_for(f"{url} to load"), self._format.restoring(saver, ranks, url) as folder:
            if not os.path.isdir(folder):
                raise CheckpointError(f"{url} is one file, and this state is sharded. Load it before `fully_shard`.")
            dcp.load(shards := self._shards(), checkpoint_id=folder)
            for key, value in shards.items():
                if isinstance(thing := self._state[key], torch.optim.Optimizer):
                    dcp_state.set_optimizer_state_dict(self._owner_of(thing), thing, optim_state_dict=value)
                elif isinstance(thing, torch.nn.Module):
                    dcp_state.set_model_state_dict(thing, value)
            stored = torch.load(os.path.join(folder, DCP_EXTRAS), "cpu", weights_only=self._weights_only)
        return self._put_back(url, [key for key in self._state if key not in shards], stored)

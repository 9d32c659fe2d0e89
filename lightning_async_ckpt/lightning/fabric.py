"""Mixed into a Fabric that has the plugin. Its saves are waited for by `load`, at the end of `launch`, and at exit."""

import warnings
import weakref
from typing import Any

import torch

from .._util.patching import shadowed
from ..core.ticket import Ticket
from ..training.fence import Guard
from ..training.loop import ContinuousBatches
from ..training.ranks import Ranks
from ..training.run import TrainingRun
from ..training.state import TrainingState
from .checkpoint_io import PluginBase, plugin_of
from .classes import Mixin, is_a, mixed_class


class _FabricState(TrainingState):
    """What has been through `setup`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(lambda: self._alive(torch.nn.Module), lambda: self._alive(torch.optim.Optimizer), device)
        self.things: list[weakref.ref[Any]] = []
        self.steps = 0

    def _alive(self, kind: type) -> list[Any]:
        return [thing for reference in self.things if isinstance(thing := reference(), kind)]

    def watch(self, guard: Guard) -> None:
        """A script's own loop may change any tensor at any time, so nothing is deferred."""


def _blank(kind: type) -> Any:
    return object.__new__(mixed_class(kind, FabricMixin))


class FabricMixin(Mixin):
    strategy: Any
    device: torch.device
    world_size: int
    is_global_zero: bool

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, *super().__reduce_ex__(protocol)[1:]  # a spawned process has no other chance to attach

    @property
    def _plugin(self) -> PluginBase:
        return plugin_of(self)  # type: ignore[return-value]

    def _run(self) -> TrainingRun:
        io = self._plugin
        if io.fabric_run is None:
            io.fabric_run = TrainingRun(io.saver, Ranks.current(self.world_size), _FabricState(self.device))
        return io.fabric_run

    def _note(self, result: Any) -> Any:
        run: Any = self._run()
        run.state.things += map(weakref.ref, result if isinstance(result, tuple) else [result])
        if not is_a(self.strategy, "DeepSpeedStrategy"):
            run.start(run.state.steps)
        return result

    def setup(self, *arguments: Any, **keywords: Any) -> Any:
        return self._note(self.stock.setup(*arguments, **keywords))

    def setup_module(self, *arguments: Any, **keywords: Any) -> Any:
        return self._note(self.stock.setup_module(*arguments, **keywords))

    def setup_optimizers(self, *arguments: Any, **keywords: Any) -> Any:
        return self._note(self.stock.setup_optimizers(*arguments, **keywords))

    def backward(self, *arguments: Any, **keywords: Any) -> None:
        self.stock.backward(*arguments, **keywords)
        run: Any = self._run()
        run.state.steps += any(optimizer.state for optimizer in run.state.optimizers())
        run.step(run.state.steps)

    def save(self, *arguments: Any, **keywords: Any) -> None:
        ranks = self._run().ranks
        # In place of Fabric's barrier, which would time out behind a slow save.
        barrier = {"barrier": lambda name=None: ranks.barrier()} if ranks.count > 1 else {}
        with self._plugin.saving(overlap=True, barrier_follows=True) as tickets, shadowed(self, **barrier):
            self.stock.save(*arguments, **keywords)
        if self.is_global_zero and not tickets:
            warnings.warn(
                f"Fabric's {type(self.strategy).__name__} saves without AsyncS3CheckpointIO, so the save blocked and "
                "went to a local path. Use the Trainer, or lightning_async_ckpt.deepspeed.attach on the engine.",
                stacklevel=2,
            )

    def load(self, path: Any, *arguments: Any, **keywords: Any) -> Any:
        self._run().drain()  # only rank 0 knows what is still uploading
        with self._plugin.loading_together(self._run().ranks, path):
            return self.stock.load(path, *arguments, **keywords)

    def _continuous(self, state: dict[str, Any], loader: Any, **keywords: Any) -> ContinuousBatches:
        run, io = self._run(), self._plugin

        def save(url: str, extras: dict[str, Any], options: dict[str, Any]) -> Ticket | None:
            with io.saving(**options) as tickets:
                self.save(url, extras | state)
            return tickets[-1] if tickets else None

        def load(url: str) -> Any:
            # Ahead of Fabric's barrier, so that all ranks fall back if one cannot read it.
            checkpoint = run.ranks.together(lambda: io.load_checkpoint(url))
            with shadowed(io, load_checkpoint=lambda *_, **__: checkpoint):
                return self.load(url, state)

        # Fabric's wrapper only sets the epoch and moves each batch, and would hide the sampler.
        inner, moves = getattr(loader, "_dataloader", loader), getattr(loader, "_device", None) is not None
        prepare = self.stock.to_device if moves else lambda batch: batch
        return ContinuousBatches(run, inner, save=save, load=load, prepare=prepare, **keywords)

    def _wrap_with_setup(self, to_run: Any, *arguments: Any, **keywords: Any) -> Any:
        self._plugin.fabric_run = None  # one from before the launch knows nothing of the ranks
        with self._plugin.saver:  # a spawned process runs no exit handlers
            return self.stock._wrap_with_setup(to_run, *arguments, **keywords)

"""Mixed into a Fabric that has the plugin. Its saves are waited for by `load`, at the end of `launch`, and at exit."""

import os
import weakref
from typing import Any

import torch

from lightning_async_ckpt._util.patching import shadowed
from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt.checkpointer.batches import ContinuousBatches
from lightning_async_ckpt.checkpointer.loop import LoopCheckpointer
from lightning_async_ckpt.checkpointer.policies.policy import Policy
from lightning_async_ckpt.checkpointer.saving.fence import Guard
from lightning_async_ckpt.checkpointer.saving.run import TrainingRun
from lightning_async_ckpt.checkpointer.saving.state import TrainingState
from lightning_async_ckpt.checkpointer.subject import Extras
from lightning_async_ckpt.core.ticket import Ticket
from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.errors import redact
from lightning_async_ckpt.integrations.ray.worker import new_notice, series_at
from lightning_async_ckpt.storage import urls

from ..checkpoint_io import PluginBase, plugin_of
from ..classes import Mixin, is_a, mix_in, mixed_class
from ..logs.run_logs import RunLogs
from ..redirect import stable_name
from ..reports import HOOKS, log_figures
from .strategies import STRATEGIES, ShardingMixin

_LOG_EVERY = 50  # backward passes


class _FabricState(TrainingState):
    """What has been through `setup`."""

    def __init__(self, device: torch.device, strategy: Any) -> None:
        super().__init__(lambda: self._alive(torch.nn.Module), lambda: self._alive(torch.optim.Optimizer), device)
        self._sharding = strategy if isinstance(strategy, ShardingMixin) else None
        self.is_sharded = bool(self._sharding and self._sharding.saves_shards)
        self.things: list[weakref.ref[Any]] = []
        self.steps = self.backward_passes = 0
        self.loops: weakref.WeakSet[LoopCheckpointer] = weakref.WeakSet()

    def _alive(self, kind: type) -> list[Any]:
        return [thing for reference in self.things if isinstance(thing := reference(), kind)]

    def expected_size(self) -> int:
        return self._sharding.expected_size(super().expected_size()) if self._sharding else super().expected_size()

    def watch(self, guard: Guard) -> None:
        """A script's own loop may change any tensor at any time, so nothing is deferred."""


class _FabricCheckpointer(LoopCheckpointer):
    def __init__(self, loggers: list[Any], *parts: Any) -> None:
        super().__init__(*parts)
        self._logs = RunLogs(loggers, self.attempt, self.run.ranks)

    def set_up(self) -> None:
        super().set_up()
        try:
            self._logs.open()
        except BaseException:
            self.let_go()
            raise

    def begin(self, step: int) -> None:
        super().begin(step)
        self._logs.go_back((self.position.loaded or {}).get("logs"), step)

    def _extras(self) -> Extras:
        with shadowed(self, left_at=(self.left_at or self.mark()) | {"logs": self._logs.ends()}):
            return super()._extras()


def _blank(kind: type) -> Any:
    return object.__new__(mixed_class(kind, FabricMixin))


class FabricMixin(Mixin):
    strategy: Any
    device: torch.device
    world_size: int
    is_global_zero: bool
    loggers: list[Any]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, *super().__reduce_ex__(protocol)[1:]  # a spawned process has no other chance to attach

    @property
    def _plugin(self) -> PluginBase:
        return plugin_of(self)  # type: ignore[return-value]

    def _run(self) -> TrainingRun:
        io = self._plugin
        for name, mixin in STRATEGIES.items():
            if is_a(self.strategy, name):
                mix_in(self.strategy, mixin)
        if io.fabric_run is None:
            state = _FabricState(self.device, self.strategy)
            io.fabric_run = TrainingRun(io.saver, Ranks.current(self.world_size), state)
            report = weakref.WeakMethod(self._report)
            io.saver.operations.hooks["adapter"] = lambda ticket: (method := report()) and method(ticket)
        return io.fabric_run

    def _report(self, ticket: Ticket) -> None:
        if self.is_global_zero:
            log_figures(self._plugin.saver, self.loggers, ticket.step, self._running_loops(), ticket)
        self.stock.call(HOOKS[ticket.state], fabric=self, ticket=ticket)

    def _running_loops(self) -> list[LoopCheckpointer]:
        run: Any = self._plugin.fabric_run
        return [loop for loop in run.state.loops if loop.watch.is_running] if run else []

    def _note(self, result: Any) -> Any:
        run: Any = self._run()
        run.state.things += map(weakref.ref, result if isinstance(result, tuple) else [result])
        if (url := run.saver.settings.url) and self._plugin.toggled:
            run.prepare(run.saver.access.locate(url))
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
        run.state.steps += any(getattr(optimizer, "state", None) for optimizer in run.state.optimizers())
        run.step(run.state.steps)
        run.state.backward_passes += 1
        if run.state.backward_passes % _LOG_EVERY == 0 and self.is_global_zero:
            loops = self._running_loops()
            log_figures(run.saver, self.loggers, loops[0].step + 1 if loops else run.state.backward_passes, loops)

    def _copy_of(self, path: Any) -> str | None:
        """Where a URL in the variable keeps a local checkpoint too. The script still finds its own."""
        io = self._plugin
        local, url = io.saver.access.locate(path), io.saver.settings.url
        if not (io.toggled and url) or urls.scheme(local) or urls.is_within(local, url := io.saver.access.locate(url)):
            return None
        return urls.join(url, stable_name(local).removeprefix("./"))

    def save(self, path: Any, *arguments: Any, **keywords: Any) -> None:
        io, ranks = self._plugin, self._run().ranks
        # In place of Fabric's barrier, which would time out behind a slow save.
        barrier = {"barrier": lambda name=None: ranks.barrier()} if ranks.count > 1 else {}
        for place in filter(None, (path, self._copy_of(path))):
            # A script that does not know of us may open its own local file next.
            overlap = not io.toggled or bool(urls.scheme(io.saver.access.locate(place)))
            with io.saving(overlap=overlap, barrier_follows=True), shadowed(self, **barrier):
                self.stock.save(place, *arguments, **keywords)

    def _load(self, stock: Any, path: Any, *arguments: Any, **keywords: Any) -> Any:
        run = self._run()
        run.drain()  # only rank 0 knows what is still uploading
        run.verify_tiers()
        if (copy := self._copy_of(path)) and run.ranks.any(not os.path.exists(path)):
            log.info("%s", redact(f"{path} is missing, so it is loaded from {copy}."))
            path = copy
        if isinstance(self.strategy, ShardingMixin) or run.is_resuming:  # a resume has fetched a single file already
            with run.saver.waiting_for(f"{path} to load"):
                return stock(path, *arguments, **keywords)
        with self._plugin.loading_together(run.ranks, path):
            return stock(path, *arguments, **keywords)

    def load(self, path: Any, *arguments: Any, **keywords: Any) -> Any:
        return self._load(self.stock.load, path, *arguments, **keywords)

    def load_raw(self, path: Any, *arguments: Any, **keywords: Any) -> Any:
        return self._load(self.stock.load_raw, path, *arguments, **keywords)

    def _continuous(
        self, state: dict[str, Any], loader: Any, place: Any, policy: Policy, start: Any, **limits: Any
    ) -> ContinuousBatches:
        run, io = self._run(), self._plugin

        def save(url: str, extras: dict[str, Any], options: dict[str, Any]) -> Ticket | None:
            with io.saving(**options) as tickets:
                self.save(url, extras | state)
            return tickets[-1] if tickets else None

        def load(url: str) -> Any:
            if isinstance(self.strategy, ShardingMixin):  # which makes its ranks agree by itself
                return self.load(url, state)
            # Ahead of Fabric's barrier, so that all ranks fall back if one cannot read it.
            with io.loading_together(run.ranks, url):
                checkpoint = run.ranks.together(lambda: io.load_checkpoint(url))
            with shadowed(io, load_checkpoint=lambda *_, **__: checkpoint):
                return self.load(url, state)

        # Fabric's wrapper only sets the epoch and moves each batch, and would hide the sampler.
        inner, moves = getattr(loader, "_dataloader", loader), getattr(loader, "_device", None) is not None
        prepare = self.stock.to_device if moves else lambda batch: batch
        series = series_at(run, place, "continuous")
        checkpointer = _FabricCheckpointer(self.loggers, run, save, load, series, policy, new_notice(), state, start)
        run.state.loops.add(checkpointer)  # type: ignore[attr-defined]
        return ContinuousBatches(checkpointer, inner, prepare=prepare, **limits)

    def _wrap_with_setup(self, to_run: Any, *arguments: Any, **keywords: Any) -> Any:
        self._plugin.fabric_run = None  # one from before the launch knows nothing of the ranks
        with self._plugin.saver:  # a spawned process runs no exit handlers
            return self.stock._wrap_with_setup(to_run, *arguments, **keywords)

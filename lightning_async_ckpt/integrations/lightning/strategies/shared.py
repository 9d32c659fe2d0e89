"""What the Trainer's and Fabric's versions of a strategy have in common."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch

from lightning_async_ckpt._util.patching import shadowed
from lightning_async_ckpt.checkpointer.saving.run import TrainingRun
from lightning_async_ckpt.core.options import SaveOptions
from lightning_async_ckpt.distributed.ranks import Ranks

from ..checkpoint_io import PluginBase, plugin_of
from ..classes import Mixin


def saves_as_stock(io: PluginBase, path: Any) -> bool:
    """Under the variable, a local save that blocks anyway. Its folder may not be shared between nodes."""
    return io.toggled and not io.overlaps(path) and ":/" not in str(path) and not io.options.author


def intercept_engine_save(engines: list[Any], save: Callable[[], None]) -> tuple[Any, dict[str, Any]]:
    """The path and the keywords that Lightning's `save` gives to `engine.save_checkpoint`, which does not run."""
    calls = []
    with ExitStack() as stack:
        for engine in engines:
            stack.enter_context(shadowed(engine, save_checkpoint=lambda path, **more: calls.append((path, more))))
        save()
    (call,) = calls
    return call


class DcpMixin(Mixin):
    """For `FSDPStrategy` and `ModelParallelStrategy`."""

    root_device: torch.device
    is_global_zero: bool

    @property
    def saves_shards(self) -> bool:
        return bool(vars(self).get("_save_distributed_checkpoint") or vars(self).get("_state_dict_type") == "sharded")

    def _keeping_own_path(self) -> AbstractContextManager[None]:
        """Lightning broadcasts the path, but each rank's stand-in has another."""
        return shadowed(self, broadcast=lambda value, src=0: value)

    def _save_shards(
        self, io: PluginBase, run: TrainingRun, path: Any, options: SaveOptions, shards: Any, extras: Any
    ) -> None:
        from lightning_async_ckpt.sharded.dcp.format import DcpFormat, unsharded_keys

        # Stock Lightning broadcasts the path too: metrics in a name may differ by rank.
        path, keys = self.stock.broadcast((path, unsharded_keys(shards) if self.is_global_zero else None))
        io.hand_over(run, DcpFormat(list, list, None, True).collect(run.ranks, shards, extras, keys), path, options)

    def load_checkpoint(self, path: Any, *rest: Any, **keywords: Any) -> Any:
        from lightning_async_ckpt.sharded.dcp.format import DcpFormat

        io, ranks = plugin_of(self), Ranks.current()
        if io is None:
            return self.stock.load_checkpoint(path, *rest, **keywords)
        url = ranks.from_first(lambda: io.locate_for_loading(path))
        with DcpFormat(list, list, None, False).restoring(io.saver, ranks, url) as stand_in, self._keeping_own_path():
            return self.stock.load_checkpoint(stand_in, *rest, **keywords)

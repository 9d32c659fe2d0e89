"""Mixed into the checkpoint connector of a Trainer that has the plugin."""

from collections.abc import Iterator
from typing import Any

from lightning.fabric.plugins.environments import SLURMEnvironment

from lightning_async_ckpt._util.patching import shadowed
from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.errors import CorruptCheckpointError
from lightning_async_ckpt.recovery.fallback import load_first_whole

from ..checkpoint_io import PluginBase, plugin_of
from ..classes import Mixin, is_a
from ..model_checkpoint import last
from .checkpointer import progress_of


class Search(str):
    """Stands for a `ckpt_path` until the ranks can agree on one, and the callbacks know their folders.

    It is "last" if the script has asked for that, and empty if only a callback has.
    """

    def candidates(self, io: PluginBase, trainer: Any) -> Iterator[str]:
        """On rank 0. What to try, in order."""
        for callback in _resuming_callbacks(trainer):
            if own := list(callback.newest_checkpoints(trainer)):
                yield from own
                return
        if self or _has_on_exception(trainer):
            yield from last.candidates(io.saver, trainer, is_asked_for=bool(self))


def _resuming_callbacks(trainer: Any) -> list[Any]:
    return [callback for callback in trainer.callbacks if hasattr(callback, "newest_checkpoints")]


def _has_on_exception(trainer: Any) -> bool:
    """Stock Lightning takes this callback as a request to resume."""
    return any(is_a(callback, "OnExceptionCheckpoint") for callback in trainer.callbacks)


class ResumeMixin(Mixin):
    trainer: Any
    _loaded_checkpoint: dict[str, Any]
    _hpc_resume_path: str | None
    _is_searching = False

    def _parse_ckpt_path(self, state_fn: Any, ckpt_path: Any, *arguments: Any, **keywords: Any) -> Any:
        trainer = self.trainer
        if plugin_of(trainer):
            if ckpt_path == "last":
                return Search("last")
            if ckpt_path is None and state_fn == "fit":
                is_requeued = SLURMEnvironment.detect() and self._hpc_resume_path
                if _resuming_callbacks(trainer) or (_has_on_exception(trainer) and not is_requeued):
                    return Search("")
        return self.stock._parse_ckpt_path(state_fn, ckpt_path, *arguments, **keywords)

    def _restore_modules_and_callbacks(self, checkpoint_path: Any = None, *arguments: Any, **keywords: Any) -> None:
        io, trainer = plugin_of(self.trainer), self.trainer
        if io and io.fit and checkpoint_path and not io.checkpointer:
            io.fit.verify_tiers()
        if io and (isinstance(checkpoint_path, Search) or io.checkpointer):
            self._restore_first_whole(io, checkpoint_path, *arguments, **keywords)
        else:
            self.stock._restore_modules_and_callbacks(checkpoint_path, *arguments, **keywords)
        for callback in trainer.checkpoint_callbacks if io and io.fit and trainer.ckpt_path else ():
            if getattr(callback, "save_last", None) == "link" and not callback.last_model_path:
                self._adopt_link(callback)

    def restore_model(self) -> None:
        if progress := progress_of(self.trainer):
            progress.before_weights(self._loaded_checkpoint)
        self.stock.restore_model()

    def _adopt_link(self, callback: Any) -> None:
        io, ranks = plugin_of(self.trainer), Ranks.current(self.trainer.world_size)
        assert io
        resumed = io.redirected(self.trainer.ckpt_path)
        if ranks.from_first(lambda: last.adopt_link(io.saver, callback, resumed)):
            callback.last_model_path = callback.format_checkpoint_name({}, callback.CHECKPOINT_NAME_LAST)

    def _restore_first_whole(self, io: PluginBase, path: Any, *arguments: Any, **keywords: Any) -> None:
        def restore(url: Any) -> bool:
            with shadowed(self, _is_searching=url != start):
                self.stock._restore_modules_and_callbacks(url, *arguments, **keywords)
            return True

        trainer, run, start = self.trainer, io.fit, None if isinstance(path, Search) else path
        candidates = path.candidates(io, trainer) if isinstance(path, Search) else iter(())
        for other in io.checkpointers[1:]:
            other.attempt.start_over()
        if io.checkpointer:
            is_restored = io.checkpointer.resume(restore, start, candidates)
        else:
            ranks = Ranks.current(trainer.world_size)
            is_restored = load_first_whole(io.saver, ranks, candidates, restore, run.tiers if run else None)
        if not is_restored:
            restore(None)

    def resume_start(self, checkpoint_path: Any = None, *arguments: Any, **keywords: Any) -> None:
        io = plugin_of(self.trainer)
        if not (io and checkpoint_path):
            self.stock.resume_start(checkpoint_path, *arguments, **keywords)
            return
        if io.fit:
            io.fit.drain()  # another rank may still be uploading it
        if hasattr(self.trainer.strategy, "training_state"):  # which makes its ranks agree by itself
            with io.saver.waiting_for(f"{checkpoint_path} to load"):
                self.stock.resume_start(checkpoint_path, *arguments, **keywords)
        else:
            ranks = Ranks.current(self.trainer.world_size)
            with io.loading_together(ranks, checkpoint_path):
                ranks.together(lambda: self.stock.resume_start(checkpoint_path, *arguments, **keywords))
        if self._is_searching and io.fit and "lr_schedulers" not in self._loaded_checkpoint:
            raise CorruptCheckpointError(f"{checkpoint_path} holds only weights, so training cannot continue from it.")

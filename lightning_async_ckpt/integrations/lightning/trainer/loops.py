"""Mixed into the training loops of a Trainer that has the plugin: the points that callbacks have no hook for.

Lightning's own restart logic skips or repeats some of what follows a checkpoint. So a resume with a position turns it
off, enters the epoch again, and goes on from the very point at which the checkpoint was saved.
"""

from contextlib import nullcontext
from typing import Any

from lightning_async_ckpt._util.patching import shadowed

from ..checkpoint_io import checkpointers_of, plugin_of
from ..classes import Mixin
from . import hook_calls
from .checkpointer import TrainerCheckpointer, progress_of
from .signals import checks_for_sigterm, stop_if_any_rank_has_heard
from .state.progress import BATCH_END, EPOCH_END, Progress


class FitLoopMixin(Mixin):
    trainer: Any
    _combined_loader: Any

    @property
    def done(self) -> bool:
        """A run that has reached its limit may still owe a validation, and the end of its epoch."""
        progress = progress_of(self.trainer)
        return not (progress and progress.is_resuming_in_epoch) and bool(self.stock.done)

    def run(self) -> None:
        if progress := progress_of(self.trainer):
            progress.before_loops()
        self.stock.run()
        if progress and progress.position.loaded:
            self._end_finished_run(progress)

    def _end_finished_run(self, progress: Progress) -> None:
        """Its last checkpoint is from before `on_train_end`, where averaged weights take the place of trained ones."""
        for checkpointer in checkpointers_of(self.trainer):
            checkpointer.train_nothing()
        progress.restore(with_data=False)
        bars = filter(None, [self.trainer.progress_bar_callback])  # which has not been opened
        with hook_calls.silenced(bars, "on_train_end"), hook_calls.forgiving(self.trainer, "on_train_end"):
            self.stock.on_run_end()

    def setup_data(self) -> None:
        if progress := progress_of(self.trainer):
            if "setups" in (progress.position.loaded or ()) and self._combined_loader is not None:
                return  # a reload that is due waits for the RNG state
            progress.training_setup.before_setup()
        self.stock.setup_data()

    def _load_combined_loader_states(self) -> None:
        """The last call before Lightning makes the first iterator of new loaders."""
        self.stock._load_combined_loader_states()
        if progress := progress_of(self.trainer):
            progress.batches.before_iterator(is_first=True)

    def on_advance_start(self) -> None:
        trainer, progress = self.trainer, progress_of(self.trainer)
        if progress and progress.is_resuming_in_epoch:
            with shadowed(self, _restart_stage="restarted_mid_epoch"):  # which calls no hook
                self.stock.on_advance_start()
            if bar := trainer.progress_bar_callback:
                bar.on_train_epoch_start(trainer, trainer.lightning_module)
        elif progress:
            if progress.position.loaded:
                progress.restore()
            self.stock.on_advance_start()
            progress.attributes.after_hooks()
        elif (io := plugin_of(trainer)) and isinstance(io.checkpointer, TrainerCheckpointer):
            attributes = io.checkpointer.progress.attributes  # a finder's epochs, whose traces stay on the module
            self.setup_data()
            attributes.before_hooks()
            self.stock.on_advance_start()
            attributes.after_hooks()
        else:
            self.stock.on_advance_start()

    def advance(self) -> None:
        progress = progress_of(self.trainer)
        if progress and progress.position.loaded and progress.position.loaded["batches"] is None:
            progress.restore()  # all of the epoch's batches are done
        else:
            self.stock.advance()

    def on_advance_end(self) -> None:
        trainer, progress = self.trainer, progress_of(self.trainer)
        hooks: Any = nullcontext()
        if progress and (saver := progress.take_unfinished(EPOCH_END).get("saver")):
            hooks = hook_calls.only_after(trainer, EPOCH_END, saver)
        elif progress and not progress.has_trained:
            hooks = hook_calls.forgiving(trainer, EPOCH_END)
        with hooks:
            self.stock.on_advance_end()
        for checkpointer in checkpointers_of(trainer):
            checkpointer.after_epoch()


class EpochLoopMixin(Mixin):
    trainer: Any
    restarting: bool
    batch_idx: int
    _has_just_resumed = False

    @property
    def done(self) -> bool:
        return not self._is_resuming() and bool(self.stock.done)

    def _is_resuming(self) -> bool:
        progress = progress_of(self.trainer)
        return bool(progress and progress.position.loaded)

    def reset(self) -> None:
        if not self._is_resuming():
            self.stock.reset()

    def on_run_start(self, data_fetcher: Any) -> None:
        trainer, progress = self.trainer, None if self._is_resuming() else progress_of(self.trainer)
        keeps_iterator = self.restarting or getattr(trainer.fit_loop, "is_resuming", False)
        if progress and trainer.current_epoch > 0 and not keeps_iterator:
            progress.batches.before_iterator(is_first=False)
        self.stock.on_run_start(data_fetcher)
        if progress:
            progress.batches.before_first_batch()

    def advance(self, data_fetcher: Any) -> None:
        progress = progress_of(self.trainer)
        if progress and progress.position.loaded:
            self._end_saved_batch(progress)
            return
        if progress:
            progress.before_batch()
        if self.trainer.world_size > 1 and not checks_for_sigterm(self):
            stop_if_any_rank_has_heard(self.trainer)
        self.stock.advance(data_fetcher)

    def _end_saved_batch(self, progress: Progress) -> None:
        """The batch itself is gone, and so are all of its outputs but the scalars."""
        progress.restore()
        self._has_just_resumed, trainer = True, self.trainer
        if hook := progress.take_unfinished(BATCH_END):
            with hook_calls.only_after(trainer, BATCH_END, hook["saver"]):
                hook_calls.call(trainer, BATCH_END, hook["outputs"], None, self.batch_idx)
            trainer._logger_connector.on_batch_end()
            trainer._logger_connector.update_train_step_metrics()

    def on_advance_end(self, data_fetcher: Any) -> None:
        has_just_resumed, self._has_just_resumed = self._has_just_resumed, False
        for checkpointer in () if has_just_resumed else checkpointers_of(self.trainer):
            checkpointer.after_train_batch()
        self.stock.on_advance_end(data_fetcher)

    def _broadcast_sigterm_tensor(self) -> None:
        stop_if_any_rank_has_heard(self.trainer)

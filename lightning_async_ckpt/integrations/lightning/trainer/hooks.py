"""The callback that tells the training run what the Trainer is doing."""

from typing import Any

from lightning.pytorch.callbacks import Callback

from lightning_async_ckpt.checkpointer.saving.run import TrainingRun
from lightning_async_ckpt.checkpointer.saving.state import TrainingState
from lightning_async_ckpt.distributed.ranks import Ranks

from ..checkpoint_io import checkpointers_of, plugin_of, run_of
from ..classes import is_a, mix_in, unmix
from ..model_checkpoint.destination import redirect_folders
from ..model_checkpoint.mixin import ModelCheckpointMixin
from ..reports import log_figures, report_to_trainer
from .checkpointer import progress_of
from .signals import stop_if_any_rank_has_heard


class AsyncCheckpointHooks(Callback):
    """Added by the plugin, ahead of all other callbacks. It has no state."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        io = plugin_of(trainer)
        if io is None:
            return
        report_to_trainer(io.saver, trainer)
        bar = trainer.progress_bar_callback
        io.saver.operations.display = "bar" if bar and getattr(bar, "is_enabled", True) else "lines"
        for callback in trainer.callbacks:
            if is_a(callback, "ModelCheckpoint"):
                mix_in(callback, ModelCheckpointMixin)
        saves = stage == "fit" and not trainer.fast_dev_run
        if stage == "fit":
            io.checkpointers = []
            io.fit = run = TrainingRun(io.saver, Ranks.current(trainer.world_size), _training_state(trainer))
            places = [callback.dirpath for callback in trainer.callbacks if is_a(callback, "OnExceptionCheckpoint")]
            for place in filter(None, [io.saver.settings.url, *places] if saves else ()):
                run.prepare(io.saver.access.locate(place))
        redirect_folders(io, trainer, may_claim=saves)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        for checkpointer in checkpointers_of(trainer):  # ahead of the callbacks that change them
            checkpointer.attempt.note_optimizers()
        if progress := progress_of(trainer):
            progress.before_fit_start()
        # Or the arena and the uploader would compete with a load, for memory and for cores.
        if not trainer.strategy.restore_checkpoint_after_setup:
            self._start(trainer)

    def _start(self, trainer: Any) -> None:
        if (run := run_of(trainer)) and not trainer.fast_dev_run:
            run.start(trainer.global_step)

    def on_train_batch_start(self, trainer: Any, *arguments: Any) -> None:
        if run := run_of(trainer):
            run.names.refresh()

    def on_train_batch_end(self, trainer: Any, *arguments: Any) -> None:
        if (run := run_of(trainer)) and not trainer.fast_dev_run:
            step, every = trainer.global_step, trainer.log_every_n_steps
            if run.step(step) and every and step % every == 0 and trainer.is_global_zero:
                log_figures(run.saver, trainer.loggers, step, checkpointers_of(trainer))

    def on_validation_batch_end(self, trainer: Any, *arguments: Any, **keywords: Any) -> None:
        if run := run_of(trainer):
            run.saver.poll()
            run.names.refresh()

    def _fence_parameters(self, trainer: Any, pl_module: Any) -> None:
        # Weight averaging swaps parameters at these points.
        if (run := run_of(trainer)) and run.saver.settings.defer == "parameters":
            run.guard.fence()

    on_validation_start = on_validation_end = on_train_epoch_end = _fence_parameters

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._start(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if progress := progress_of(trainer):
            progress.attributes.before_hooks()
        if any(is_a(callback, "StochasticWeightAveraging") for callback in trainer.callbacks):
            self._fence_parameters(trainer, pl_module)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if run := run_of(trainer):
            if run.ranks.count > 1:
                stop_if_any_rank_has_heard(trainer)  # since the last step began
            for checkpointer in checkpointers_of(trainer):
                checkpointer.after_training()
            run.drain()  # other callbacks' `on_train_end` often opens the best checkpoint

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if run := run_of(trainer):
            run.catch_up()  # if no step has run
            run.drain()
        self._close(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close(trainer)
        for callback in trainer.callbacks:
            unmix(callback)

    def _close(self, trainer: Any) -> None:
        if io := plugin_of(trainer):
            io.close_fit()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if run := run_of(trainer):
            run.exception = exception


def _training_state(trainer: Any) -> TrainingState:
    if hasattr(trainer.strategy, "training_state"):
        state: TrainingState = trainer.strategy.training_state()
        return state
    checkpointers = trainer.checkpoint_callbacks
    weights_only = checkpointers and all(getattr(callback, "save_weights_only", False) for callback in checkpointers)
    modules, optimizers = lambda: [trainer.lightning_module], lambda: trainer.optimizers
    return TrainingState(modules, optimizers, trainer.strategy.root_device, saves_optimizers=not weights_only)

"""The callback that tells the plugin what the Trainer is doing."""

import sys
from functools import cache
from typing import Any

from lightning.pytorch.callbacks import Callback

from .fit import Fit
from .formats import is_a
from .plugin import plugin_of


def fit_of(trainer: Any) -> Fit | None:
    io = plugin_of(trainer)
    return io.fit if io else None


class AsyncCheckpointCompanion(Callback):
    """Added by itself, ahead of all other callbacks. It has no state."""

    def __reduce__(self) -> Any:
        return companion, ()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        io = plugin_of(trainer)
        if io is None or stage != "fit":
            return
        if is_a(trainer.strategy, "DeepSpeedStrategy"):
            from ..deepspeed.internals import refuse_unsafe_config

            refuse_unsafe_config(trainer.strategy.config)
        io.fit = fit = Fit(io.saver, trainer)
        places = [callback.dirpath for callback in trainer.callbacks if is_a(callback, "OnExceptionCheckpoint")]
        for place in filter(None, [io.saver.settings.url, *places]):
            fit.prepare(io.saver.access.locate(place))

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if fit := fit_of(trainer):
            if is_a(trainer.strategy, "DeepSpeedStrategy"):
                from .deepspeed_strategy import engine_of

                fit.engine = engine_of(trainer.strategy)
            fit.warm()

    def on_train_batch_end(self, trainer: Any, *arguments: Any) -> None:
        if fit := fit_of(trainer):
            fit.saver.poll()
            fit.warm()

    def _poll(self, trainer: Any, *arguments: Any, **keywords: Any) -> None:
        if fit := fit_of(trainer):
            fit.saver.poll()

    on_validation_batch_end = _poll

    def _fence_parameters(self, trainer: Any, pl_module: Any) -> None:
        # Weight averaging swaps parameters at these points.
        if (fit := fit_of(trainer)) and fit.saver.settings.defer == "parameters":
            fit.guard.fence()

    on_validation_start = on_validation_end = on_train_epoch_end = _fence_parameters

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if any(is_a(callback, "StochasticWeightAveraging") for callback in trainer.callbacks):
            self._fence_parameters(trainer, pl_module)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        # Other callbacks' `on_train_end` often opens the best checkpoint.
        if fit := fit_of(trainer):
            fit.drain()

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self.on_train_end(trainer, pl_module)
        self.teardown(trainer, pl_module, "fit")

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if (io := plugin_of(trainer)) and io.fit:
            io.fit.guard.fence()
            io.saver.finish()
            io.fit = None

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if fit := fit_of(trainer):
            fit.exception = exception


def companion() -> AsyncCheckpointCompanion:
    """Also run by unpickling, which is how a spawned process gets the hooks."""
    from .hooks import install

    install()
    other = sys.modules.get("pytorch_lightning")
    return _also_a(other.Callback)() if other else AsyncCheckpointCompanion()


@cache
def _also_a(callback: type) -> type[AsyncCheckpointCompanion]:
    """pytorch_lightning 2.5 takes only subclasses of its own Callback."""
    return type(AsyncCheckpointCompanion.__name__, (AsyncCheckpointCompanion, callback), {})

"""The callbacks that Lightning ships: what their `state_dict` leaves out, and what they would get wrong on a resume.

EarlyStopping, Timer, WeightAveraging and the fine-tuning callbacks need nothing but `attributes`.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lightning_async_ckpt._util.patching import shadowed

from ...classes import is_a, module_of

State = dict[str, Any]


class _Adapter:
    def __init__(self, trainer: Any, callback: Any) -> None:
        self.trainer, self.callback, self.module = trainer, callback, trainer.lightning_module

    def capture(self) -> State:
        return {}

    def before_load(self) -> None:
        """Ahead of the callback's `load_state_dict`."""

    def before_fit_start(self, saved: State) -> None:
        """`saved` is empty if an earlier release wrote the checkpoint."""

    def restore(self, saved: State) -> None:
        """After `on_train_start`, when the optimizers and the attributes are back."""


class _ModelCheckpoint(_Adapter):
    _FIELDS = ("_last_global_step_saved", "_defer_save_until_validation", "current_score")

    def capture(self) -> State:
        own = vars(self.callback)  # whose paths are read without a wait
        newest = own["_last_checkpoint_saved"].removeprefix(str(own["dirpath"]))
        return {"fields": {name: own[name] for name in self._FIELDS if name in own}, "newest": newest}

    def restore(self, saved: State) -> None:
        own = vars(self.callback)
        own.update(saved.get("fields", {}))
        newest = os.path.join(own["dirpath"], saved.get("newest", "").lstrip("/"))
        if newest in (own["last_model_path"], own["best_model_path"], *own["best_k_models"]):
            own["_last_checkpoint_saved"] = newest


class _Finder(_Adapter):
    """It would search again from the loaded weights, and then start the loops over."""

    search: str

    def names(self) -> list[str]:
        """Of the settings that it may have changed."""
        raise NotImplementedError

    def capture(self) -> State:
        parsing = module_of(self.trainer, "utilities.parsing")
        names = [name for name in self.names() if parsing.lightning_hasattr(self.module, name)][:1]
        values = {name: parsing.lightning_getattr(self.module, name) for name in names}
        return {"found": {name: value for name, value in values.items() if type(value) in (int, float)}}

    def before_fit_start(self, saved: State) -> None:
        def once(*arguments: Any) -> None:
            del self.callback.on_fit_start
            for name, value in saved.get("found", {}).items():
                module_of(self.trainer, "utilities.parsing").lightning_setattr(self.module, name, value)
            with shadowed(self.callback, **{self.search: lambda *_: None}):
                self.callback.on_fit_start(*arguments)

        self.callback.on_fit_start = once


class _LearningRateFinder(_Finder):
    search = "lr_find"

    def names(self) -> list[str]:
        named = [self.callback._attr_name] if self.callback._attr_name else ["lr", "learning_rate"]
        return named if self.callback._update_attr else []

    def capture(self) -> State:
        return super().capture() | {"results": getattr(getattr(self.callback, "optimal_lr", None), "results", None)}

    def restore(self, saved: State) -> None:
        if saved.get("results"):
            own, kind = self.callback, module_of(self.trainer, "tuner.lr_finder")._LRFinder
            own.optimal_lr = kind(own._mode, own._min_lr, own._max_lr, own._num_training_steps)
            own.optimal_lr.results = saved["results"]


class _BatchSizeFinder(_Finder):
    search = "scale_batch_size"

    def names(self) -> list[str]:
        return [self.callback._batch_arg_name]

    def before_fit_start(self, saved: State) -> None:
        super().before_fit_start(saved)
        self.trainer.fit_loop._combined_loader = None  # which `estimated_stepping_batches` may have made
        for size in saved.get("found", {}).values():
            self.callback.optimal_batch_size = size


class _StochasticWeightAveraging(_Adapter):
    def capture(self) -> State:
        """In its extra epoch, which only gathers BatchNorm's statistics."""
        own = self.callback
        if not own.momenta:
            return {}
        momenta = {name: own.momenta[layer] for name, layer in self.module.named_modules() if layer in own.momenta}
        return {"momenta": momenta, "accumulation": own._accumulate_grad_batches, "swa_end": own.swa_end}

    def restore(self, saved: State) -> None:
        own, trainer = self.callback, self.trainer
        if own._scheduler_state is not None:
            self._make_scheduler()
        if saved:
            own.momenta = {self.module.get_submodule(name): value for name, value in saved["momenta"].items()}
            own._accumulate_grad_batches = saved["accumulation"]
        if saved and saved["swa_end"] != own.swa_end:  # the run has been made longer
            own.reset_momenta()
            own.momenta, trainer.accumulate_grad_batches = {}, saved["accumulation"]
            trainer.fit_loop.max_batches -= 1
            trainer.fit_loop._skip_backward = False

    def _make_scheduler(self) -> None:
        """It would do so only at the next epoch's start, and move the learning rate a step."""
        own, trainer = self.callback, self.trainer
        groups = [(group, dict(group)) for group in trainer.optimizers[0].param_groups]
        stock: Any = next(kind for kind in type(own).__mro__[::-1] if kind.__name__ == "StochasticWeightAveraging")
        with shadowed(trainer.fit_loop.epoch_progress.current, completed=own._latest_update_epoch):
            stock.on_train_epoch_start(own, trainer, self.module)
        for group, values in groups:
            group.update(values)


class _SpikeDetection(_Adapter):
    def before_load(self) -> None:
        self.callback.running = self.callback.running_mean  # the name under which it looks for it

    def restore(self, saved: State) -> None:
        with suppress(AttributeError):
            del self.callback.running
        self.callback.running_mean.to(self.trainer.strategy.root_device)  # as it does at an epoch's first batch


class _ThroughputMonitor(_Adapter):
    def _counts(self) -> dict[str, dict[Any, int]]:
        return {name: vars(self.callback).get(name, {}) for name in ("_samples", "_batches", "_lengths")}

    def capture(self) -> State:
        stage = module_of(self.trainer, "trainer.states").RunningStage.TRAINING
        return {name: int(counts[stage]) for name, counts in self._counts().items() if stage in counts}

    def restore(self, saved: State) -> None:
        stage = module_of(self.trainer, "trainer.states").RunningStage.TRAINING
        for name, count in saved.items():
            self._counts()[name][stage] = count


_ADAPTERS: dict[str, type[_Adapter]] = {
    "ModelCheckpoint": _ModelCheckpoint,
    "LearningRateFinder": _LearningRateFinder,
    "BatchSizeFinder": _BatchSizeFinder,
    "StochasticWeightAveraging": _StochasticWeightAveraging,
    "SpikeDetection": _SpikeDetection,
    "ThroughputMonitor": _ThroughputMonitor,
}


def adapters(trainer: Any) -> Iterator[tuple[str, _Adapter]]:
    """By each callback's `state_key`."""
    for callback in trainer.callbacks:
        for kind in type(callback).__mro__:
            if adapter := _ADAPTERS.get(kind.__name__):
                yield callback.state_key, adapter(trainer, callback)
                break


def steps_on_old_gradients(trainer: Any) -> bool:
    """StochasticWeightAveraging's extra epoch makes no gradients and clears none, but it ends with a step."""
    averagers = [callback for callback in trainer.callbacks if is_a(callback, "StochasticWeightAveraging")]
    return any(each._model_contains_batch_norm and trainer.current_epoch >= each.swa_end for each in averagers)


def limits(trainer: Any) -> list[Any]:
    """What decides when training stops. A stop that a callback has asked for holds while these stay the same."""
    durations = [callback._duration for callback in trainer.callbacks if is_a(callback, "Timer")]
    stoppers = sum(is_a(callback, "EarlyStopping") for callback in trainer.callbacks)
    return [trainer.max_steps, trainer.max_epochs, durations, stoppers]

"""What `self.log` has gathered on this rank, which Lightning leaves out of its checkpoints.

That is the latest values, which schedulers and callbacks monitor, the running sums of the epoch, and the state
of TorchMetrics' metrics, logged or not.
"""

import copy
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any, TypeVar

import torch
from lightning_utilities.core.apply_func import apply_to_collection

from lightning_async_ckpt.checkpointer.position.tracker import is_plain

from ...classes import is_a

T = TypeVar("T")

_LATEST = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
_PLACE_IN_EPOCH = ("_first_loop_iter", "_current_fx")  # without which the next `self.log` would reset the sums
_ARGUMENTS = (
    *("fx", "name", "prog_bar", "logger", "on_step", "on_epoch"),
    *("add_dataloader_idx", "dataloader_idx", "metric_attribute"),
)
_KINDS = ("Metric", "MetricCollection", "MetricTracker")
_OF_WRAPPERS = {"_num_vals_seen", "min_val", "max_val"}  # state that `Running` and `MinMaxMetric` do not register
_MAX_UNREGISTERED = 64  # items that are looked at in a plain list or dict


def capture(trainer: Any, is_between_epochs: bool) -> dict[str, Any]:
    """As plain values, which later updates leave alone. It computes no metric, and so makes no collective."""
    connector, metrics = trainer._logger_connector, _torchmetrics(trainer)
    state: dict[str, Any] = {
        "latest": {name: _plain(getattr(connector, name)) for name in _LATEST},
        "torchmetrics": {name: _sums(metric) for name, metric in metrics.items() if _has_sums(metric)},
        "trackers": {name: len(tracker) for name, tracker in _modules(trainer) if is_a(tracker, "MetricTracker")},
    }
    if not is_between_epochs:
        state["place"] = {name: getattr(connector, name) for name in _PLACE_IN_EPOCH}
        for field, results in _results(trainer).items():
            state[field] = {key: _describe(result) for key, result in results.items() if not result.has_reset}
    return state


def restore(trainer: Any, state: dict[str, Any] | None) -> None:
    if not state:
        return
    state, connector = moved(state, trainer.strategy.root_device), trainer._logger_connector
    for name, values in state["latest"].items():
        getattr(connector, name).update(values)
    vars(connector).update(state.get("place", {}))
    for name, tracker in list(_modules(trainer)):
        for _ in range(len(tracker), state["trackers"][name]) if name in state.get("trackers", ()) else ():
            tracker.increment()
    metrics = _torchmetrics(trainer)
    for name, sums in state.get("torchmetrics", {}).items():
        if name in metrics:
            _set_sums(metrics[name], sums)
    for field, results in _results(trainer).items():
        for key, saved in state.get(field, {}).items():
            metric = metrics.get(saved["arguments"]["metric_attribute"])
            if saved["is_tensor"] or metric is not None:
                results[key] = result = _rebuild(trainer, results, saved, metric)
                result.meta = _EarlierArguments(results, key, result.meta)


def _results(trainer: Any) -> dict[str, Any]:
    loop = trainer.fit_loop.epoch_loop
    return {"results": loop._results, "validation_results": loop.val_loop._results}


def _modules(trainer: Any) -> Iterator[tuple[str, Any]]:
    """The module's own, and the metrics that it or a callback keeps in an attribute, a list or a dict."""
    module = trainer.lightning_module
    yield from module.named_modules()
    for prefix, owner in [("", module), *((callback.state_key, callback) for callback in trainer.callbacks)]:
        for name, value in vars(owner).items() if owner is module or not is_a(owner, "Checkpoint") else ():
            items = value.items() if type(value) is dict else enumerate(value if type(value) is list else [value])
            for key, item in islice(items, _MAX_UNREGISTERED) if name != "_modules" else ():
                if isinstance(item, torch.nn.Module) and any(is_a(item, kind) for kind in _KINDS):
                    yield from item.named_modules(prefix=f"{prefix}:{name}:{key}")


def _torchmetrics(trainer: Any) -> dict[str, Any]:
    return {
        name: module for name, module in _modules(trainer) if hasattr(module, "_defaults") and is_a(module, "Metric")
    }


def _has_sums(metric: Any) -> bool:
    return bool(metric._update_count) or any(name in vars(metric) for name in _OF_WRAPPERS)


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if is_plain((name, value))}


def moved(state: T, device: torch.device | str) -> T:
    result: T = apply_to_collection(state, torch.Tensor, lambda tensor: tensor.detach().to(device))
    return result


def _sums(metric: Any) -> dict[str, Any]:
    """TorchMetrics adds to a tensor in place, and appends to a list."""
    names = (*metric._defaults, "_update_count", "_forward_cache", "_computed", *vars(metric).keys() & _OF_WRAPPERS)
    sums = _plain({name: getattr(metric, name) for name in names})
    return {
        name: value.detach().clone() if torch.is_tensor(value) else copy.copy(value) for name, value in sums.items()
    }


def _set_sums(metric: Any, sums: dict[str, Any]) -> None:
    metric._computed = None
    for name, value in sums.items():
        # A copy, since two metrics or a metric and its latest value may have shared a tensor.
        setattr(metric, name, apply_to_collection(value, torch.Tensor, torch.clone))


def _describe(result: Any) -> dict[str, Any]:
    meta = result.meta
    return {
        "arguments": {name: getattr(meta, name) for name in _ARGUMENTS} | {"reduce_fx": meta.reduce_fx.__name__},
        "sync": {"_should": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only},
        "is_tensor": result.is_tensor,
        "sums": _sums(result),
        "defaults": dict(result._defaults),  # whose type is that of the step's precision
    }


def _rebuild(trainer: Any, results: Any, saved: dict[str, Any], metric: Any) -> Any:
    classes = sys.modules[type(results).__module__]
    meta = classes._Metadata(**saved["arguments"])
    meta.sync = classes._Sync(fn=trainer.strategy.reduce, **saved["sync"])
    result = classes._ResultMetric(meta, saved["is_tensor"])
    result._defaults.update(saved.get("defaults", {}))
    _set_sums(result, saved["sums"])
    if not result.is_tensor:
        result.value = metric
    return result


class _EarlierArguments:
    """Those of `self.log` in the job before. Lightning refuses other ones for one name, but a restart may have them."""

    def __init__(self, results: Any, key: str, meta: Any) -> None:
        self._results, self._key, self._meta = results, key, meta

    def __getattr__(self, name: str) -> Any:
        return getattr(self._meta, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self._meta,)

    def __ne__(self, new: Any) -> bool:
        result, old = self._results[self._key], self._meta
        result.meta = new
        if any(getattr(new, name) != getattr(old, name) for name in ("reduce_fx", "on_epoch", "metric_attribute")):
            self._results[self._key] = type(result)(new, new.metric_attribute is None)
        return False

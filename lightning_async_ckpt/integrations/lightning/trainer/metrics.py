"""What `self.log` has gathered on this rank, which Lightning leaves out of its checkpoints.

That is the latest values, which schedulers and callbacks monitor, and the running sums of the epoch.
"""

import copy
import sys
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection

from lightning_async_ckpt.checkpointer.position.tracker import is_plain

from ..classes import is_a

_LATEST = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
_PLACE_IN_EPOCH = ("_first_loop_iter", "_current_fx")  # without which the next `self.log` would reset the sums
_ARGUMENTS = (
    *("fx", "name", "prog_bar", "logger", "on_step", "on_epoch"),
    *("add_dataloader_idx", "dataloader_idx", "metric_attribute"),
)


def capture(trainer: Any, is_between_epochs: bool) -> dict[str, Any]:
    """As plain values. It computes no metric, and so makes no collective."""
    connector = trainer._logger_connector
    state: dict[str, Any] = {"latest": {name: _plain(getattr(connector, name)) for name in _LATEST}}
    if not is_between_epochs:
        metrics, results = _torchmetrics(trainer), trainer.fit_loop.epoch_loop._results
        state["place"] = {name: getattr(connector, name) for name in _PLACE_IN_EPOCH}
        state["torchmetrics"] = {name: _sums(metric) for name, metric in metrics.items() if metric._update_count}
        state["results"] = {key: _describe(result) for key, result in results.items() if not result.has_reset}
    # One rank leaves them to the snapshot's copy. Several pickle them for rank 0, in a collective that waits anyway.
    return _moved(state, "cpu") if trainer.world_size > 1 else state


def restore(trainer: Any, state: dict[str, Any] | None) -> None:
    if not state:
        return
    state, connector = _moved(state, trainer.strategy.root_device), trainer._logger_connector
    for name, values in state["latest"].items():
        getattr(connector, name).update(values)
    vars(connector).update(state.get("place", {}))
    metrics, results = _torchmetrics(trainer), trainer.fit_loop.epoch_loop._results
    for name, sums in state.get("torchmetrics", {}).items():
        if name in metrics:
            _set_sums(metrics[name], sums)
    for key, saved in state.get("results", {}).items():
        metric = metrics.get(saved["arguments"]["metric_attribute"])
        if saved["is_tensor"] or metric is not None:
            results[key] = result = _rebuild(trainer, results, saved, metric)
            result.meta = _EarlierArguments(results, key, result.meta)


def _torchmetrics(trainer: Any) -> dict[str, Any]:
    modules = trainer.lightning_module.named_modules()
    return {name: module for name, module in modules if is_a(module, "Metric") and hasattr(module, "_defaults")}


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if is_plain((name, value))}


def _moved(state: dict[str, Any], device: torch.device | str) -> dict[str, Any]:
    moved: dict[str, Any] = apply_to_collection(state, torch.Tensor, lambda tensor: tensor.detach().to(device))
    return moved


def _sums(metric: Any) -> dict[str, Any]:
    return _plain({name: getattr(metric, name) for name in (*metric._defaults, "_update_count", "_forward_cache")})


def _set_sums(metric: Any, sums: dict[str, Any]) -> None:
    for name, value in sums.items():
        # A copy, since two metrics or a metric and its latest value may have shared a tensor.
        setattr(metric, name, apply_to_collection(value, torch.Tensor, torch.clone))
    metric._computed = None


def _describe(result: Any) -> dict[str, Any]:
    meta = result.meta
    return {
        "arguments": {name: getattr(meta, name) for name in _ARGUMENTS} | {"reduce_fx": meta.reduce_fx.__name__},
        "sync": {"_should": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only},
        "is_tensor": result.is_tensor,
        "sums": _sums(result),
    }


def _rebuild(trainer: Any, results: Any, saved: dict[str, Any], metric: Any) -> Any:
    classes = sys.modules[type(results).__module__]
    meta = classes._Metadata(**saved["arguments"])
    meta.sync = classes._Sync(fn=trainer.strategy.reduce, **saved["sync"])
    result = classes._ResultMetric(meta, saved["is_tensor"])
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

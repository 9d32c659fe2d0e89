"""The parts of a checkpointer that differ inside a Ray Train worker. Outside one, it does not import Ray."""

import sys
from collections.abc import Callable
from typing import Any

from lightning_async_ckpt.checkpointer.notices.notice import Notice
from lightning_async_ckpt.checkpointer.saving.run import TrainingRun
from lightning_async_ckpt.checkpointer.series import Series
from lightning_async_ckpt.settings import Place


def is_ray_worker() -> bool:
    if "ray.train" not in sys.modules:
        return False
    from . import internals

    return internals.worker_state() is not None


def new_notice() -> Notice:
    if not is_ray_worker():
        return Notice()
    from .notice import RayNotice

    return RayNotice()


def series_at(
    run: TrainingRun, place: Place | None, owner: str, metrics: Callable[[], dict[str, Any]] | None = None
) -> Series:
    """Without a URL, a worker's run lives in Ray's storage. With `metrics`, Ray hears of any other too."""
    has_url = bool(place or run.saver.settings.url)
    if not is_ray_worker() or (has_url and not metrics):
        return Series.at(run.saver, place, owner)
    from .series import PointerSeries, RaySeries

    if has_url and metrics:
        return PointerSeries(Series.at(run.saver, place, owner), metrics)
    return RaySeries(run, metrics or dict)

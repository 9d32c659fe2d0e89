"""The callback with which a preempted job loses no step, and continues exactly."""

from collections.abc import Iterable
from typing import Any

from typing_extensions import Unpack

from lightning_async_ckpt.checkpointer.policies.policy import Policy
from lightning_async_ckpt.checkpointer.record import folds
from lightning_async_ckpt.checkpointer.record.attempt import newest_first
from lightning_async_ckpt.checkpointer.series import Series
from lightning_async_ckpt.integrations.ray.worker import new_notice
from lightning_async_ckpt.settings import Place, PolicyKeywords
from lightning_async_ckpt.storage.registry import as_url

from ..checkpoint_io import PluginBase, plugin_of
from ..classes import is_a
from . import fits
from .checkpointer import CheckpointerCallback


class ContinuousCheckpoint(CheckpointerCallback):
    """Saves while training goes on and on SIGTERM, and resumes by itself when the same command runs again.

        Trainer(callbacks=[ContinuousCheckpoint("s3://bucket/run", keep_every=10_000)]).fit(model)

    `overhead` is the share of training time that saves may cost. The store gets one at most every `upload_interval`
    seconds, and keeps the newest `keep`, plus one for every `keep_every` steps. Without a `dirpath`, it uses the
    plugin's URL. It installs the plugin if the Trainer has none.

    It refuses to resume another experiment. With `allow_changes`, it goes on with the script's new optimizer settings.
    """

    def __init__(self, dirpath: Place | None = None, **policy: Unpack[PolicyKeywords]) -> None:
        self.dirpath = dirpath and (as_url(dirpath) or dirpath)
        self._policy, self._notice = Policy.read(**policy), new_notice()

    def save_and_stop(self) -> None:
        """Save at the end of the current step and exit with 143, as on SIGTERM. Call it from any thread of any rank."""
        self._notice.give()

    def parts(self, io: PluginBase, trainer: Any) -> dict[str, Any] | None:
        if trainer.fast_dev_run:
            return None
        return {"series": self._series(io, trainer), "policy": self._policy, "notice": self._notice}

    def _series(self, io: PluginBase, trainer: Any) -> Series:
        named = [callback.dirpath for callback in trainer.callbacks if io.toggled and is_a(callback, "ModelCheckpoint")]
        default = io.redirects.default_target or io.saver.settings.url or next(filter(None, named), None)
        return Series.at(io.saver, self.dirpath, "ContinuousCheckpoint", default)

    def newest_checkpoints(self, trainer: Any) -> Iterable[str]:
        io = plugin_of(trainer)
        if io is None or io.fit:
            return ()
        series = self._series(io, trainer)
        return newest_first(io.saver, folds.place(series.folder, fits.numbers(trainer), series.splits_folds)[0])


def add_to_script(io: PluginBase, callbacks: list[Any]) -> list[str]:
    """For the variable. Ray's callback reads that by itself."""
    if any(isinstance(callback, CheckpointerCallback) for callback in callbacks):
        return []
    callbacks.insert(0, ContinuousCheckpoint())
    return ["ContinuousCheckpoint is added"]

"""Save into the run's storage, and tell Ray only once the checkpoint is committed."""

from datetime import timedelta
from typing import Any

from typing_extensions import Unpack

from lightning_async_ckpt.checkpointer.policies.intervals import Intervals
from lightning_async_ckpt.checkpointer.policies.policy import Policy, check_counts, split
from lightning_async_ckpt.checkpointer.subject import Extras
from lightning_async_ckpt.errors import CheckpointError, SettingsError
from lightning_async_ckpt.integrations.ray.series import RaySeries
from lightning_async_ckpt.integrations.ray.worker import is_ray_worker, new_notice
from lightning_async_ckpt.lineage.names import RAY_FILE
from lightning_async_ckpt.settings import Place, RunKeywords, Settings, read_continuous

from ..callbacks.checkpointer import CheckpointerCallback
from ..checkpoint_io import PluginBase
from ..plugin import AsyncS3CheckpointIO


class RayAsyncReportCallback(CheckpointerCallback):
    """Replaces `RayTrainReportCallback`: it saves in the background and on SIGTERM, and a restarted job resumes.

        Trainer(strategy=RayDDPStrategy(), callbacks=[RayAsyncReportCallback(every_n_train_steps=500)], ...)

    It saves after every epoch, unless it is given another interval, or a budget as `ContinuousCheckpoint` takes it.
    `validation` is passed on to `ray.train.report`. The settings are for the plugin, which is installed if absent.
    """

    CHECKPOINT_NAME = RAY_FILE

    def __init__(
        self,
        checkpoint_upload_mode: Any = None,  # accepted so that swapping the class is the only change
        validation: Any = False,
        checkpoint_frequency: int | None = None,
        *,
        every_n_epochs: int | None = None,
        every_n_train_steps: int | None = None,
        train_time_interval: timedelta | None = None,
        resume: bool = True,
        url: Place | None = None,
        **keywords: Unpack[RunKeywords],
    ) -> None:
        policy, settings = split(keywords)
        self._settings: dict[str, Any] = {"url": url, **settings}
        self._has_own_settings = Settings.read(**self._settings) != Settings.read()
        check_counts(
            checkpoint_frequency=checkpoint_frequency,
            every_n_epochs=every_n_epochs,
            every_n_train_steps=every_n_train_steps,
        )
        if not isinstance(train_time_interval, timedelta | None):
            raise SettingsError(f"train_time_interval={train_time_interval!r} is not valid. Give a timedelta.")
        self._policy = Policy.read(**policy)
        budget = self._policy.given & {"overhead", "upload_interval"}
        if not is_ray_worker():
            raise CheckpointError(
                "RayAsyncReportCallback works only inside the training function of a TorchTrainer (Ray Train V2). "
                "With Ray Tune, run a TorchTrainer in each trial."
            )
        by_epoch = every_n_train_steps is None and train_time_interval is None and not budget
        self._epochs = every_n_epochs or checkpoint_frequency or int(by_epoch)
        self._steps, self._has_budget = every_n_train_steps, bool(budget) or read_continuous()
        self._seconds = None if train_time_interval is None else train_time_interval.total_seconds()
        self._validation, self._resume = validation, resume
        self._metrics: dict[str, Any] = {}

    def make_plugin(self) -> AsyncS3CheckpointIO:
        self._has_own_settings = False
        return AsyncS3CheckpointIO(**self._settings)

    def parts(self, io: PluginBase, trainer: Any) -> dict[str, Any]:
        if self._has_own_settings:
            raise SettingsError("Give settings to the Trainer's AsyncS3CheckpointIO or to this callback, not to both.")
        assert io.fit
        self._metrics = {}
        return {
            "series": RaySeries(io.fit, lambda: self._metrics, self._validation),
            "policy": self._policy,
            "notice": new_notice(),
            "intervals": Intervals(self._steps, self._seconds),
            "has_budget": self._has_budget,
        }

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if self.checkpointer and not self._resume:
            self.checkpointer.attempt.start_over()

    def notes(self, trainer: Any) -> Extras:
        assert self.checkpointer
        self._metrics = {name: value.item() for name, value in trainer.callback_metrics.items()}
        self._metrics |= {"epoch": trainer.current_epoch - self.checkpointer.is_over, "step": trainer.global_step}
        return {"metrics": self._metrics}

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(trainer, pl_module, checkpoint)
        self._metrics = (self.resumed or {}).get("metrics") or {}

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self.checkpointer and self._epochs and (trainer.current_epoch + 1) % self._epochs == 0:
            self.checkpointer.save_epoch()

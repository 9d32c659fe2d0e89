"""The callback with which a preempted job loses no step, and continues exactly."""

import time
from collections.abc import Iterable
from functools import partial
from typing import Any

from lightning_async_ckpt.checkpointer.checkpointer import Continuous
from lightning_async_ckpt.checkpointer.notices.notice import Notice
from lightning_async_ckpt.checkpointer.policies.budget import DEFAULT, Policy
from lightning_async_ckpt.checkpointer.record.attempt import Script, newest_first
from lightning_async_ckpt.checkpointer.record.folds import place, url_is_from_variable
from lightning_async_ckpt.core.ticket import Ticket
from lightning_async_ckpt.distributed.votes import Vote
from lightning_async_ckpt.errors import CheckpointError, SettingsError
from lightning_async_ckpt.settings import VARIABLE, Place
from lightning_async_ckpt.storage.registry import as_url

from ..checkpoint_io import PluginBase, plugin_of
from ..classes import is_a
from ..trainer.signals import stop_on_notice
from ..trainer.steps import is_between_steps
from . import fits
from .installer import NeedsPlugin


class ContinuousCheckpoint(NeedsPlugin):
    """Saves as often as `overhead` allows and on a notice, and resumes from its newest checkpoint by itself.

    `overhead` is the share of training time that saves may cost. The store gets one at most every `upload_interval`
    seconds, and keeps the newest `keep`, plus one for every `keep_every` steps. Without a `dirpath`, it uses the
    plugin's URL. It installs the plugin if the Trainer has none.

    It refuses to resume another experiment. With `allow_changes`, it goes on with the script's new optimizer settings.
    """

    serves_last = True

    def __init__(
        self,
        dirpath: Place | None = None,
        *,
        overhead: float = DEFAULT.overhead,
        upload_interval: float = DEFAULT.upload_interval,
        keep: int = DEFAULT.keep,
        keep_every: int | None = DEFAULT.keep_every,
        allow_changes: bool = False,
    ) -> None:
        self.dirpath = dirpath and (as_url(dirpath) or dirpath)
        self._policy, self._notice = Policy(overhead, upload_interval, keep, keep_every, allow_changes), Notice()
        self._continuous: Continuous | None = None
        self._step, self._validating_since, self._is_over = 0, 0.0, False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_continuous": None, "resumed": None}

    def save_and_stop(self) -> None:
        """From any thread of any rank: do as on SIGTERM."""
        self._notice.give()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        io, self._continuous, self.resumed, self._is_over = plugin_of(trainer), None, None, False
        if io is None or (stage == "fit" and io.fit is None):
            raise CheckpointError("Pass ContinuousCheckpoint to the Trainer itself: `configure_callbacks` is too late.")
        if io.fit and not (trainer.fast_dev_run or fits.is_search(trainer)):
            folder, follows_another = self._place(io, trainer)
            script = Script(
                lambda: [trainer.lightning_module],
                io.fit.state.optimizers,
                partial(_schedulers, trainer),
                _hyperparameters(trainer),
                follows_another,
                fits.searched(trainer),
            )
            self._continuous = Continuous(
                io.fit, folder, self._policy, self._notice, partial(self._save, trainer), script
            )
            io.fit.after_batch.append(partial(self._after_batch, trainer))
            io.fit.after_training.append(partial(self._after_training, trainer))

    def _folder(self, io: PluginBase, trainer: Any) -> str:
        """Of the process's first run."""
        folders = [self.dirpath, io.redirects.of_unnamed, io.saver.settings.url]
        if io.toggled:
            folders += [callback.dirpath for callback in trainer.callbacks if is_a(callback, "ModelCheckpoint")]
        if folder := next(filter(None, folders), None):
            return io.saver.access.locate(folder)
        raise SettingsError(
            f"ContinuousCheckpoint has no directory. Give it one, give the plugin a URL, or put a URL in {VARIABLE}."
        )

    def _place(self, io: PluginBase, trainer: Any) -> tuple[str, bool]:
        is_from_variable = not self.dirpath and url_is_from_variable(io.saver.settings)
        return place(self._folder(io, trainer), fits.numbers(trainer), is_from_variable)

    def resume_candidates(self, trainer: Any) -> Iterable[str]:
        """For `validate`, `test` and `predict`. A `fit` resumes through its `Continuous`."""
        io = plugin_of(trainer)
        return newest_first(io.saver, self._place(io, trainer)[0]) if io and io.fit is None else ()

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(trainer, pl_module, checkpoint)
        # A checkpoint does not say that training was stopped early.
        if self.resumed and self.resumed.get("finished_with") == _limits(trainer):
            trainer.should_stop = True

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._continuous:
            self._continuous.start()
            self._step = trainer.global_step

    def _after_batch(self, trainer: Any, validation_follows: bool) -> None:
        assert self._continuous
        has_stepped, self._step = trainer.global_step != self._step, trainer.global_step
        has_stepped = is_between_steps(trainer, has_stepped)
        if trainer.enable_validation:
            self._continuous.expect_validation(sum(trainer.num_val_batches))
        self._stop_on(trainer, self._continuous.after_batch(self._step, has_stepped, validation_follows))

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._validating_since = time.monotonic()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._continuous and not trainer.sanity_checking:
            self._continuous.validation_seconds = time.monotonic() - self._validating_since

    def _after_training(self, trainer: Any) -> None:
        assert self._continuous
        self._is_over = True
        self._stop_on(trainer, self._continuous.end(trainer.global_step))

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self._continuous and (io := plugin_of(trainer)):
            self._continuous.close()
            fits.note_finished(trainer, self._folder(io, trainer))

    def _stop_on(self, trainer: Any, agreed: Vote) -> None:
        if agreed:
            stop_on_notice(trainer, self._notice, agreed)

    def _save(self, trainer: Any, url: str, options: dict[str, Any]) -> Ticket | None:
        notes = {"finished_with": _limits(trainer)} if self._is_over else {}
        return self.save(trainer, url, options | {"consolidate": False}, self._is_over, **notes)


def _hyperparameters(trainer: Any) -> dict[str, Any]:
    data = getattr(trainer.datamodule, "hparams", {})
    return {**trainer.lightning_module.hparams, "data": dict(data)}


def _schedulers(trainer: Any) -> list[Any]:
    return [config.scheduler for config in trainer.lr_scheduler_configs]


def _limits(trainer: Any) -> list[int | None]:
    return [trainer.max_steps, trainer.max_epochs]


def add_to_script(io: PluginBase, callbacks: list[Any]) -> list[str]:
    """For the variable. Ray's callback does the same in its own way."""
    if any(isinstance(callback, NeedsPlugin) for callback in callbacks):
        return []
    callbacks.insert(0, ContinuousCheckpoint())
    return ["ContinuousCheckpoint is added"]

"""Save into the run's storage, and tell Ray only once the checkpoint is committed."""

import copy
import time
import uuid
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from typing import Any, Literal

import ray.train
from ray.train import Checkpoint, CheckpointConsistencyMode, CheckpointUploadMode

from ..errors import CheckpointError, SettingsError
from ..format import catalog
from ..lightning.checkpoint_io import PluginBase, plugin_of, run_of
from ..lightning.installer import NeedsPlugin
from ..lightning.plugin import AsyncS3CheckpointIO
from ..settings import Defer, Place, Settings, Size, is_given, keywords_among
from ..storage import urls
from ..storage.access import Access
from ..training.position import Position
from . import internals
from .recovery import PreemptionWatch, unregistered


class RayAsyncReportCallback(NeedsPlugin):
    """Replaces `RayTrainReportCallback`. It saves after every epoch, unless told otherwise.

    `validation` is passed on to `ray.train.report`. With `resume`, a restarted attempt continues from its newest
    checkpoint unless `fit` is given a `ckpt_path`. The rest are the plugin's, which is installed if absent.
    """

    CHECKPOINT_NAME = "checkpoint.ckpt"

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
        storage_options: Mapping[str, Any] | None = None,
        filesystem: Any = None,
        memory_budget: Size | None = None,
        when_full: Literal["wait", "supersede"] | None = None,
        defer: Defer = "default",
        on_error: Literal["raise", "warn"] | None = None,
        consolidate: bool | None = None,
        part_size: Size | None = None,
        concurrency: int | None = None,
        bandwidth: Size | None = None,
        reuse: bool | None = None,
        retry_timeout: float | None = None,
        commit_timeout: float | None = None,
        grace: float | None = None,
        spill_dir: Place | None = None,
        spill_limit: Size | None = None,
        device_clone: bool | None = None,
        peer_copies: int | None = None,
        **unknown: Any,
    ) -> None:
        given = keywords_among(locals())
        Settings.read(**given)
        settings = {name: value for name, value in given.items() if is_given(name, value)}
        counts = {
            "checkpoint_frequency": checkpoint_frequency,
            "every_n_epochs": every_n_epochs,
            "every_n_train_steps": every_n_train_steps,
        }
        for name, count in counts.items():
            if count is not None and (type(count) is not int or count < 1):
                raise SettingsError(f"{name}={count!r} is not valid. Give a whole number from 1.")
        if not isinstance(train_time_interval, timedelta | None):
            raise SettingsError(f"train_time_interval={train_time_interval!r} is not valid. Give a timedelta.")
        if internals.worker_state() is None:
            raise CheckpointError(
                "RayAsyncReportCallback works only inside the training function of a TorchTrainer (Ray Train V2). "
                "With Ray Tune, run a TorchTrainer in each trial."
            )
        by_epoch = every_n_train_steps is None and train_time_interval is None
        self._epochs = every_n_epochs or checkpoint_frequency or int(by_epoch)
        self._steps, self._interval = every_n_train_steps, train_time_interval
        self._validation, self._resume, self._settings = validation, resume, settings
        self._folder = self._prefix = ""
        self._count, self._saved_step, self._saved_at = 0, 0, 0.0
        self._step, self._is_first_fit, self._has_reported = 0, True, False
        self._unregistered: list[str] = []

    def make_plugin(self) -> AsyncS3CheckpointIO:
        settings, self._settings = self._settings, {}
        return AsyncS3CheckpointIO(**settings)

    def _connect(self, trainer: Any) -> tuple[PluginBase, Access, str]:
        io, storage = plugin_of(trainer), ray.train.get_context().get_storage()
        assert io
        if self._settings:
            raise SettingsError("Give settings to the Trainer's AsyncS3CheckpointIO or to this callback, not to both.")
        access = Access(filesystem=storage.storage_filesystem)
        folder = access.on_filesystem(storage.experiment_fs_path)
        io.saver.access.mount(folder, access)
        return io, access, folder

    def resume_path(self, trainer: Any) -> str | None:
        """The checkpoint that this `fit` continues from, unless it turns out to be damaged."""
        return next(iter(self.resume_candidates(trainer)), None)

    def resume_candidates(self, trainer: Any) -> list[str]:
        """Only for an attempt's first `fit`: later, the latest checkpoint is this attempt's own."""
        if not (self._resume and self._is_first_fit):
            return []
        io, access, folder = self._connect(trainer)
        store, latest, registered = io.saver.store(folder), ray.train.get_checkpoint(), None
        if latest:
            registered = catalog.examine(store, urls.join(access.on_filesystem(latest.path), self.CHECKPOINT_NAME))
            if registered is None:
                raise CheckpointError(
                    f"Cannot resume: Ray's latest checkpoint, {latest.path}, has no {self.CHECKPOINT_NAME}. "
                    "Pass ckpt_path to fit, or resume=False to RayAsyncReportCallback."
                )
        self._unregistered = unregistered(store, folder, self.CHECKPOINT_NAME, registered)
        return [*self._unregistered, *([registered.url] if registered else ())]

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        io, _, folder = self._connect(trainer)
        if io.fit is None:
            return
        state = internals.worker_state()
        assert state is not None
        self._is_first_fit, state["has_fitted"] = not state.get("has_fitted"), True
        io.fit.position = io.fit.position or Position(io.fit.ranks)
        io.fit.after_batch.append(partial(self._after_batch, trainer))
        internals.amend_reports(keep_metrics_from_blocking)
        io.saver.detaches_uploader = True
        if not trainer.fast_dev_run:
            io.fit.prepare(folder)
        # Unique to this attempt, so nothing that a failed one still writes can land in its folders.
        name = f"checkpoint_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{uuid.uuid4().hex[:6]}"
        self._folder, self._prefix, self._count = folder, trainer.strategy.broadcast(name), 0

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._saved_step, self._saved_at = trainer.global_step, time.monotonic()
        self._preemption = PreemptionWatch(trainer.strategy.broadcast)
        found, self._unregistered = trainer.strategy.broadcast(self._unregistered), []
        run = run_of(trainer)
        assert run
        for url in found:
            if url != trainer.ckpt_path and run.tiers:
                run.tiers.recovery.forgo(url)
            if url != trainer.ckpt_path and trainer.is_global_zero:
                run.saver.remove(url)
        if trainer.ckpt_path in found:  # from here on, `num_to_keep` covers it
            run.catch_up()
            tickets = [t for t in (run.tiers.recovery.tickets if run.tiers else ()) if t.url == trainer.ckpt_path]

            def wait() -> None:
                for ticket in tickets:
                    ticket.wait()

            metrics = (self.resumed or {}).get("metrics") or {
                "epoch": trainer.current_epoch,
                "step": trainer.global_step,
            }
            self._report(metrics, urls.name(urls.parent(trainer.ckpt_path)), wait)

    def _after_batch(self, trainer: Any, validation_follows: bool) -> None:
        has_stepped, self._step = trainer.global_step != self._step, trainer.global_step
        if not has_stepped or trainer.global_step == self._saved_step:
            return
        due = self._steps is not None and trainer.global_step % self._steps == 0
        if self._interval is not None:
            elapsed = time.monotonic() - self._saved_at >= self._interval.total_seconds()
            due |= trainer.strategy.broadcast(elapsed)  # clocks differ, and every worker must report
        is_preempted = self._preemption.has_new_notice()
        if due or is_preempted:
            self._save_and_report(trainer, between_epochs=False, urgent=is_preempted)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._epochs and (trainer.current_epoch + 1) % self._epochs == 0:
            self._save_and_report(trainer, between_epochs=True)

    def _save_and_report(self, trainer: Any, between_epochs: bool, urgent: bool = False) -> None:
        io = plugin_of(trainer)
        assert io and io.fit
        metrics = {name: value.item() for name, value in trainer.callback_metrics.items()}
        metrics |= {"epoch": trainer.current_epoch, "step": trainer.global_step}
        self._count += 1
        name = f"{self._prefix}_{self._count:06d}"
        # Only this worker can tell Ray of it. One made on a notice lands even so, for the next attempt to adopt.
        options = {"overlap": True, "disposable": not urgent, "urgent": urgent}
        url = urls.join(self._folder, name, self.CHECKPOINT_NAME)
        ticket = self.save(trainer, url, options, between_epochs, metrics=metrics)
        if urgent:
            io.saver.operations.hurry()
            io.saver.operations.await_path(url)  # with training paused, the upload has full priority
        self._saved_step, self._saved_at = trainer.global_step, time.monotonic()
        self._report(metrics, name, ticket.wait if ticket else None)

    def _report(self, metrics: dict[str, Any], name: str, wait: Callable[[], None] | None) -> None:
        """A rank that has stored nothing has no `wait`."""
        storage, self._has_reported = ray.train.get_context().get_storage(), True

        def wait_for_commit(checkpoint: Checkpoint, name: str) -> Checkpoint:
            assert wait
            wait()
            return checkpoint

        stored = Checkpoint(storage.build_checkpoint_path_from_name(name), storage.storage_filesystem)
        ray.train.report(
            metrics,
            checkpoint=stored if wait else None,
            checkpoint_dir_name=name,
            checkpoint_upload_mode=CheckpointUploadMode.ASYNC,
            delete_local_checkpoint_after_upload=False,
            checkpoint_upload_fn=wait_for_commit,
            validation=self._validation if wait else False,
        )

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self._has_reported:
            ray.train.get_all_reported_checkpoints(consistency_mode=CheckpointConsistencyMode.COMMITTED)


def keep_metrics_from_blocking(report: internals.Report) -> None:
    """Ray keeps reports in order, so a plain one would wait for the upload that is ahead of it."""
    if report["checkpoint"] is None and internals.has_unregistered_reports():
        report["checkpoint_upload_mode"] = CheckpointUploadMode.ASYNC
        report["metrics"] = copy.deepcopy(report["metrics"])

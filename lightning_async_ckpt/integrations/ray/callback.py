"""Save into the run's storage, and tell Ray only once the checkpoint is committed."""

import copy
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from typing import Any, Literal, NoReturn

import ray.train
from ray.train import Checkpoint, CheckpointConsistencyMode, CheckpointUploadMode

from lightning_async_ckpt.checkpointer.notices.loader_workers import shield_loader_workers
from lightning_async_ckpt.checkpointer.notices.notice import EXIT_STATUS
from lightning_async_ckpt.checkpointer.position.tracker import Position
from lightning_async_ckpt.checkpointer.saving.run import TrainingRun
from lightning_async_ckpt.distributed.votes import Vote, Votes
from lightning_async_ckpt.errors import CheckpointError, SettingsError
from lightning_async_ckpt.format import catalog
from lightning_async_ckpt.settings import Defer, Place, Settings, Size, is_given, keywords_among
from lightning_async_ckpt.storage import urls
from lightning_async_ckpt.storage.access import Access

from ..lightning.callbacks.installer import NeedsPlugin
from ..lightning.checkpoint_io import PluginBase, plugin_of, run_of
from ..lightning.plugin import AsyncS3CheckpointIO
from ..lightning.trainer.steps import is_between_steps
from . import internals
from .preemption import PreemptionWatch, remove_superseded, unregistered
from .sigterm import HeldSigterm

_EXIT_SECONDS = 60.0  # that Ray gets to end a worker which has stopped on SIGTERM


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
        self._count, self._saved_at = 0, 0.0
        self._has_progress = self._is_due = False  # since the last save
        self._listening = ExitStack()
        self._step, self._is_first_fit, self._has_reported = 0, True, False
        self._unregistered: list[str] = []
        self._unstarted: TrainingRun | None = None  # until `on_train_start`, which a finished run never reaches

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
        self._unstarted = io.fit
        io.fit.position = io.fit.position or Position(io.fit.ranks)
        io.fit.after_batch.append(partial(self._after_batch, trainer))
        io.fit.after_training.append(partial(self._after_training, trainer))
        self._listening.enter_context(shield_loader_workers())  # they start ahead of `on_train_start`
        internals.amend_reports(keep_metrics_from_blocking)
        io.saver.operations.hosting = "detached"
        if not trainer.fast_dev_run:
            io.fit.prepare(folder)
        # Unique to this attempt, so nothing that a failed one still writes can land in its folders.
        name = f"checkpoint_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{uuid.uuid4().hex[:6]}"
        self._folder, self._prefix, self._count = folder, trainer.strategy.broadcast(name), 0

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        run, self._unstarted = run_of(trainer), None
        assert run
        self._step, self._saved_at = trainer.global_step, time.monotonic()
        self._has_progress = self._is_due = False
        self._preemption = PreemptionWatch(trainer.strategy.broadcast)
        self._votes, self._agreed = Votes(run.ranks), Vote.NONE
        self._sigterm = HeldSigterm(run.saver.settings.grace)  # until now there was nothing to lose
        self._listening.callback(self._sigterm.release)
        self._adopt_unregistered(trainer, run)

    def _adopt_unregistered(self, trainer: Any, run: TrainingRun) -> None:
        """Tell Ray of the one that was resumed, so that `num_to_keep` covers it, and remove the others."""
        found, self._unregistered = trainer.strategy.broadcast(self._unregistered), []
        resumed = trainer.ckpt_path
        others = [url for url in found if url != resumed]
        if run.tiers:
            for url in others:
                run.tiers.recovery.forgo(url)
        if resumed not in found:
            for url in others if trainer.is_global_zero else ():
                run.saver.remove(url)
            return
        run.catch_up()
        tickets = [t for t in (run.tiers.recovery.tickets if run.tiers else ()) if t.url == resumed]
        # If only a tier has it, the others are the store's newest. A rank that uploads it knows when that ends.
        uploading = run.ranks.gather(bool(tickets))
        removes = run.ranks.rank == (uploading.index(True) if any(uploading) else 0)
        store = run.saver.store(resumed, with_tiers=False)

        def wait() -> None:
            for ticket in tickets:
                ticket.wait()
            if removes and others:
                remove_superseded(store, others, by=resumed)

        metrics = (self.resumed or {}).get("metrics") or {"epoch": trainer.current_epoch, "step": trainer.global_step}
        self._report(metrics, urls.name(urls.parent(resumed)), wait)

    def _own_vote(self) -> Vote:
        return Vote.STOP if self._sigterm.is_heard else Vote.NONE

    def _after_batch(self, trainer: Any, validation_follows: bool) -> None:
        has_stepped, self._step = trainer.global_step != self._step, trainer.global_step
        self._has_progress = True
        self._is_due |= has_stepped and self._steps is not None and self._step % self._steps == 0
        self._agreed |= self._votes.result(self._own_vote())
        if is_between_steps(trainer, has_stepped):
            if self._agreed:
                self._save_and_report(trainer, between_epochs=False, urgent=True)
                self._leave()
            if self._interval is not None:
                elapsed = time.monotonic() - self._saved_at >= self._interval.total_seconds()
                self._is_due |= trainer.strategy.broadcast(elapsed)  # clocks differ, and every worker must report
            is_preempted = self._preemption.has_new_notice()
            if self._is_due or is_preempted:
                self._save_and_report(trainer, between_epochs=False, urgent=is_preempted)
        self._votes.cast(self._own_vote())

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._epochs and (trainer.current_epoch + 1) % self._epochs == 0:
            self._is_due = True  # it stays so until the step is whole
            if is_between_steps(trainer, has_stepped=True):
                self._save_and_report(trainer, between_epochs=True)

    def _after_training(self, trainer: Any) -> None:
        """No step follows that could use the gradients accumulated so far, or carry a vote."""
        self._votes.result(Vote.NONE)
        self._votes.cast(self._own_vote())
        self._agreed |= self._votes.result(self._own_vote())
        self._votes.close()
        if self._is_due or (self._agreed and self._has_progress):
            self._save_and_report(trainer, True, urgent=bool(self._agreed), epoch=trainer.current_epoch - 1)
        if self._agreed:
            self._leave()

    def _leave(self) -> NoReturn:
        """On every rank. A worker that has had SIGTERM now exits, and Ray then ends the others."""
        self._await_registration()  # which needs every rank's report, and so every rank's commit
        self._listening.close()
        time.sleep(_EXIT_SECONDS)
        raise SystemExit(EXIT_STATUS)

    def _save_and_report(
        self, trainer: Any, between_epochs: bool, urgent: bool = False, epoch: int | None = None
    ) -> None:
        io = plugin_of(trainer)
        assert io and io.fit
        metrics = {name: value.item() for name, value in trainer.callback_metrics.items()}
        metrics |= {"epoch": trainer.current_epoch if epoch is None else epoch, "step": trainer.global_step}
        self._count += 1
        name = f"{self._prefix}_{self._count:06d}"
        # Only this worker can tell Ray of it. One made on a notice lands even so, for the next attempt to adopt.
        options = {"overlap": True, "disposable": not urgent, "urgent": urgent}
        url = urls.join(self._folder, name, self.CHECKPOINT_NAME)
        ticket = self.save(trainer, url, options, between_epochs, metrics=metrics)
        if urgent:
            io.saver.operations.hurry()
            io.saver.operations.await_path(url)  # with training paused, the upload has full priority
        self._saved_at, self._has_progress, self._is_due = time.monotonic(), False, False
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

    def _await_registration(self) -> None:
        if self._has_reported:
            ray.train.get_all_reported_checkpoints(consistency_mode=CheckpointConsistencyMode.COMMITTED)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        run, self._unstarted = self._unstarted, None
        with self._listening:
            if run:  # the checkpoint that it resumed was the run's last
                self._adopt_unregistered(trainer, run)
            self._await_registration()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._listening.close()


def keep_metrics_from_blocking(report: internals.Report) -> None:
    """Ray keeps reports in order, so a plain one would wait for the upload that is ahead of it."""
    if report["checkpoint"] is None and internals.has_unregistered_reports():
        report["checkpoint_upload_mode"] = CheckpointUploadMode.ASYNC
        report["metrics"] = copy.deepcopy(report["metrics"])

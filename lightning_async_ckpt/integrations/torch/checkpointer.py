"""One object for the life of a run in plain PyTorch."""

import time
from collections.abc import MutableMapping
from dataclasses import replace
from types import TracebackType
from typing import Any

from typing_extensions import Unpack

from lightning_async_ckpt.checkpointer.batches import ContinuousBatches
from lightning_async_ckpt.checkpointer.loop import LoopCheckpointer
from lightning_async_ckpt.checkpointer.policies.policy import read_policy_and_settings
from lightning_async_ckpt.checkpointer.saving.run import TrainingRun
from lightning_async_ckpt.checkpointer.step_watch import StepWatch
from lightning_async_ckpt.checkpointer.subject import Extras, Options
from lightning_async_ckpt.core.options import SaveOptions
from lightning_async_ckpt.core.saver import Saver
from lightning_async_ckpt.core.ticket import Ticket
from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.errors import SettingsError
from lightning_async_ckpt.settings import Place, RunKeywords
from lightning_async_ckpt.storage import urls

from ..ray.worker import new_notice, series_at
from .state import PlainState


class Checkpointer(LoopCheckpointer):
    """Saves `state` while training goes on and on SIGTERM, and resumes it when the script runs again.

        state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        with Checkpointer("s3://bucket/run", state) as run:
            for batch in run.continuous(loader, epochs=3):
                ...

    Make it on every rank, after `init_process_group`. `state` holds anything with a `state_dict`, tensors and plain
    values. `start` is a checkpoint at which a new run begins. The other keywords are those of `ContinuousCheckpoint`,
    `torch.load`'s `weights_only`, and the settings.

    In a Ray Train function, Ray hears of each committed checkpoint, and `url=None` means the run's own storage.
    """

    def __init__(
        self,
        url: Place | None,
        state: MutableMapping[str, Any],
        *,
        start: Place | None = None,
        weights_only: bool = True,
        **keywords: Unpack[RunKeywords],
    ) -> None:
        policy, settings = read_policy_and_settings(url, keywords)
        self._plain, self.saver = PlainState.of(state, weights_only), Saver(settings)
        run = TrainingRun(self.saver, Ranks.current(), self._plain.trained)
        series = series_at(run, url, "Checkpointer", self._metrics)
        super().__init__(run, self._save, self._load, series, policy, new_notice(), state, start)
        self._has_loop, self._restored_step = False, 0
        self._watch: StepWatch | None = None

    def continuous(
        self, loader: Any, *, epochs: int | None = None, steps: int | None = None, batches_per_step: int = 1
    ) -> ContinuousBatches:
        """Wraps a DataLoader: restores the last checkpoint, yields the remaining batches, and saves between steps.

            for batch in run.continuous(loader, steps=10_000, batches_per_step=4):

        It ends after `epochs` or `steps`, whichever comes first, and without either it never does.
        """
        self._prepare_loop()
        return ContinuousBatches(self, loader, epochs, steps, batches_per_step)

    def restore(self) -> int:
        """For a loop of another shape. Loads the last checkpoint and its RNG state, and returns the steps done.

            for step in range(run.restore(), 10_000):
                train(batch_for(step))
                run.after_step()

        Leaving the `with` block commits the last step.
        """
        self._prepare_loop()
        self.set_up()
        self.resume_loop()
        self.begin(self.step)
        if record := self.position.loaded:
            record["batches"] = None  # the script finds its place in the data
            self.position.restore(self.data)
        self._watch, self._restored_step = StepWatch(self.run.state, {}), self.step
        return self.step

    def after_step(self) -> None:
        """Call it last in each step. It saves when one is due. On a notice it commits this step and exits with 143."""
        if not self._watch:
            raise SettingsError("Call `restore()` before `after_step()`. A loop over `continuous(...)` needs neither.")
        self.batches += 1
        self._watch.before_batch()
        self.after_loop_batch()

    def after_loop_batch(self) -> None:
        self.run.step(self.step)
        super().after_loop_batch()

    def save(self, name: str) -> Ticket | None:
        """On every rank. Saves the state under a name in the run's folder, or at a URL, and returns at once.

            run.save("best.ckpt")

        Ranks that store something get a ticket. Retention never removes such a checkpoint.
        """
        if self.series.owns(name):
            raise SettingsError(f"{name} is a name of the run's own checkpoints. Choose another.")
        url = name if urls.scheme(name) or name.startswith("/") else urls.join(self.attempt.folder, name)
        return self._save(url, {"global_step": self.step}, {})

    def wait(self) -> None:
        """On every rank. Returns when all saves are committed, and raises CheckpointError if one has failed."""
        self.run.drain()

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if error is None:
                self._end_block()
        except BaseException as own:
            error = own
            raise
        finally:
            if self._watch:
                self._watch.close()
            self.run.exception = error
            try:
                self.run.abandon(resumes_by_itself=self._has_loop) if error else self.run.close()
            finally:
                self.let_go() if self.is_over else self.abandon()

    def _end_block(self) -> None:
        # A step that `after_step` has not followed may be half done.
        if self._watch and not self.run.ranks.any(self._watch.has_stepped):
            self.end_loop(has_trained=self.step > self._restored_step)
        self.run.drain()

    def _prepare_loop(self) -> None:
        if self._has_loop:
            raise SettingsError("A Checkpointer serves one loop: call `continuous(...)` or `restore()`, once.")
        self._has_loop = True
        self.run.start(0)

    def _metrics(self) -> dict[str, Any]:
        """For Ray: the numbers in the state."""
        numbers = {name: value for name, value in self.state.items() if isinstance(value, int | float)}
        return numbers | {"step": self.step}

    def _save(self, url: str, extras: Extras, options: Options) -> Ticket | None:
        run, usual = self.run, SaveOptions(self.step, barrier_follows=True, started=time.perf_counter())
        files = self._plain.collect(run.ranks, extras)
        ticket = run.save(files, url, replace(usual, **options)) if files else None
        run.ranks.barrier()
        return ticket

    def _load(self, place: Place) -> Extras:
        return self._plain.load(self.saver, self.run.ranks, self.saver.access.locate(place))

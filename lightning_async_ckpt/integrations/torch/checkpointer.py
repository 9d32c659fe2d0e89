"""One object for the life of a run in plain PyTorch."""

import time
from collections.abc import MutableMapping
from dataclasses import replace
from types import TracebackType
from typing import Any

from lightning_async_ckpt.checkpointer.batches import ContinuousBatches
from lightning_async_ckpt.checkpointer.policies.budget import DEFAULT, Policy
from lightning_async_ckpt.checkpointer.saving.run import TrainingRun
from lightning_async_ckpt.checkpointer.step_watch import StepWatch
from lightning_async_ckpt.checkpointer.subject import ContinuousSteps, Extras, Subject
from lightning_async_ckpt.core.options import SaveOptions
from lightning_async_ckpt.core.saver import Saver
from lightning_async_ckpt.core.ticket import Ticket
from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.errors import SettingsError
from lightning_async_ckpt.format import catalog
from lightning_async_ckpt.settings import VARIABLE, Place, Settings
from lightning_async_ckpt.storage import urls

from .state import PlainState


class Checkpointer:
    """Saves `state` while training goes on and on SIGTERM, and resumes it when the script runs again.

        state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        with Checkpointer("s3://bucket/run", state) as run:
            for batch in run.continuous(loader, epochs=3):
                ...

    Make it on every rank, after `init_process_group`. `state` holds anything with a `state_dict`, tensors and plain
    values. `start` is a checkpoint at which a new run begins. The other keywords are those of `ContinuousCheckpoint`,
    `torch.load`'s `weights_only`, and the settings of docs/settings.md.
    """

    def __init__(
        self,
        url: Place | None,
        state: MutableMapping[str, Any],
        *,
        start: Place | None = None,
        overhead: float = DEFAULT.overhead,
        upload_interval: float = DEFAULT.upload_interval,
        keep: int = DEFAULT.keep,
        keep_every: int | None = DEFAULT.keep_every,
        allow_changes: bool = False,
        weights_only: bool = True,
        **settings: Any,
    ) -> None:
        self._policy = Policy(overhead, upload_interval, keep, keep_every, allow_changes)
        self._url, self._start, self._state = url, start, PlainState.of(state, weights_only)
        self.saver = Saver(Settings.read(url=url, **settings))
        if not self.saver.settings.url:
            raise SettingsError(f"Checkpointer has no folder. Give it one, or put a URL in {VARIABLE}.")
        self._run = TrainingRun(self.saver, Ranks.current(), self._state.trained)
        self._subject = Subject(self._save, self._load, state, self._run.step)
        self._loop: ContinuousBatches | ContinuousSteps | None = None
        self._watch: StepWatch | None = None
        self._restored_step = 0

    @property
    def step(self) -> int:
        """The steps so far, those before a restart included."""
        return self._loop.step if self._loop else 0

    def continuous(
        self, loader: Any, *, epochs: int | None = None, steps: int | None = None, batches_per_step: int = 1
    ) -> ContinuousBatches:
        """Wraps a DataLoader: restores the last checkpoint, yields the remaining batches, and saves between steps.

            for batch in run.continuous(loader, steps=10_000, batches_per_step=4):

        It ends after `epochs` or `steps`, whichever comes first, and without either it never does.
        """
        self._prepare_loop()
        limits: dict[str, Any] = {"epochs": epochs, "steps": steps, "batches_per_step": batches_per_step}
        self._loop = ContinuousBatches(
            self._run, self._subject, loader, self._url, self._policy, start=self._start, **limits
        )
        return self._loop

    def restore(self) -> int:
        """For a loop of another shape. Loads the last checkpoint and its RNG state, and returns the steps done.

            for step in range(run.restore(), 10_000):
                train(batch_for(step))
                run.after_step()

        Leaving the `with` block commits the last step.
        """
        self._prepare_loop()
        self._loop = loop = ContinuousSteps(self._run, self._subject, self._url, self._policy)
        loop.resume(self._start)
        loop.begin()
        if record := loop.position.loaded:
            record["batches"] = None  # the script finds its place in the data
            loop.position.restore(loop.data)
        self._watch, self._restored_step = StepWatch(self._run.state, {}), loop.step
        return loop.step

    def after_step(self) -> None:
        """Call it last in each step. It saves when one is due. On a notice it commits this step and exits with 143."""
        if not (isinstance(self._loop, ContinuousSteps) and self._watch):
            raise SettingsError("Call `restore()` before `after_step()`. A loop over `continuous(...)` needs neither.")
        self._loop.batches += 1
        self._watch.before_batch()
        self._loop.after_batch()

    def save(self, name: str) -> Ticket | None:
        """On every rank. Saves the state under a name in the run's folder, or at a URL, and returns at once.

            run.save("best.ckpt")

        Ranks that store something get a ticket. Retention never removes such a checkpoint.
        """
        if catalog.CONTINUOUS.fullmatch(name):
            raise SettingsError(f"{name} is a name of the run's own checkpoints. Choose another.")
        folder = self._run.folder or self.saver.access.locate(self.saver.settings.url or "")
        url = name if urls.scheme(name) or name.startswith("/") else urls.join(folder, name)
        return self._save(url, {"global_step": self.step}, {})

    def save_and_stop(self) -> None:
        """From any thread of any rank, once the loop has begun: do as on SIGTERM."""
        if self._loop is None:
            raise SettingsError("There is no loop to stop yet. Call `continuous(...)` or `restore()` first.")
        self._loop.save_and_stop()

    def wait(self) -> None:
        """On every rank. Returns when all saves are committed, and raises CheckpointError if one has failed."""
        self._run.drain()

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if error is None:
                self._finish()
        except BaseException as own:
            error = own
            raise
        finally:
            if self._watch:
                self._watch.close()
            self._run.exception = error
            (self._run.abandon if error else self._run.close)()

    def _finish(self) -> None:
        if isinstance(loop := self._loop, ContinuousSteps) and self._watch:
            # A step that `after_step` has not followed may be half done.
            if self._run.ranks.any(self._watch.has_stepped):
                loop.abandon()
            else:
                loop.end(has_trained=loop.step > self._restored_step)
        elif isinstance(loop, ContinuousBatches):
            loop.close()
        self._run.drain()

    def _prepare_loop(self) -> None:
        if self._loop:
            raise SettingsError("A Checkpointer serves one loop: call `continuous(...)` or `restore()`, once.")
        self._run.start(0)

    def _save(self, url: str, extras: Extras, options: dict[str, Any]) -> Ticket | None:
        run, usual = self._run, SaveOptions(self.step, barrier_follows=True, started=time.perf_counter())
        files = self._state.collect(run.ranks, extras)
        ticket = run.save(files, url, replace(usual, **options)) if files else None
        run.ranks.barrier()
        return ticket

    def _load(self, place: Place) -> Extras:
        return self._state.load(self.saver, self._run.ranks, self.saver.access.locate(place))

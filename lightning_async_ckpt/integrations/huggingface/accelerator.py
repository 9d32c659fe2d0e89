"""The adapter for Accelerate."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lightning_async_ckpt._util.patching import shadowed, wrap
from lightning_async_ckpt.checkpointer.batches import ContinuousBatches
from lightning_async_ckpt.checkpointer.policies.policy import Policy
from lightning_async_ckpt.checkpointer.position.tracker import KEY
from lightning_async_ckpt.checkpointer.saving.run import TrainingRun
from lightning_async_ckpt.checkpointer.series import Series
from lightning_async_ckpt.checkpointer.subject import Extras, Options
from lightning_async_ckpt.core.options import SaveOptions
from lightning_async_ckpt.core.saver import Saver
from lightning_async_ckpt.core.ticket import Ticket
from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.errors import NoCheckpointError, SettingsError, redact
from lightning_async_ckpt.recovery.fallback import load_first_whole
from lightning_async_ckpt.settings import Place, Settings
from lightning_async_ckpt.storage import urls
from lightning_async_ckpt.storage.registry import as_url

from ..ray.worker import new_notice
from . import internals, setups
from .callers import Callers
from .figures import log_with_figures
from .folders import NumberedFolders, exists, fetched
from .loaders import PreparedLoaders
from .loop import AccelerateCheckpointer, PreparedBatches
from .writers import Collect, StockSave

_EXTRAS = f"{KEY}.pt"


class AcceleratorCheckpoints:
    """What `attach` returns for an Accelerator. A relative path lies under the URL, if there is one."""

    def __init__(
        self, accelerator: Any, settings: Settings, url: Place | None, policy: Policy, expects_loop: bool
    ) -> None:
        setups.check_accelerator(accelerator)
        self.saver, self._accelerator, self._url, self._policy = Saver(settings), accelerator, url, policy
        self._models, self._optimizers = (internals.prepared(accelerator, kind) for kind in ("models", "optimizers"))
        self._ranks, self._expects_loop = Ranks.current(), expects_loop
        self._run = TrainingRun(self.saver, self._ranks, setups.state_of(accelerator, self._models, self._optimizers))
        if settings.url:
            self._run.prepare(self.saver.access.locate(settings.url))
        self._callers, self._steps = Callers(self._ranks), 0
        self._numbered: NumberedFolders | None = None
        self._attachment = ExitStack()
        self.loaders = PreparedLoaders(accelerator, self._attachment)
        wrappers = {"prepare": self._prepare, "backward": self._backward, "end_training": self._end_training}
        for name, wrapper in (wrappers | {"save_state": self._save_state, "load_state": self._load_state}).items():
            self._attachment.callback(wrap(accelerator, name, wrapper))
        self._stock_save, self._stock_load = accelerator.save_state.__wrapped__, accelerator.load_state.__wrapped__
        self._prepare(lambda: None)

    def continuous(
        self, loader: Any, *, epochs: int | None = None, steps: int | None = None, start: Place | None = None
    ) -> ContinuousBatches:
        """Wraps a prepared loader: restores the last checkpoint, yields the remaining batches, and saves between steps.

            for batch in attach(accelerator, "s3://bucket/run").continuous(loader, epochs=3):
                with accelerator.accumulate(model):
                    ...

        It ends after `epochs` or `steps`, whichever comes first. `start` is a checkpoint at which a new run begins.
        """

        def save(url: str, extras: Extras, options: Options) -> Ticket | None:
            options = options | {"step": extras["global_step"], "barrier_follows": True}
            ticket = self._save(url, self._ranks.collect, options, extras)
            self._ranks.barrier()
            return ticket

        accelerator, held, self._expects_loop = self._accelerator, self._run.state, False
        schedulers = [each.scheduler for each in internals.prepared(accelerator, "schedulers")()]
        state = {str(index): thing for index, thing in enumerate([*held.modules(), *held.optimizers(), *schedulers])}
        series = Series.at(self.saver, self._url, "continuous", self.saver.settings.url or accelerator.project_dir)
        batches = PreparedBatches(self.loaders.place_of(loader))
        self.loaders.resumes_unasked = True
        loop = AccelerateCheckpointer(self._run, save, self._load, series, self._policy, new_notice(), state, start)
        loop.position.loaders_suit_any_rank = True
        self._attachment.callback(loop.let_go)
        self._attachment.callback(wrap(accelerator, "log", partial(log_with_figures, loop)))
        return ContinuousBatches(loop, batches, epochs, steps, accelerator.gradient_accumulation_steps)

    def wait(self, timeout: float | None = None) -> None:
        """Return when all of this rank's saves are committed. Raises CheckpointError otherwise."""
        self._run.catch_up()
        self._run.guard.fence()
        self.saver.wait(timeout, progress=self._ranks.rank == 0)

    def close(self) -> None:
        """Wait, end the uploader, free its memory, and give the Accelerator its own methods back."""
        self._attachment.close()
        self._run.close()

    def _prepare(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        prepared = original(*arguments, **keywords)
        self.loaders.follow_new()
        if setups.is_deepspeed(self._accelerator) and len(self._models()) > 1:
            setups.refuse("there are several DeepSpeed engines", "Use lightning_async_ckpt.deepspeed.attach on each")
        if self._models() and self._optimizers():
            self._run.start(self._steps)
        return prepared

    def _backward(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """The one call that every loop makes in each step, whatever its optimizer."""
        if self._expects_loop:
            raise SettingsError("With continuous=True, loop over `attach(accelerator, ...).continuous(loader)`.")
        self.loaders.notice_stand_in()
        self._run.step(self._steps)
        result = original(*arguments, **keywords)
        self._steps += self._accelerator.sync_gradients
        return result

    def _end_training(self, original: Callable[[], None]) -> None:
        self._run.close()
        original()

    def _locate(self, place: Place) -> str:
        path, root = os.path.expanduser(place), self.saver.settings.url
        if not root or as_url(path) or os.path.isabs(path) or os.path.normpath(path).startswith(".."):
            return self.saver.access.locate(path)
        return urls.join(self.saver.access.locate(root), *Path(os.path.normpath(path)).parts)

    def _numbered_folders(self) -> NumberedFolders:
        """Those of `automatic_checkpoint_naming`."""
        folder = self._locate(os.path.join(self._accelerator.project_dir, "checkpoints"))
        if not (self._numbered and self._numbered.folder == folder):
            self._numbered = NumberedFolders(self._run, folder, "checkpoint_", "random_states_0.pkl")
            if self._ranks.rank == 0:
                self._numbered.survey()
        return self._numbered

    def _save_state(self, original: Any, output_dir: Place | None = None, *arguments: Any, **keywords: Any) -> Any:
        project, numbered = self._accelerator.project_configuration, None
        if project.automatic_checkpoint_naming:
            url = (numbered := self._numbered_folders()).url(project.iteration)
            if url in numbered:
                raise SettingsError(f"{redact(url)} exists already. Set project_configuration.iteration past it.")
        elif output_dir is None:
            raise SettingsError("save_state needs a folder, unless automatic_checkpoint_naming is on.")
        else:
            url = self._locate(output_dir)
        ticket = self._save(url, partial(self._callers.collect, url), {}, None, *arguments, **keywords)
        project.iteration += 1
        if numbered and ticket and self._ranks.rank == 0:
            numbered.follow(ticket, project.total_limit)
        return url if urls.scheme(url) else Path(url)

    def _save(
        self, url: str, collect: Collect, options: Options, extras: Extras | None, *arguments: Any, **keywords: Any
    ) -> Ticket | None:
        accelerator, project = self._accelerator, self._accelerator.project_configuration
        usual = SaveOptions(started=time.perf_counter())
        engine = self._models()[0] if setups.is_deepspeed(accelerator) else None
        with StockSave(self._run.state, self._ranks, engine, internals.has_save_hooks(accelerator)) as save:
            with shadowed(project, automatic_checkpoint_naming=False, iteration=project.iteration), save.capturing():
                self._stock_save(str(save.scratch), *arguments, **keywords)
            self.loaders.write_places(save.scratch, self._ranks)
            if extras and self._ranks.rank == 0:
                torch.save(extras, save.scratch / _EXTRAS)
            files = save.files(save.scratch, collect)
        return self._run.save(files, url, replace(usual, **options)) if files else None

    def _load_state(self, original: Any, input_dir: Place | None = None, *arguments: Any, **keywords: Any) -> None:
        if input_dir is None and not self._accelerator.project_configuration.automatic_checkpoint_naming:
            raise SettingsError("load_state needs a folder, unless automatic_checkpoint_naming is on.")

        def stored_or_local(place: Place) -> str:
            url = self._locate(place)
            return url if exists(self.saver, url) or not os.path.isdir(place) else os.path.abspath(place)

        def load(url: str) -> Extras:
            return self._load(url, *arguments, **keywords)

        self._run.drain()
        if input_dir is not None:
            load(self._ranks.from_first(partial(stored_or_local, input_dir)))
            return
        newest = iter(self._ranks.from_first(lambda: self._numbered_folders().highest_first()))
        if load_first_whole(self.saver, self._ranks, newest, load, self._run.tiers) is None:
            raise NoCheckpointError(f"There is no checkpoint in {redact(self._numbered_folders().folder)}.")

    def _load(self, place: Place, *arguments: Any, **keywords: Any) -> Extras:
        with fetched(self.saver, self._ranks, self.saver.access.locate(place)) as local:
            self._stock_load(str(local), *arguments, **keywords)
            self.loaders.read_places(local, self._ranks)
            return torch.load(local / _EXTRAS, weights_only=True) if (local / _EXTRAS).exists() else {}

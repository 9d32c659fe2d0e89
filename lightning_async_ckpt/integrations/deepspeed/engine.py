"""Overlapped checkpoints for a DeepSpeed engine without Lightning."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from typing_extensions import Unpack

from lightning_async_ckpt._util.patching import wrap
from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt.checkpointer.batches import ContinuousBatches
from lightning_async_ckpt.checkpointer.loop import LoopCheckpointer
from lightning_async_ckpt.checkpointer.policies.policy import Policy
from lightning_async_ckpt.checkpointer.saving.run import TrainingRun
from lightning_async_ckpt.core.options import SaveOptions
from lightning_async_ckpt.core.saver import Saver
from lightning_async_ckpt.core.ticket import Ticket
from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.errors import NoCheckpointError
from lightning_async_ckpt.format.styles import LIGHTNING_TAG
from lightning_async_ckpt.settings import Place, PolicyKeywords, Settings, SettingsKeywords
from lightning_async_ckpt.sharded.deepspeed import full_file, internals
from lightning_async_ckpt.sharded.deepspeed.format import DeepSpeedFormat
from lightning_async_ckpt.snapshot.capture import RankFiles

from ..ray.worker import new_notice, series_at

_ATTACHED = "_async_checkpoints"
_LOG_EVERY = 10  # steps


def attach(engine: Any, url: Place | None = None, **settings: Unpack[SettingsKeywords]) -> "EngineCheckpoints":
    """On every rank. Makes `engine.save_checkpoint` return at once, and both it and `load_checkpoint` take URLs.

        checkpoints = attach(engine)
        engine.save_checkpoint("s3://bucket/run")

    If `url` is given, it is checked now, and not at the first save. An earlier `attach` of this engine is closed.
    """
    return EngineCheckpoints(engine, Settings.read(url=url, **settings))


class EngineCheckpoints:
    """What `attach` returns: the background saves of one DeepSpeed engine.

        checkpoints = attach(engine, "s3://bucket/run")
        for batch in checkpoints.continuous(loader, epochs=3):
            ...
        checkpoints.close()

    Make the same calls on every rank.
    """

    def __init__(self, engine: Any, settings: Settings) -> None:
        internals.refuse_unsafe_config(internals.config_of(engine))
        if earlier := vars(engine).get(_ATTACHED):
            earlier.close()
        self.saver = saver = Saver(settings)
        self._engine, self._format = engine, DeepSpeedFormat(lambda: engine, engine.device)
        self._run = run = TrainingRun(saver, Ranks.current(), self._format)
        if settings.url:
            run.prepare(saver.access.locate(settings.url))
        run.start(engine.global_steps)
        self._loop: LoopCheckpointer | None = None
        self._attachment = ExitStack()
        self._attachment.callback(vars(engine).pop, _ATTACHED)
        vars(engine)[_ATTACHED] = self
        for name, wrapper in (("save_checkpoint", self._save), ("load_checkpoint", self._load), ("step", self._step)):
            self._attachment.callback(wrap(engine, name, wrapper))

    def _step(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        engine, before = self._engine, self._engine.global_steps
        result = original(*arguments, **keywords)
        self._run.step(step := engine.global_steps)
        if step != before and step % _LOG_EVERY == 0 and self._loop and self._loop.watch.is_running:
            # DeepSpeed draws its own figures against the count of samples too.
            figures = self._loop.watch.figures(self._loop.step + 1)
            events = [(f"checkpoint/{name}", value, engine.global_samples) for name, value in figures.items()]
            if events and engine.monitor.enabled:
                engine.monitor.write_events(events)
        return result

    def _save(
        self,
        original: Callable[..., Any],
        save_dir: Place,
        tag: Any = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        options, ranks = self._options(), self._run.ranks
        consolidates = self.saver.settings.consolidate
        collect: Any = partial(full_file.collect, self._format, self._engine) if consolidates else self._format.collect
        more = {"client_state": client_state or {}, "exclude_frozen_parameters": exclude_frozen_parameters}
        self._hand_over(collect(ranks, tag, save_latest, **more), save_dir, options)
        return True

    def _hand_over(self, files: RankFiles, place: Place, options: SaveOptions) -> Ticket:
        ticket = self._run.save(files, place, options)
        self._run.ranks.barrier()
        return ticket

    def continuous(
        self,
        loader: Any,
        dirpath: Place | None = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        start: Place | None = None,
        **policy: Unpack[PolicyKeywords],
    ) -> ContinuousBatches:
        """Wraps a DataLoader: restores the last checkpoint, yields the remaining batches, and saves between steps.

            for batch in attach(engine, "s3://bucket/run").continuous(loader, epochs=3):

        The other keywords are those of `Checkpointer` and its `continuous`.
        """

        def save(url: str, extras: dict[str, Any], options: dict[str, Any]) -> Ticket:
            # Shards, whatever `consolidate` says: an exact resume needs the optimizer's state.
            chosen = replace(self._options(), **options)
            files = self._format.collect(self._run.ranks, LIGHTNING_TAG, client_state=extras)
            return self._hand_over(files, url, chosen)

        def load(url: str) -> Any:
            return self._engine.load_checkpoint(url)[1]

        read = Policy.read(**policy)
        series = series_at(self._run, dirpath, "continuous")
        self._loop = checkpointer = LoopCheckpointer(self._run, save, load, series, read, new_notice(), start=start)
        self._attachment.callback(checkpointer.let_go)
        return ContinuousBatches(checkpointer, loader, epochs, steps, self._engine.gradient_accumulation_steps())

    def _options(self) -> SaveOptions:
        return SaveOptions(self._engine.global_steps, barrier_follows=True, started=time.perf_counter())

    def _load(
        self, original: Callable[..., Any], load_dir: Place, tag: Any = None, *rest: Any, **keywords: Any
    ) -> tuple[str | None, Any]:
        run, url = self._run, self.saver.access.locate(load_dir)
        run.drain()
        run.verify_tiers()
        with_optimizer = keywords.get("load_optimizer_states", True) and not keywords.get("load_module_only")
        wanted: dict[str, Any] = {"tag": None if tag is None else str(tag), "with_optimizer": with_optimizer}
        try:
            with self.saver.waiting_for(f"{url} to load"):
                if content := full_file.read(run.saver, run.ranks, url, wanted["tag"]):
                    return url, full_file.restore(self._format, self._engine, content, *rest, **keywords)
                with self._format.restoring(run.saver, run.ranks, url, **wanted) as folder:
                    path, client_state = original(folder, None, *rest, **keywords)
        except NoCheckpointError as error:
            if tag is not None:
                raise
            log.warning("%s", error)  # as DeepSpeed does, for scripts that resume if they can
            return None, None
        return path and url, client_state

    def save_consolidated(self, place: Place) -> Ticket | None:
        """Save the module's full state dict as one file, in the background.

            checkpoints.save_consolidated("s3://bucket/weights.pt")

        Call it on every rank. Rank 0 gets the ticket.
        """
        run, options, weights = self._run, self._options(), self._format.full_weights()
        ticket = run.save_file(weights, place, options) if run.ranks.rank == 0 else None
        run.ranks.barrier()
        return ticket

    def wait(self, timeout: float | None = None) -> None:
        """Block until all of this rank's saves are committed. Raises CheckpointError if one has failed."""
        self._run.catch_up()
        self._run.guard.fence()
        self.saver.wait(timeout, progress=self._run.ranks.rank == 0)

    def close(self) -> None:
        """Wait for pending saves, end the uploader, free its memory, and give the engine its original methods back."""
        self._attachment.close()
        self._run.close()

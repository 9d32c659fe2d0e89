"""What the plugin does as a `CheckpointIO`."""

import inspect
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from lightning.fabric.plugins import CheckpointIO, TorchCheckpointIO

from lightning_async_ckpt._util.patching import shadowed
from lightning_async_ckpt.checkpointer.base import BaseCheckpointer
from lightning_async_ckpt.checkpointer.saving.run import TrainingRun
from lightning_async_ckpt.checkpointer.saving.state import TrainingState
from lightning_async_ckpt.core.options import SaveOptions
from lightning_async_ckpt.core.saver import Saver
from lightning_async_ckpt.core.ticket import Ticket
from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.distributed.shared_reads import fetch_together
from lightning_async_ckpt.errors import NotFoundError
from lightning_async_ckpt.format import catalog
from lightning_async_ckpt.restore.buffers import Buffers
from lightning_async_ckpt.settings import Place, Settings
from lightning_async_ckpt.snapshot.capture import RankFiles
from lightning_async_ckpt.storage import urls

from .patches import checkpoint_io_of
from .redirect import Redirects

# Lightning has left this to torch since it has had the argument. Before, it loaded everything.
_WEIGHTS_ONLY = None if "weights_only" in inspect.signature(CheckpointIO.load_checkpoint).parameters else False
_WEB = ("http", "https")


def _keep_on_cpu(storage: Any, location: str) -> Any:
    return storage


class PluginBase(CheckpointIO):
    def __init__(self, settings: Settings) -> None:
        self.saver = Saver(settings)
        self.toggled = False  # installed by the environment variable, in a script that does not know of it
        self.redirects = Redirects()  # the script's own folders, and where the variable sends them
        self.fit: TrainingRun | None = None
        self.checkpointers: list[BaseCheckpointer] = []  # of that `fit`; the first resumes it
        self.fabric_run: TrainingRun | None = None
        self.last_ticket: Ticket | None = None
        # Lightning's calls have no room for these, so `saving` carries them past it.
        self.options = SaveOptions(consolidate=settings.consolidate)
        self._tickets: list[Ticket] | None = None
        self._fetched: dict[str, Buffers] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | dict.fromkeys(("fit", "fabric_run", "last_ticket", "_tickets")) | {"checkpointers": []}

    @property
    def checkpointer(self) -> BaseCheckpointer | None:
        return next(iter(self.checkpointers), None)

    def add_checkpointer(self, checkpointer: BaseCheckpointer) -> None:
        """A ContinuousCheckpoint goes ahead of Ray's callback."""
        self.checkpointers.insert(0 if checkpointer.series.is_rotated else len(self.checkpointers), checkpointer)
        for later in self.checkpointers[1:]:
            later.publisher.give_way_to(self.checkpointers[0].publisher)

    def close_fit(self) -> None:
        run, checkpointers, self.fit, self.checkpointers = self.fit, self.checkpointers, None, []
        with ExitStack() as afterwards:
            for checkpointer in checkpointers:
                afterwards.callback(checkpointer.abandon if run and run.exception else checkpointer.let_go)
            if run and run.exception:
                run.abandon(resumes_by_itself=bool(checkpointers))
            elif run:
                run.close(keep_warm=True)

    @contextmanager
    def saving(self, **options: Any) -> Iterator[list[Ticket]]:
        """Saves in the block get these `SaveOptions`, but an outer `overlap` wins. It gives their tickets."""
        if self.options.overlap is not None:
            options.pop("overlap", None)
        outer, tickets = self._tickets, list[Ticket]()
        with shadowed(self, options=replace(self.options, **options), _tickets=tickets):
            yield tickets
        if outer is not None:
            outer += tickets

    def saving_anew(self, **options: Any) -> AbstractContextManager[None]:
        """For a save that interrupts another's block, and must take none of its options."""
        return shadowed(
            self, options=SaveOptions(consolidate=self.saver.settings.consolidate, **options), _tickets=None
        )

    @contextmanager
    def overlapped(self, overlap: bool = True) -> Iterator[None]:
        """A block in which saves return before their commit, or with `False` after it, inside `fit` or outside.

            with io.overlapped():
                trainer.save_checkpoint("s3://bucket/final.ckpt")

        Call `wait()` later to be sure that they are stored.
        """
        with self.saving(overlap=overlap):
            yield

    def overlaps(self, path: Place) -> bool:
        if self.options.overlap is not None:
            return self.options.overlap
        # A script that does not know of us will open its own local file next.
        return self.fit is not None and not (self.toggled and not urls.scheme(self.saver.access.locate(path)))

    def options_for(self, path: Place, checkpoint: Any) -> SaveOptions:
        step = checkpoint.get("global_step") if isinstance(checkpoint, dict) else None
        step, started = step if type(step) is int else None, self.options.started or time.perf_counter()
        return replace(self.options, step=step, overlap=self.overlaps(path), started=started)

    @contextmanager
    def training_run(self, ranks: Ranks, make_state: Callable[[], TrainingState]) -> Iterator[TrainingRun]:
        """The run that is under way, or one for the saves of this block."""
        if run := self.fit or self.fabric_run:
            yield run
            return
        try:
            yield TrainingRun(self.saver, ranks, make_state())
        finally:
            if not self.saver.operations.tickets:
                self.saver.operations.close(keep_warm=True)

    def hand_over(self, run: TrainingRun, files: RankFiles, path: Place, options: SaveOptions) -> None:
        self.last_ticket = ticket = run.save(files, path, options)
        if self._tickets is not None:
            self._tickets.append(ticket)

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Place, storage_options: Any = None) -> None:
        """Lightning calls this to save one file. `storage_options` replace the plugin's own for this save."""
        options = replace(self.options_for(path, checkpoint), storage_options=storage_options)
        # Outside a run, this rank saves alone, though others may be waiting for it.
        waiting = Ranks.current() if options.barrier_follows and not (self.fit or self.fabric_run) else Ranks()
        with waiting.holding_up_others(), self.training_run(Ranks(), lambda: TrainingState(list, list, None)) as run:
            self.hand_over(run, RankFiles.single(checkpoint, run.state.frozen()), path, options)

    def save_consolidated(self, trainer: Any, path: Place) -> None:
        """Save one file of full weights, without optimizer state, even under DeepSpeed.

            io.save_consolidated(trainer, "s3://bucket/full.ckpt")

        Call it on every rank. `load_from_checkpoint` reads the file.
        """
        with self.saving(consolidate=True):
            trainer.save_checkpoint(path, weights_only=True)

    def redirected(self, path: Place) -> str:
        """Where the variable has sent a path in one of the script's own checkpoint folders."""
        return self.redirects.apply(self.saver.access.locate(path))

    def locate_for_loading(self, path: Place) -> str:
        """Also waits for what is pending there."""
        url, moved = self.saver.access.locate(path), self.redirected(path)
        self.saver.settle(moved)
        if moved != url and os.path.exists(url) and catalog.examine(self.saver.store(moved), moved) is None:
            return url
        return moved

    @contextmanager
    def loading_together(self, ranks: Ranks, path: Place) -> Iterator[None]:
        """On every rank. If all load one file in the block, the job downloads it once."""
        fetched = {}
        if ranks.count > 1:
            url, *others = set(ranks.gather(ranks.together(lambda: self.locate_for_loading(path))))
            if not (others or urls.scheme(url) in _WEB):
                with self.saver.waiting_for(f"{url} to load"):
                    buffers = fetch_together(ranks, self.saver.sources(url), url, range(ranks.count))
                fetched = {url: buffers} if buffers else {}
        with shadowed(self, _fetched=fetched):
            yield

    def load_checkpoint(
        self, path: Place, map_location: Any = _keep_on_cpu, weights_only: bool | None = _WEIGHTS_ONLY
    ) -> Any:
        """Lightning calls this to load one file. It waits for any pending save of `path`, and checks the checksums."""
        if urls.scheme(os.fspath(path)) in _WEB:
            trust = {} if _WEIGHTS_ONLY is False else {"weights_only": weights_only}
            return TorchCheckpointIO().load_checkpoint(os.fspath(path), map_location, **trust)
        url = self.locate_for_loading(path)
        if buffers := self._fetched.pop(url, None):
            return buffers.unpickle(url, map_location, weights_only)
        try:
            return self.saver.load(url, map_location, weights_only)
        except NotFoundError as error:  # stock Lightning names the path as it was given
            if url == str(path):
                raise
            raise NotFoundError(str(error).replace(url, f"{path}, which is {url}")) from None

    def remove_checkpoint(self, path: Place) -> None:
        """Lightning calls this to remove a checkpoint. That happens only once the save before it has committed."""
        (self.fit or self.saver).remove(self.saver.access.locate(path))
        if not (self.fit or self.options.overlap):
            self.saver.settle(path)

    def wait(self, timeout: float | None = None) -> None:
        """Block until every save so far is committed.

            io.wait()
            evaluate("s3://bucket/run/last.ckpt")

        Raises CheckpointError if a save has failed, and WaitTimeoutError after `timeout` seconds.
        """
        self.saver.wait(timeout, progress=True)

    def fence(self) -> None:
        """Wait for deferred copies. Afterwards, no change to any tensor, on any stream, can reach a pending save."""
        self.saver.fence(on_host=True)
        if self.fit:
            self.fit.guard.fence()

    def teardown(self) -> None:
        """Lightning calls this at the end of a stage. Outside `fit`, it waits for all saves and ends the uploader."""
        if self.fit is None:
            self.saver.finish()
        elif self.fit.exception is not None:
            self.close_fit()


def plugin_of(owner: Any) -> PluginBase | None:
    """Of a Trainer, a Fabric or a strategy."""
    io = checkpoint_io_of(owner)
    return io if isinstance(io, PluginBase) else None


def checkpointers_of(trainer: Any) -> list[Any]:
    """There are none while the Tuner, which takes the callbacks out, makes its trial steps."""
    io, present = plugin_of(trainer), [getattr(callback, "checkpointer", None) for callback in trainer.callbacks]
    return [checkpointer for checkpointer in io.checkpointers if checkpointer in present] if io else []


def run_of(trainer: Any) -> TrainingRun | None:
    io = plugin_of(trainer)
    return io.fit if io else None

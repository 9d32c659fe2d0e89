"""The framework-free face of the core: save, load, remove, wait."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch

from .._util.reporting import log, show_log, waiting_for
from ..errors import CheckpointError, NoAnswerError, NoCredentialsError, NotFoundError, OutageError, WaitTimeoutError
from ..format.catalog import examine
from ..format.manifest import Shard
from ..restore import loader
from ..restore.sources import Sources
from ..settings import Place, Settings
from ..snapshot import devices
from ..snapshot.capture import Capture, RankFiles
from ..snapshot.ownership import Ownership
from ..storage.access import Access
from ..storage.base import Features, Store
from ..storage.retry import Retry
from ..tiers.local import LocalTier
from ..tiers.view import TierView
from ..uploader import messages
from . import lifecycle
from .operations import Operations
from .options import SaveOptions
from .ticket import Ticket

# At the start, these point to a wrong setting. A store that answers, if only to say that it is busy, gets more time.
_QUICK_VERDICTS: dict[type[Exception], float] = {NoAnswerError: 2.0, NoCredentialsError: 4.0}
_CHECK_SECONDS = 60.0


class Saver:
    """A `torch.save` that uploads in the background, with no schedule and no resuming.

        with Saver(Settings.read(bandwidth="200MB")) as saver:  # leaving the block waits for the upload
            saver.save(model.state_dict(), "s3://bucket/weights.pt")

    Use it from one thread. Saves, removals and links return at once, and take effect in the order of the calls.
    """

    def __init__(self, settings: Settings | None = None) -> None:
        self.settings = settings = settings or Settings.read()
        self.access = Access(settings.storage_options, settings.filesystem)
        self.tier = LocalTier(settings.spill_dir, settings.spill_limit) if settings.spill_dir else None
        self.view = TierView()  # of what a training run has found in the tiers
        self.features: dict[str, Features] = {}  # of the folders that were checked
        self._failing: dict[int, str] = {}
        if settings.url:
            self.access.locate(settings.url)  # a mistyped one is refused now
        self.operations = Operations(settings, self.access, self.features)
        show_log()
        lifecycle.follow(self)

    def _reset(self) -> None:
        hooks, self.operations = self.operations.hooks, Operations(self.settings, self.access, self.features)
        self.operations.hooks = hooks

    def __reduce__(self) -> tuple[Any, ...]:
        return Saver, (self.settings,), {"hooks": self._own_hooks()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for hook in state["hooks"]:
            self.add_hook(hook)

    def _own_hooks(self) -> list[Callable[[Ticket], object]]:
        return [hook for adder, hook in self.operations.hooks.items() if adder is hook]

    def save(
        self,
        state: Any,
        place: Place,
        *,
        step: int | None = None,
        ownership: Ownership | None = None,
        series: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Ticket:
        """Copy `state` to host memory, and return while it is stored as one `torch.save` file.

            ticket = saver.save({"model": model.state_dict()}, "s3://bucket/step-900.pt", step=900)

        `ownership` names tensors that may be copied after the call returns. With `when_full="supersede"`, this save may
        replace a queued one to the same path or of the same `series`. `storage_options` apply to this save alone.
        """
        options = SaveOptions(step, series=series, storage_options=storage_options, started=time.perf_counter())
        options = replace(options, ownership=ownership or Ownership())
        return self.submit(RankFiles.single(state, options.ownership.frozen), place, options)

    def save_shard(
        self,
        files: Mapping[str, Sequence[Capture]],
        place: Place,
        shard: Shard,
        *,
        step: int | None = None,
        ownership: Ownership | None = None,
        started: float | None = None,
    ) -> Ticket:
        """Save this rank's files of a sharded checkpoint, which is committed once every rank has stored its own.

            shard = Shard(rank, world_size, "deepspeed", tag="checkpoint")
            saver.save_shard({f"rank{rank}.pt": [Capture.of(state)]}, "s3://bucket/last.ckpt", shard, step=900)

        Call `join_run` first. Every rank must make the same saves in the same order.
        """
        options = SaveOptions(step, ownership=ownership or Ownership(), started=started)
        return self.submit(RankFiles(files, shard), place, options)

    def submit(self, files: RankFiles, place: Place, options: SaveOptions) -> Ticket:
        """The way down for every save."""
        return self.operations.save(files, self.access.locate(place), options)

    def remove(self, place: Place) -> Ticket:
        """Remove a checkpoint once the save before this call has committed, and never if that fails."""
        return self.operations.remove(self.access.locate(place))

    def link(self, source: Place, place: Place) -> Ticket:
        """Make `place` show the checkpoint at `source`, once that has committed."""
        return self.operations.link(self.access.locate(source), self.access.locate(place))

    def load(self, place: Place, map_location: Any = None, weights_only: bool | None = None) -> Any:
        """Like `torch.load`, with parallel downloads and checksums. It first waits for any pending save of that path.

            model.load_state_dict(saver.load("s3://bucket/weights.pt", map_location="cpu"))

        Raises FileNotFoundError if there is no such file, and CheckpointError if it cannot be read.
        """
        url = self.access.locate(place)
        self.settle(url)
        sources = self.sources(url)
        try:
            with self.waiting_for(f"{url} to load"):
                return loader.load(sources, url, map_location, weights_only)
        except NotFoundError:
            if found := examine(sources.store, url):
                raise CheckpointError(
                    found.problem
                    or f"{url} is a sharded checkpoint. Load it with the strategy that saved it, or make one file of "
                    "it with `lightning-async-ckpt export`."
                ) from None
            raise

    def check(self, place: Place, features: Features | None = None) -> None:
        """Find out within seconds whether checkpoints can be written in a folder. Raises CheckpointError.

        Given the `features` that another rank has found there, it checks only this rank's access.
        """
        folder = self.access.locate(place)
        seconds = max(min(self.settings.retry_timeout, _CHECK_SECONDS), *_QUICK_VERDICTS.values())
        store = self.access.store(folder).with_retry(Retry(seconds, shorter=_QUICK_VERDICTS, failing=self._failing))
        try:
            with self.waiting_for(f"the check of {folder}"):
                if features:
                    store.check_access(folder)
                self.features[folder] = features or store.check(folder)
        except CheckpointError as error:
            kind = OutageError if isinstance(error, OutageError) else CheckpointError
            raise kind(f"Cannot save checkpoints in {folder}: {error}") from None

    def warm(self, place: Place, size: int, device: torch.device | str | None = None) -> None:
        """Start the uploader, and prepare memory for saves of `size` bytes, so that the first ones are quick too."""
        channel = self.operations.open()
        channel.leases.warm(
            size, devices.platform.device_at(torch.device(device)) if device else None, not self.operations.only_lends
        )
        channel.outbox.connect(self.access.spec(self.access.locate(place)))

    def recover(self, place: Place) -> None:
        """Start uploading what an earlier job left in the local tier for the folder `place`."""
        from ..recovery.left_in_tiers import recover_alone

        recover_alone(self, self.access.locate(place))

    def add_hook(self, hook: Callable[[Ticket], object]) -> None:
        """Call `hook` with the ticket of each save that commits or fails.

            saver.add_hook(lambda ticket: print(ticket.url, ticket.state))

        It runs on the thread that uses this Saver, before the save's error is raised.
        """
        self.operations.hooks[hook] = hook

    def join_run(self, run_id: str) -> None:
        """Before sharded saves, every rank passes the same `new_run_id()`, which no earlier attempt has used."""
        self.operations.join_run(run_id)

    def fence(self, on_host: bool = False) -> None:
        """Wait for deferred copies, so that their tensors may change: on this stream, or with `on_host` on any."""
        self.operations.fence(on_host)

    def pending(self) -> list[Ticket]:
        """The tickets of the saves, removals and links that have not ended yet."""
        return self.operations.tickets.pending()

    def poll(self) -> None:
        """Without waiting, run ended tickets' callbacks. A failure raises CheckpointError, unless `on_error="warn"`."""
        self.operations.poll()

    def settle(self, place: Place) -> None:
        """Wait for whatever is pending at or below one path."""
        self.operations.settle(self.access.locate(place))

    def wait(self, timeout: float | None = None, progress: bool = False) -> None:
        """Block until every save so far is committed. Raises CheckpointError if one fails, or after `timeout` s."""
        self.operations.wait(timeout, progress)

    def finish(
        self, interrupted: bool = False, quiet: bool = False, progress: bool = True, keep_warm: bool = False
    ) -> None:
        """Wait for pending saves, and then end the uploader. Leaving the `with` block calls this.

        `quiet` logs errors instead of raising them. If `interrupted`, the newest save goes first, and the wait ends
        after `grace` seconds.
        """
        operations, deadline = self.operations, time.monotonic() + self.settings.grace
        errors = []
        if operations.channel and (interrupted or quiet):
            operations.channel.outbox.announce(messages.JobFailed())
        try:
            if interrupted:
                operations.hurry()
            while operations.tickets:
                try:
                    self.wait(max(0.0, deadline - time.monotonic()) if interrupted else None, progress)
                except WaitTimeoutError:
                    errors.append(CheckpointError(f"Saves were still pending after grace={self.settings.grace:g} s."))
                    break
                except CheckpointError as error:  # later saves may still land
                    errors.append(error)
        finally:
            operations.close(keep_warm and not (interrupted or quiet))
        for problem in errors[0 if quiet else 1 :]:
            log.error("%s", problem)
        if errors and not quiet:
            raise errors[0]

    def close(self) -> None:
        """End the uploader and free its memory, cancelling pending saves. A later save starts it again."""
        self.operations.close()

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self.finish(interrupted=kind is not None and not issubclass(kind, Exception), quiet=kind is not None)

    # For the adapters.

    def store(self, url: str, seconds: float | None = None, with_tiers: bool = True) -> Store:
        seconds = self.settings.retry_timeout if seconds is None else seconds
        store = self.access.store(url).with_retry(Retry(seconds, failing=self._failing))
        return self.view.over(store) if with_tiers else store

    def sources(self, url: str) -> Sources:
        return Sources(self.store(url), self.settings.concurrency, [self.tier] if self.tier else [])

    def waiting_for(self, what: str) -> AbstractContextManager[None]:
        """Around requests to `store`: if they take long, say so, and why."""
        return waiting_for(lambda: ": ".join([what, *list(self._failing.values())[:1]]))

    def uploader_pids(self) -> list[int]:
        return self.operations.channel.pids() if self.operations.channel else []

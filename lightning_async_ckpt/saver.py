"""The framework-free core: save, load, remove, wait."""

import atexit
import itertools
import os
import sys
import time
import uuid
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from . import critical, housekeeping
from .archive.stamp import Stamp
from .catalog import examine, taken_at
from .errors import CheckpointError, NotFoundError, WaitTimeoutError
from .handover import Handover, Twin
from .local_tier import LocalTier
from .reporting import log, show_log, wait_with_bar
from .restore import loader
from .settings import Settings
from .sharded.rendezvous import Shard
from .snapshot.capture import Capture
from .snapshot.ownership import Ownership
from .storage import urls
from .storage.access import Access, StoreSpec
from .storage.base import Features, Store
from .storage.retry import Retry
from .ticket import Ticket
from .uploader import messages

Place = str | os.PathLike[str]

_CHECK_SECONDS = 2.0


def new_run_id() -> str:
    return uuid.uuid4().hex[:12]


@dataclass(slots=True)
class _Followed:
    ticket: Ticket
    after: Ticket | None = None
    recovered: bool = False


class Saver:
    """Use it from one thread. Saves, removals and links return at once, and take effect in the order issued."""

    def __init__(self, settings: Settings | None = None) -> None:
        self.settings = settings = settings or Settings.read()
        self.access = Access(settings.storage_options, settings.filesystem)
        self.tier = LocalTier(settings.spill_dir, settings.spill_limit) if settings.spill_dir else None
        self.sharers = 1  # the processes on this node that save, and so share its memory
        self.detaches_uploader = False  # where this process's children are killed with it
        self._disposable: str | None = None
        self._features: dict[str, Features] = {}
        self._reset()
        show_log()
        _SAVERS.add(self)

    def _reset(self) -> None:
        self._handover: Handover | None = None
        self._ops = itertools.count(1)
        self._pending: dict[int, _Followed] = {}
        self._ended: deque[_Followed] = deque()
        self._last_write: Ticket | None = None
        self._latest_op: dict[str, int] = {}  # by URL, for those that have been written and not removed
        self._last_committed: str | None = None
        self._twin: Twin | None = None
        self._run, self._sharded_saves = new_run_id(), 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Saver, (self.settings,)

    def _open(self) -> Handover:
        if self._handover is None:
            self._handover = Handover(
                self.settings, self._on_event, self.sharers, "detached" if self.detaches_uploader else "child"
            )
        return self._handover

    def store(self, url: str, seconds: float | None = None) -> Store:
        return self.access.store(url).with_retry(Retry(self.settings.retry_timeout if seconds is None else seconds))

    def check(self, place: Place) -> None:
        """Find out within seconds whether checkpoints can be written in a folder. Raises CheckpointError."""
        folder = self.access.locate(place)
        store = self.store(folder, _CHECK_SECONDS)
        try:
            self._features[folder] = store.check(folder)
        except CheckpointError as error:
            raise CheckpointError(f"Cannot save checkpoints in {folder}: {error}") from None

    def warm(self, place: Place, size: int, device: torch.device | None = None) -> None:
        """Start the uploader, and prepare memory for a save of `size` bytes, so that the first save is quick too."""
        handover = self._open()
        handover.uploader(self.access.spec(self.access.locate(place)))
        handover.arena.warm(size, device if device is not None and device.type == "cuda" else None)

    def join_run(self, run_id: str) -> None:
        """Before sharded saves, every rank passes the same `new_run_id()`, which no earlier attempt has used."""
        self._run, self._sharded_saves = run_id, 0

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
        """Save `state` as one file. With `when_full="supersede"`, it may replace a queued save of its `series`."""
        started, ownership = time.perf_counter(), ownership or Ownership()
        url = self.access.locate(place)
        spec = (Access(storage_options) if storage_options else self.access).spec(url)
        files = {"": [Capture.of(state, ownership.frozen)]}
        stamp = Stamp(uuid.uuid4().hex, step, time.time())
        return self._save(url, spec, files, stamp, None, ownership, series or urls.parent(url), started)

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
        """Save this rank's files of a sharded checkpoint. Every rank makes the same calls in the same order."""
        url = self.access.locate(place)
        self._sharded_saves += 1
        stamp = Stamp(self._last_save_id(), step, time.time())
        started = started or time.perf_counter()
        return self._save(url, self.access.spec(url), files, stamp, shard, ownership or Ownership(), None, started)

    def _last_save_id(self) -> str:
        return f"{self._run}-{self._sharded_saves}"

    def _save(
        self,
        url: str,
        spec: StoreSpec,
        files: Mapping[str, Sequence[Capture]],
        stamp: Stamp,
        shard: Shard | None,
        ownership: Ownership,
        series: str | None,
        started: float,
    ) -> Ticket:
        if not shard and urls.scheme(url) == "s3" and url.count("/") < 3:
            raise CheckpointError(f"{url} is a bucket. Name a file in it, such as {url}/model.ckpt.")
        # DCP's offsets were computed for archives without a comment.
        comment = stamp.comment()
        layout = tuple(
            messages.File(name, tuple(c.archive(b"" if name.endswith(".distcp") else comment) for c in captures))
            for name, captures in files.items()
        )
        storages = [storage for captures in files.values() for capture in captures for _, storage in capture.records]
        ticket = self._issue("save", url, step=stamp.step, rank=shard.rank if shard else 0)
        ticket.size = sum(storage.nbytes() for storage in storages)
        features = next((found for folder, found in self._features.items() if urls.is_inside(url + "/", folder)), None)
        disposable = url == self._disposable
        request = messages.Save(ticket.op, url, spec, features, stamp, layout, shard=shard, disposable=disposable)
        try:
            self._open().save(request, storages, ownership.deferrable, series, self._twin)
        except BaseException:
            if not (self._handover and self._handover.knows(ticket.op)):
                self._pending.pop(ticket.op, None)
            raise
        self._last_write, self._latest_op[url] = ticket, ticket.op
        ticket.pause += time.perf_counter() - started
        return ticket

    def _issue(self, action: Any, url: str, after: Ticket | None = None, **fields: Any) -> Ticket:
        ticket = Ticket(next(self._ops), action, url, **fields)
        self._pending[ticket.op] = _Followed(ticket, after)
        return ticket

    @contextmanager
    def unchanged_state(self) -> Iterator[None]:
        """The caller vouches that no tensor changes inside the block, so saves there share one copy."""
        outer, self._twin = self._twin, self._twin or Twin()
        try:
            yield
        finally:
            self._twin = outer

    @contextmanager
    def disposable(self, place: Place) -> Iterator[None]:
        """Once this process has gone, a save to `place` in the block is abandoned, and all that lies there erased.

        So the caller vouches that no other save ever uses that path.
        """
        outer, self._disposable = self._disposable, self.access.locate(place)
        try:
            yield
        finally:
            self._disposable = outer

    @critical.section()
    def fence(self) -> None:
        """Afterwards, the tensors that were named as deferrable may change again."""
        for op, seconds in (self._handover.fence() if self._handover else {}).items():
            if followed := self._pending.get(op):
                followed.ticket.pause += seconds

    @property
    def last_write(self) -> Ticket | None:
        """The save or link that a removal issued now would depend on."""
        return self._last_write

    def remove(self, place: Place) -> Ticket:
        """Remove a checkpoint once the save before this call has committed, and never if that fails."""
        url, after = self.access.locate(place), self._last_write
        self._latest_op.pop(url, None)
        ticket = self._issue("remove", url, after)
        if self._handover:
            request = messages.Remove(
                ticket.op, url, self.access.spec(url), after.op if after else None, self._last_save_id()
            )
            self._handover.submit(request)
            return ticket
        try:  # nothing is pending, so it is not worth starting an uploader
            housekeeping.remove(self.store(url), url)
            self._on_event(messages.Committed(ticket.op))
        except CheckpointError as error:
            self._on_event(messages.Failed(ticket.op, str(error)))
        return ticket

    def link(self, source: Place, place: Place) -> Ticket:
        """Make `place` show the checkpoint at `source`, once that has committed."""
        url, source = self.access.locate(place), self.access.locate(source)
        handover, after = self._open(), self._latest_op.get(source)
        ticket = self._issue("link", url, self._last_write)
        self._last_write, self._latest_op[url] = ticket, ticket.op
        handover.submit(messages.Link(ticket.op, url, self.access.spec(url), after, source))
        return ticket

    def latest_op(self, url: str) -> int:
        """The `op` of the newest save or link to `url`; 0 if there is none, or a removal came after it."""
        return self._latest_op.get(url, 0)

    def recover(self, place: Place) -> None:
        """Start uploading what an earlier job left in the local tier for the folder `place`."""
        folder = self.access.locate(place)
        entries = [e for e in (self.tier.left_behind() if self.tier else ()) if urls.is_inside(e.url + "/", folder)]
        queued = {followed.ticket.url for followed in list(self._pending.values())}
        # Rank 0's part of a save goes first: the other parts wait for its verdict.
        first_seen = {entry.stamp.save_id: entry.stamp.taken for entry in reversed(entries)}
        for entry in sorted(entries, key=lambda e: (first_seen[e.stamp.save_id], e.shard.rank if e.shard else 0)):
            if entry.url in queued:
                continue
            if taken_at(self.store(entry.url), entry.url, unless=entry.stamp.save_id) >= entry.stamp.taken:
                entry.discard()
                continue
            log.info("Uploading %s, which an earlier run left in %s.", entry.url, entry.folder)
            ticket = self._issue("save", entry.url, step=entry.stamp.step, rank=entry.shard.rank if entry.shard else 0)
            self._pending[ticket.op].recovered = True
            spec, shard = self.access.spec(entry.url), entry.shard
            self._open().submit(
                messages.Save(
                    ticket.op, entry.url, spec, None, entry.stamp, shard=shard, recovered=True, spilled=entry.folder
                )
            )

    def load(self, place: Place, map_location: Any = None, weights_only: bool | None = None) -> Any:
        """`torch.load`, after any pending save of that path. Raises FileNotFoundError or CheckpointError."""
        url = self.access.locate(place)
        self.settle(url)
        concurrency = self.settings.concurrency
        store = self.store(url)
        try:
            return loader.load(store, url, map_location, weights_only, concurrency=concurrency, tier=self.tier)
        except NotFoundError:
            if found := examine(store, url):
                raise CheckpointError(
                    found.problem
                    or f"{url} is a sharded checkpoint. Load it with the strategy that saved it, or make one file of "
                    "a DeepSpeed checkpoint with `lightning-async-ckpt export`."
                ) from None
            raise

    def settle(self, place: Place) -> None:
        """Wait for whatever is pending at or below one path."""
        url = self.access.locate(place)
        self._await([ticket for ticket in self.pending() if urls.is_inside(ticket.url + "/", url)], None)
        self.poll()

    def pending(self) -> list[Ticket]:
        return [followed.ticket for followed in list(self._pending.values())]

    def uploader_pids(self) -> list[int]:
        return self._handover.pids() if self._handover else []

    def _on_event(self, event: messages.Event) -> None:
        """Runs on the listener thread."""
        followed = self._pending.get(event.op)
        if followed is None:
            return
        ticket = followed.ticket
        match event:
            case messages.Progress():
                ticket.done = event.done
            case messages.Notice():
                log.warning("%s", event.text)
            case messages.Dropped():
                ticket.state = "dropped"
            case messages.Failed():
                safe = f" The last committed checkpoint is {self._last_committed}." if self._last_committed else ""
                ticket.error = CheckpointError(f"Could not {ticket.action} {ticket.url}: {event.reason}{safe}")
                ticket.state = "failed"
            case messages.Committed():
                ticket.size = ticket.done = event.size
                ticket.sent, ticket.seconds, ticket.state = event.sent, event.seconds, "committed"
                if ticket.action == "save":
                    self._last_committed = ticket.url
                    if ticket.rank == 0:
                        log.info("%s", ticket.summary())
        if ticket.state != "pending":
            self._ended.append(followed)
            del self._pending[event.op]
            ticket.ended.set()

    @critical.section()
    def poll(self) -> None:
        """Run the callbacks of what has ended. Raises CheckpointError for a failure, unless `on_error="warn"`."""
        first_error = None
        while self._ended:
            followed = self._ended.popleft()
            ticket = followed.ticket
            if ticket.state == "dropped":
                self._carry_over(followed)
            for callback in ticket.callbacks:
                callback(ticket)
            ticket.callbacks.clear()
            if ticket.error and (first_error or followed.recovered or self.settings.on_error == "warn"):
                log.warning("%s", ticket.error)
            elif ticket.error:
                first_error = ticket.error
        if first_error:
            if self._last_write and self._last_write.ended.is_set():
                self._last_write = None
            raise first_error

    def _carry_over(self, followed: _Followed) -> None:
        """A removal whose save was superseded now waits for the save that took its place."""
        ticket, after, successor = followed.ticket, followed.after, self._last_write
        if ticket.action == "save":
            log.info("Skipped %s: a newer checkpoint superseded it.", ticket.url)
        was_superseded = ticket.action == "remove" and after and after.state == "dropped"
        if was_superseded and successor and self.latest_op(ticket.url) < ticket.op < successor.op:
            self.remove(ticket.url)

    def _await(self, tickets: list[Ticket], timeout: float | None, progress: bool = False) -> None:
        if not (tickets and self._handover):
            return
        deadline = float("inf") if timeout is None else time.monotonic() + timeout

        def is_over(seconds: float) -> bool:
            waiting = next((ticket for ticket in tickets if not ticket.ended.is_set()), None)
            left = deadline - time.monotonic()
            if waiting and not waiting.ended.wait(min(seconds, left)) and left <= seconds:
                raise WaitTimeoutError(f"{waiting.url} was not committed in time. Its upload goes on.")
            return waiting is None

        with self.impatient():
            wait_with_bar(tickets, is_over, progress)

    @contextmanager
    def impatient(self) -> Iterator[None]:
        """Inside the block, saves in the local tier give up after `retry_timeout` like any other."""
        handover = self._handover
        if handover:
            handover.announce(messages.Waiting(True))
        try:
            yield
        finally:
            if handover:
                handover.announce(messages.Waiting(False))

    def wait(self, timeout: float | None = None, progress: bool = False) -> None:
        """Return when all that was handed over is committed. Raises CheckpointError otherwise."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while self._pending or self._ended:  # callbacks may issue more
            self._await(self.pending(), deadline and max(0.0, deadline - time.monotonic()), progress)
            self.poll()
        self._last_write = None

    def close(self) -> None:
        """End the uploader and free the arena, cancelling what is pending. A later save starts them again."""
        handover, self._handover = self._handover, None
        if handover is None:
            return
        abandoned = self.pending()
        if abandoned:
            handover.announce(messages.Cancel(None))
        handover.close(timeout=1 if abandoned else 10)
        for ticket in abandoned:
            self._on_event(messages.Failed(ticket.op, "it was cancelled."))
        while abandoned and self._ended:
            if error := self._ended.popleft().ticket.error:
                log.error("%s", error)
        self._last_write = None

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self.finish(interrupted=kind is not None and not issubclass(kind, Exception), quiet=kind is not None)

    def finish(self, interrupted: bool = False, quiet: bool = False, progress: bool = True) -> None:
        """Wait, for at most `grace` seconds if `interrupted`, and close. `quiet` logs errors instead of raising."""
        deadline = time.monotonic() + self.settings.grace
        errors = []
        if self._handover and (interrupted or quiet):
            self._handover.announce(messages.JobFailed())
        try:
            while self._pending or self._ended:
                try:
                    self.wait(max(0.0, deadline - time.monotonic()) if interrupted else None, progress)
                except WaitTimeoutError:
                    errors.append(CheckpointError(f"Saves were still pending after grace={self.settings.grace:g} s."))
                    break
                except CheckpointError as error:  # later saves may still land
                    errors.append(error)
        finally:
            self.close()
        for problem in errors[0 if quiet else 1 :]:
            log.error("%s", problem)
        if errors and not quiet:
            raise errors[0]


_SAVERS: "weakref.WeakSet[Saver]" = weakref.WeakSet()


def _finish_at_exit() -> None:
    cause = getattr(sys, "last_value", None)  # the exception that ended the program
    failed = False
    for saver in list(_SAVERS):
        try:
            saver.finish(isinstance(cause, KeyboardInterrupt), quiet=cause is not None and not hasattr(sys, "ps1"))
        except CheckpointError as error:
            log.error("%s", error)
            failed = True
    if failed:
        # An exception here would leave the exit status at 0.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


def _forget_in_child() -> None:
    for saver in list(_SAVERS):
        saver._reset()


atexit.register(_finish_at_exit)
os.register_at_fork(after_in_child=_forget_in_child)

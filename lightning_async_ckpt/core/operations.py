"""Issue saves, removals and links, and bring their outcomes back to the caller's thread."""

import itertools
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from .._util import critical
from .._util.memory import without_collections
from .._util.reporting import log
from ..commit import retention
from ..errors import CheckpointError, NotFiniteError, OvertakenError
from ..format import styles
from ..format.stamp import Stamp
from ..lineage.attempts import Claim
from ..settings import Settings
from ..snapshot.capture import Capture, RankFiles
from ..snapshot.ownership import Ownership, Regions
from ..snapshot.trained import addresses_of
from ..storage import urls
from ..storage.access import Access
from ..storage.base import Features
from ..storage.registry import StoreSpec
from ..storage.retry import Retry
from ..tiers.entry import Spilled
from ..uploader import messages
from ..uploader.client import Hosting
from ..uploader.finite import TrainedNumbers
from ..uploader.together.wire import SMALLEST_RECORD
from . import lifecycle
from .channel import Channel
from .ledger import Ledger, Removal
from .options import SaveOptions
from .progress import Display, await_all
from .ticket import Ticket
from .tickets import Tickets

_OPS = itertools.count(1)  # for the whole process, since an uploader may serve one saver after another


def new_run_id() -> str:
    """A random ID for `Saver.join_run`. Make it on one rank, and broadcast it to the others."""
    return uuid.uuid4().hex[:12]


@without_collections()
def _lay_out(name: str, captures: Sequence[Capture], stamp: Stamp, options: SaveOptions) -> messages.File:
    comment = stamp.comment() if styles.is_stamped(name) else b""
    layouts = tuple(capture.layout.stamped(comment) for capture in captures)
    if not options.must_be:
        return messages.File(name, layouts)
    storages = [storage for capture in captures for storage in capture.storages]
    starts, sizes = [storage.data_ptr() for storage in storages], [storage.nbytes() for storage in storages]
    addresses = [*addresses_of(options.trained), *(span for capture in captures for span in capture.trained)]
    return messages.File(name, layouts, TrainedNumbers(starts, sizes, addresses, options.must_be != "finite"))


class Operations:
    def __init__(self, settings: Settings, access: Access, features: dict[str, Features]) -> None:
        self._settings, self._access, self._features = settings, access, features
        self.sharers = 1  # the processes on this node that save, and so share its memory
        self.only_lends = False  # it helps with rank 0's uploads, and saves nothing itself
        self.hosting: Hosting = "child"
        self.display: Display = "bar"  # of a wait that shows its progress
        self.hooks: dict[object, Callable[[Ticket], object]] = {}  # by who has added them
        self.claim: Claim | None = None  # while a run that saves continuously is under way
        self.channel: Channel | None = None
        self.ledger, self.tickets = Ledger(_OPS), Tickets()
        self._held_removals: dict[int, Ticket] = {}
        self.join_run(new_run_id())

    def join_run(self, run_id: str) -> None:
        self._run, self._sharded_saves = run_id, 0

    def open(self) -> Channel:
        if self.channel is None:
            self.channel = lifecycle.open_channel(self._settings, self.sharers, self.hosting)
            self.channel.on_event = self.tickets.on_event
        return self.channel

    def save(self, files: RankFiles, url: str, options: SaveOptions) -> Ticket:
        started, shard = options.started or time.perf_counter(), files.shard
        spec = (Access(options.storage_options) if options.storage_options else self._access).spec(url)
        if shard:
            self._sharded_saves += 1
        else:
            spec.backend.check_file_name(url)
        save_id = self._last_save_id() if shard else uuid.uuid4().hex
        stamp = Stamp(save_id, options.step, time.time(), options.author, options.attempt)
        layout = tuple(_lay_out(name, captures, stamp, options) for name, captures in files.files.items())
        storages = files.storages()
        ticket = Ticket(self.ledger.new_op(), "save", url, options.step, shard.rank if shard else 0)
        ticket.for_store, ticket.started_at = options.for_store, stamp.taken
        ticket.size = sum(storage.nbytes() for storage in storages)
        features = next((found for folder, found in self._features.items() if urls.is_within(url, folder)), None)
        request = messages.Save(ticket.op, url, spec, features, stamp, layout, shard=shard)
        request = replace(request, disposable=options.disposable, name_was_free=options.name_was_free)
        request = replace(request, helpers=options.helpers)
        request = replace(request, origin=options.origin, for_store=options.for_store, claim=self._claim_in(spec))
        # Ranks could not agree on which shards to skip.
        may_skip = self._settings.when_full == "supersede" and not shard
        obsolete = self.ledger.replaced_by(url, options.series) if may_skip else []

        def accept() -> None:
            self.tickets.add(ticket)
            if options.for_store:  # no removal may count on any other
                self.ledger.write(ticket.op, url, options.series)

        channel = self.open()
        with channel.paused() if options.overlap is False else nullcontext():
            channel.save(request, storages, options, obsolete, accept)
            ticket.pause += time.perf_counter() - started
            if options.overlap is False:
                self.settle(url)
        return ticket

    def lend(self, url: str, node: messages.Node, snapshot: int, tensors: Regions, ownership: Ownership) -> None:
        """Copy `tensors`, so that this node can send parts of rank 0's save to `url`."""
        found = {(storage := tensor.untyped_storage()).data_ptr(): storage for tensor in tensors.tensors}
        storages = [storage for storage in found.values() if storage.nbytes() >= SMALLEST_RECORD]
        sizes = [storage.nbytes() for storage in storages]
        lend = messages.Lend(self.ledger.new_op(), self._access.spec(url), node, snapshot, sizes)
        self.open().lend(lend, storages, ownership)

    def _claim_in(self, spec: StoreSpec) -> Claim | None:
        """A save to another store must not depend on the run's."""
        return self.claim if self.claim and self.claim.spec == spec else None

    def _last_save_id(self) -> str:
        return f"{self._run}-{self._sharded_saves}"

    def upload(self, entry: Spilled, commit_id: str | None = None) -> Ticket:
        ticket = Ticket(self.ledger.new_op(), "save", entry.url, entry.stamp.step, entry.rank, recovered=True)
        ticket.size = entry.size
        ticket.released.set()
        request = messages.Save(
            ticket.op, entry.url, self._access.spec(entry.url), None, entry.stamp, shard=entry.shard
        )
        self._submit(ticket, replace(request, recovered=True, spilled=entry.folder, commit_id=commit_id))
        return ticket

    def link(self, source: str, url: str) -> Ticket:
        ticket = Ticket(self.ledger.new_op(), "link", url)
        after = self.ledger.link(ticket.op, url, source)
        self._submit(ticket, messages.Link(ticket.op, url, self._access.spec(url), after, source))
        return ticket

    def _submit(self, ticket: Ticket, operation: messages.Operation) -> None:
        channel = self.open()
        channel.outbox.uploader(operation.spec)  # which may fail
        self.tickets.add(ticket)
        channel.submit(replace(operation, claim=self._claim_in(operation.spec)))

    def remove(self, url: str) -> Ticket:
        ticket = Ticket(self.ledger.remove(url), "remove", url)
        self._held_removals[ticket.op] = ticket
        self._send_removals()
        return ticket

    def release(self, hold: int, after_last_write: bool = False) -> None:
        self.ledger.release(hold, after_last_write)
        self._send_removals()

    def _send_removals(self) -> None:
        due, void = self.ledger.take_removals()
        for ticket in filter(None, (self._held_removals.pop(op, None) for op in void)):
            self.tickets.add(ticket)
            self.tickets.on_event(messages.Dropped(ticket.op))
        for removal in due:
            self._send_removal(removal, self._held_removals.pop(removal.op, Ticket(removal.op, "remove", removal.url)))

    def _send_removal(self, removal: Removal, ticket: Ticket) -> None:
        op, url, spec = removal.op, removal.url, self._access.spec(removal.url)
        if self.channel or self._claim_in(spec):
            self._submit(ticket, messages.Remove(op, url, spec, removal.after, self._last_save_id()))
            return
        self.tickets.add(ticket)
        try:  # nothing is pending, so it is not worth starting an uploader
            retention.remove(spec.open().with_retry(Retry(self._settings.retry_timeout)), url)
            self.tickets.on_event(messages.Committed(op))
        except CheckpointError as error:
            self.tickets.on_event(messages.Failed(op, str(error)))

    @critical.section()
    def fence(self, on_host: bool = False) -> None:
        for op, seconds in (self.channel.fence(on_host) if self.channel else {}).items():
            self.tickets.add_pause(op, seconds)

    def hurry(self) -> None:
        """Put the saves of the newest step ahead of all older work."""
        saves = [ticket for ticket in self.tickets.pending() if ticket.action == "save"]
        if saves and self.channel:
            newest = [ticket for ticket in saves if ticket.step is not None and ticket.step == saves[-1].step]
            self.channel.outbox.announce(messages.Hurry(tuple(ticket.op for ticket in newest or saves[-1:])))

    @critical.section()
    def poll(self) -> None:
        first_error: CheckpointError | None = None
        for ticket in self.tickets.take_ended():
            assert ticket.state != "pending"
            self.ledger.end(ticket.op, ticket.state)
            if ticket.state == "dropped" and ticket.action == "save" and ticket.for_store:
                log.info("Skipped %s: a newer checkpoint superseded it.", ticket.url)
            while ticket.callbacks:
                ticket.callbacks.pop(0)(ticket)
            self._send_removals()
            self._run_hooks(ticket)
            if isinstance(ticket.error, NotFiniteError):
                continue  # training goes on, as it would without us; whoever asked for the check reports it
            if isinstance(ticket.error, OvertakenError):
                first_error = first_error or ticket.error
            elif ticket.error and (first_error or ticket.recovered or self._settings.on_error == "warn"):
                log.warning("%s", ticket.error)
            elif ticket.error:
                first_error = ticket.error
        if first_error:
            self.ledger.forgive()
            raise first_error

    def _run_hooks(self, ticket: Ticket) -> None:
        if ticket.action == "save" and ticket.for_store and ticket.state != "dropped":
            for hook in list(self.hooks.values()):
                hook(ticket)

    @contextmanager
    def impatient(self) -> Iterator[None]:
        with self.channel.paused(impatient=True) if self.channel else nullcontext():
            yield

    def await_path(self, url: str) -> None:
        """Like `settle`, but it leaves the outcomes to the next poll."""
        self._await([ticket for ticket in self.tickets.pending() if urls.is_within(ticket.url, url)], None)

    def settle(self, url: str) -> None:
        self.await_path(url)
        self.poll()

    def _await(self, tickets: list[Ticket], timeout: float | None, progress: bool = False) -> None:
        if tickets:
            with self.impatient():
                self.fence()
                await_all(tickets, timeout, self.display if progress else "nothing")

    def wait(self, timeout: float | None, progress: bool) -> None:
        deadline = None if timeout is None else time.monotonic() + timeout
        while self.tickets:  # callbacks may issue more
            self._await(self.tickets.pending(), deadline and max(0.0, deadline - time.monotonic()), progress)
            self.poll()
        self.ledger.forgive()

    def close(self, keep_warm: bool = False) -> None:
        channel, self.channel = self.channel, None
        if channel is None:
            return
        abandoned = self.tickets.pending()
        if keep_warm and not abandoned and self.hosting == "child":
            lifecycle.park(channel)
        else:
            if abandoned:
                channel.outbox.announce(messages.Cancel(None))
            lifecycle.close_channel(channel, timeout=1 if abandoned else 10)
        for ticket in abandoned:
            self.tickets.on_event(messages.Failed(ticket.op, "it was cancelled."))
        for ticket in self.tickets.take_ended() if abandoned else ():
            if ticket.error:
                log.error("%s", ticket.error)
            self._run_hooks(ticket)
        # Nothing tells the next uploader which of these writes failed.
        self.ledger, self._held_removals = Ledger(_OPS), {}

"""Save a model in training: defer what may be copied late, use the tiers, and wait on all ranks together."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch

from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt._util.units import MIB
from lightning_async_ckpt.core.leases import SharedCopy
from lightning_async_ckpt.core.operations import new_run_id
from lightning_async_ckpt.core.options import SaveOptions
from lightning_async_ckpt.core.progress import wait_showing
from lightning_async_ckpt.core.saver import Saver
from lightning_async_ckpt.core.ticket import Ticket
from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.errors import CheckpointError, OutageError
from lightning_async_ckpt.format import catalog
from lightning_async_ckpt.recovery.run_tiers import RunTiers
from lightning_async_ckpt.settings import Place
from lightning_async_ckpt.snapshot import clones, devices
from lightning_async_ckpt.snapshot.capture import RankFiles
from lightning_async_ckpt.snapshot.ownership import Ownership, Regions, bytes_of
from lightning_async_ckpt.storage import urls
from lightning_async_ckpt.uploader.messages import Helpers

from .crew import Crew, machine, own_node
from .fence import Guard
from .folders import check_folder
from .names import Names
from .state import TrainingState

_WORTH_SHARING = 8 * MIB  # of trained parameters; less makes too few parts


class TrainingRun:
    """Make it on every rank. Then `prepare` each folder, `start`, `step` after each step, and `close` or `abandon`."""

    def __init__(self, saver: Saver, ranks: Ranks, state: TrainingState) -> None:
        self.saver, self.ranks, self.state = saver, ranks, state
        self.saves_here = state.is_sharded or ranks.rank == 0
        self.guard, self.names = Guard(saver.fence), Names(saver)
        self.exception: BaseException | None = None  # that is ending the run
        self.tiers: RunTiers | None = None
        self.is_resuming = False  # by a load that can fall back
        self._prepared: list[str] = []
        self._nodes: list[object] = []  # of each rank
        self._crew: Crew | None = None
        self._steps = 0
        self._last_step: int | None = None
        self._shared_copy: SharedCopy | None = None
        self._sharing = ExitStack()
        self._last_link: tuple[str, str, int] | None = None
        saver.operations.sharers, saver.operations.only_lends = 1, not self.saves_here
        if state.is_sharded:
            offers = ranks.gather((new_run_id(), own := machine()))
            saver.join_run(offers[0][0])
            saver.operations.sharers = sum(other == own for _, other in offers)

    def prepare(self, folder: str) -> None:
        """On every rank: fail now if checkpoints cannot be written in `folder`, and find what the tiers hold for it."""
        if folder in self._prepared:
            return
        if not self._prepared:
            offers = self.ranks.gather((self.saver.tier is not None, own_node()))
            self._nodes = [node for _, node in offers]
            self.tiers = self.tiers or RunTiers.of(self.saver, self.ranks, [has_tier for has_tier, _ in offers])
        outage = None
        try:
            check_folder(self.saver, self.ranks, folder, on_all=self.state.is_sharded)
        except OutageError as error:
            if self.tiers is None:
                raise
            outage = error
        if self.tiers:
            self.tiers.survey(folder, outage)
        self._prepared.append(folder)

    def verify_tiers(self) -> bool:
        """On every rank, before a load that cannot fall back. Returns whether a damaged snapshot has been dropped."""
        return bool(self.tiers and not self.is_resuming and self.tiers.recovery.drop_damaged())

    def find_helpers(self, folder: str) -> None:
        """On every rank, once the optimizers exist. The first rank of each other node will help with rank 0's files."""
        if self.state.is_sharded or len(set(self._nodes)) < 2 or self._crew:
            return
        rank, saver = self.ranks.rank, self.saver
        is_wanted = saver.settings.upload_together and self._nodes.index(self._nodes[rank]) == rank
        is_wanted &= bytes_of(p for p in self.state.parameters() if p.requires_grad) >= _WORTH_SHARING
        try:
            is_wanted = is_wanted and saver.access.store(folder).can_invite
        except CheckpointError:  # only rank 0 needs the store
            is_wanted = False
        self._crew = Crew(self.ranks, is_wanted)
        if self._helps:
            self._watch()
            self._warm()

    @property
    def _helps(self) -> bool:
        return bool(self._crew and self._crew.node)

    def lend(self, url: str) -> Helpers | None:
        """On every rank, as rank 0 begins a save to `url`. Returns the `helpers` for its options.

        A helper's copy needs no guard but the optimizer's fence, since rank 0 takes only bytes that match its own.
        """
        helpers = self._crew.next_snapshot() if self._crew else None
        if helpers and self._crew and self._crew.node:
            with self.guard.reading(), suppress(CheckpointError):
                trained = Regions(self.state.trained())
                defers = self.saver.settings.defer != "none" and all(
                    map(self.guard.sees_steps, self.state.optimizers())
                )
                ownership = Ownership(trained if defers else Regions(), needs_all_memory=not self._knows_peak)
                self.saver.operations.lend(url, self._crew.node, helpers.snapshot, trained, ownership)
        return helpers if self.ranks.rank == 0 else None

    def catch_up(self) -> None:
        """Once nothing more is loaded: start uploading what the tiers have and the store has not."""
        for url in self.tiers.recovery.catch_up() if self.tiers else ():
            self.names.add(url)

    def start(self, step: int) -> None:
        """Once the optimizers exist. It prepares the arena from an estimate. Call it again after a load."""
        self._last_step = step
        self._watch()
        self._warm()

    def step(self, step: int) -> bool:
        """After each batch, with the number of optimizer steps so far. Returns whether that number is new.

        Raises CheckpointError if a save has failed.
        """
        self.catch_up()
        self.saver.poll()
        if is_new := step != self._last_step:
            self._last_step, self._steps = step, self._steps + 1
            self._watch()
            if self._steps == 1:  # which has built the optimizers' state
                self._warm()
        return is_new

    def _watch(self) -> None:
        if (self.saves_here or self._helps) and self.saver.settings.defer != "none":
            self.state.watch(self.guard)

    def _warm(self) -> None:
        place = next(iter(self._prepared), self.saver.settings.url or "/")
        if self.saves_here:
            self.saver.warm(place, self.state.expected_size(), self.state.device)
        elif self._helps:
            with suppress(CheckpointError):
                self.saver.warm(place, self.state.expected_size(), self.state.device)

    def save_file(self, value: Any, place: Place, options: SaveOptions) -> Ticket:
        """On one rank."""
        options = replace(options, started=options.started or time.perf_counter())
        return self.save(RankFiles.single(value, self.state.frozen()), place, options)

    def save(self, files: RankFiles, place: Place, options: SaveOptions) -> Ticket:
        """On every rank, if the files are shards. It overlaps unless `options` say otherwise."""
        self.catch_up()
        state, overlaps = self.state, options.overlap is not False
        defer = self.saver.settings.defer if overlaps and self.exception is None else "none"
        optimizers, tensors = ([], []) if defer == "none" else state.deferrable(self.guard)
        with_parameters = defer == "parameters" and state.may_defer_parameters
        with_parameters &= len(optimizers) == len(state.optimizers()) > 0
        deferrable = Regions(tensors + state.parameters() if with_parameters else tensors)
        ownership = Ownership(deferrable, needs_all_memory=not self._knows_peak)
        options = replace(options, ownership=ownership, shared_copy=self._shared_copy)
        if self.tiers:
            options = replace(options, origin=self.tiers.origin(self.saver.access.locate(place), options.number))
        with self.ranks.holding_up_others() if options.barrier_follows else nullcontext():
            ticket = self.saver.submit(files, place, options)
        modules = (module for root in state.modules() for module in root.modules()) if with_parameters else ()
        self.guard.arm(optimizers, modules)
        if self.tiers and options.origin:
            self.tiers.follow(ticket)
        if options.for_store:
            self.names.add(ticket.url)
        if self.exception is None:  # which must not be masked
            self.saver.poll()
        return ticket

    @property
    def _knows_peak(self) -> bool:
        """In the first step, the optimizers' state came only after the activations had gone."""
        return self._steps >= 2

    def has_room_on(self, device: torch.device) -> bool:
        """Whether a second copy of this rank's state provably fits there."""
        found = devices.platform.device_at(device)
        if not (found and self._knows_peak and self.saver.settings.device_clone):
            return False
        return clones.room_on_device(found) >= self.state.expected_size()

    def share_copies(self) -> None:
        """Until `stop_sharing`, no code runs that could change a tensor, so saves share one copy."""
        if self._shared_copy is None:
            self._shared_copy = SharedCopy()
            self._sharing.enter_context(self.guard.reading())

    def stop_sharing(self) -> None:
        self._shared_copy = None
        self._sharing.close()

    def remove(self, url: str) -> Ticket:
        self.names.discard(url)
        return self.saver.remove(url)

    def link(self, source: str, url: str) -> None:
        # On a store a link is a copy, which is not worth making twice.
        link = (source, url, self.saver.operations.ledger.latest_op(source))
        if source != url and link != self._last_link:
            self._last_link = link
            self.names.add(self.saver.link(source, url).url)

    def drain(self, timeout: float | None = None) -> None:
        """On every rank: return when every rank's saves are committed, or raise on all."""
        self.guard.fence()
        saver, ranks = self.saver, self.ranks
        if ranks.count == 1:
            saver.wait(timeout, progress=True)
            return
        errors: list[CheckpointError] = []
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)

        def is_over(seconds: float) -> bool:
            for ticket in saver.pending()[:1]:
                ticket.ended.wait(seconds)
            is_busy = bool(saver.pending())
            if not is_busy and (is_busy := bool(self.tiers and self.tiers.is_copying())):
                time.sleep(seconds / 10)
            try:
                saver.poll()
            except CheckpointError as error:
                errors.append(error)
            # Many short collectives: one long one would outlast the group's timeout, and none would miss a dead rank.
            return not ranks.any((is_busy or bool(saver.pending())) and time.monotonic() < deadline)

        def conclude() -> None:
            saver.wait(None if timeout is None else 0.0)
            if errors:
                raise errors[0]

        with saver.operations.impatient():
            wait_showing(saver.pending(), is_over, saver.operations.display if ranks.rank == 0 else "nothing")
        ranks.together(conclude)

    def _let_go(self) -> None:
        self.stop_sharing()
        if self._crew:
            self._crew.close()
            self._crew = None
        self.guard.close()
        self.state.close()

    def close(self, keep_warm: bool = False) -> None:
        """Wait for this rank's saves, and leave the training state as it was found. Raises CheckpointError."""
        self.catch_up()
        self._let_go()
        is_finished = False
        try:
            self.saver.finish(progress=self.ranks.rank == 0, keep_warm=keep_warm)
            is_finished = True
        finally:
            if self.tiers:
                self.tiers.close(is_finished)

    def abandon(self, resumes_by_itself: bool = False) -> None:
        """After `exception`: let pending saves land, without raising over the cause."""
        saver = self.saver
        interrupted = not isinstance(self.exception, Exception) or (resumes_by_itself and self._tiers_are_enough())
        try:
            with _interruptible():
                self._let_go()
                if interrupted and saver.pending():
                    log.warning(
                        "Waiting up to %g s for pending checkpoints. Ctrl-C abandons them.", saver.settings.grace
                    )
                saver.finish(interrupted, quiet=True, progress=self.ranks.rank == 0)
        except KeyboardInterrupt:
            saver.close()
            log.warning("Abandoned the pending checkpoints.")
        finally:
            if self.tiers:
                self.tiers.close(is_finished=False)

    def _tiers_are_enough(self) -> bool:
        """A continuous run goes on from the tiers, so a slow or dead store must not keep the failed job alive."""
        saves = [urls.name(ticket.url) for ticket in self.saver.pending() if ticket.action == "save"]
        return bool(self.tiers) and all(map(catalog.CONTINUOUS.fullmatch, saves))


@contextmanager
def _interruptible() -> Iterator[None]:
    """A framework may ignore Ctrl-C from the first one on, as Lightning does."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        yield
        return
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        yield
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)

"""One run's use of the nodes' tiers."""

import threading
from collections.abc import Callable
from dataclasses import replace

from .._util.reporting import log
from ..core.saver import Saver
from ..core.ticket import Ticket
from ..distributed.nodes import nodes_by_tier
from ..distributed.ranks import Ranks
from ..errors import OutageError, SettingsError
from ..lineage.record import Record
from ..storage import urls
from ..tiers.entry import Origin, Spilled
from ..tiers.peers import Peers, keepers
from ..tiers.view import TierView
from .left_in_tiers import Recovery


class RunTiers:
    """Make it on every rank."""

    def __init__(self, saver: Saver, ranks: Ranks) -> None:
        assert saver.tier
        self._saver, self._tier, copies = saver, saver.tier, saver.settings.peer_copies
        self._rank, nodes = ranks.rank, nodes_by_tier(ranks, saver.tier)
        self._is_in_memory = saver.tier.is_in_memory()
        others = len(set(nodes)) - 1
        if copies > others and ranks.rank == 0:
            problem = f"there are only {others + 1} nodes" if others else "all ranks share one tier"
            log.info("peer_copies=%d, but %s, so each snapshot gets %d.", copies, problem, others)
        self._peers = Peers(saver.tier, keepers(nodes, ranks.rank, copies)) if others else None
        self.recovery = Recovery(saver, ranks, saver.tier, nodes, self._peers)
        self._origins: dict[str, Origin] = {}
        self._copying: set[Ticket] = set()
        self._retiring: threading.Thread | None = None

    @classmethod
    def of(cls, saver: Saver, ranks: Ranks, have_one: list[bool]) -> "RunTiers | None":
        if any(have_one) and not all(have_one):
            raise SettingsError(f"Rank {have_one.index(False)} has no spill_dir. Give one to every rank, or to none.")
        return cls(saver, ranks) if saver.tier else None

    def survey(self, folder: str, outage: OutageError | None) -> None:
        self._origins[folder] = self.recovery.survey(folder, outage)

    def carry(self, folder: str, record: Record) -> None:
        """From now on the folder's entries hold the `record`."""
        self._origins[folder] = replace(self._origins[folder], record=record.encode())

    def origin(self, url: str, number: int) -> Origin | None:
        folder = max((folder for folder in self._origins if urls.is_within(url, folder)), key=len, default=None)
        origin = self._origins.get(folder or "")
        return replace(origin, number=number) if origin and origin.run else None

    def follow(self, ticket: Ticket) -> None:
        """In the background, copy a save to the peers once it is in this node's tier."""
        if self._peers and self._peers.keepers:
            self._copying.add(ticket)
        threading.Thread(target=self._follow, args=(ticket,), daemon=True).start()

    def _follow(self, ticket: Ticket) -> None:
        ticket.released.wait()
        peers = self._peers if ticket in self._copying else None
        try:
            if peers and ticket.spilled:
                peers.copy(ticket.spilled)
        finally:
            self._copying.discard(ticket)
        ticket.ended.wait()
        if ticket.state == "committed" and ticket.for_store:
            for folder, origin in list(self._origins.items()):
                if urls.is_within(ticket.url, folder):
                    self._origins[folder] = replace(origin, follows_commit=True)
            if peers and ticket.spilled:
                peers.announce_upload(ticket.spilled)

    def is_copying(self, ticket: Ticket | None = None) -> bool:
        return ticket in self._copying if ticket else bool(self._copying)

    def retire(self, folder: str, attempt: int, before: float, wait: bool = False) -> None:
        """Delete the folder's rolling snapshots up to a number, and those of attempts before this `attempt`."""
        own = self._origins[folder].attempt

        def is_obsolete(entry: Spilled) -> bool:
            if not (entry.origin and entry.is_rolling and entry.origin.folder == folder):
                return False
            return entry.origin.number < before if entry.origin.attempt == own else entry.stamp.attempt < attempt

        self._evict(own, is_obsolete, wait)

    def drop(self, folder: str, number: int) -> None:
        """Delete this node's part of a snapshot that another rank has refused."""
        origin = self._origins[folder]
        self._evict(
            origin.attempt, lambda e: bool(e.origin and (e.origin.attempt, e.origin.number) == (origin.attempt, number))
        )

    def _evict(self, attempt: str, is_obsolete: Callable[[Spilled], bool], wait: bool = False) -> None:
        earlier = self._retiring

        def has_live_slot(entry: Spilled) -> bool:
            return bool(self._is_in_memory and entry.origin and entry.origin.attempt == attempt and entry.is_in_slot())

        if self._is_in_memory:  # at once, since the next snapshot needs the slot. It frees no pages, so it is quick.
            self._tier.evict_all(lambda entry: is_obsolete(entry) and entry.rank == self._rank and has_live_slot(entry))

        def evict() -> None:
            if earlier:
                earlier.join()
            self._tier.evict_all(lambda entry: is_obsolete(entry) and not has_live_slot(entry))

        self._retiring = threading.Thread(target=evict, daemon=True)  # freeing a gigabyte takes longer than a snapshot
        self._retiring.start()
        if wait:
            self._retiring.join()

    def close(self, is_finished: bool) -> None:
        """If the run `is_finished`, the store has all that was meant for it, and the tier need not."""
        self._saver.view = TierView()
        if self._peers:
            self._peers.close()

        def is_spent(entry: Spilled) -> bool:
            is_ours = entry.origin and entry.origin.folder in self._origins and not entry.is_rolling
            return bool(is_ours and (entry.is_copy or entry.is_uploaded()))

        if is_finished:
            self._tier.evict_all(is_spent)

"""What earlier attempts have left in the nodes' tiers: resume from it at once, and let the store catch up later."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from .._util.reporting import log
from ..commit.rendezvous import name_ranks
from ..core.operations import new_run_id
from ..core.saver import Saver
from ..core.ticket import Ticket
from ..distributed.ranks import Ranks
from ..errors import CheckpointError, CorruptCheckpointError, NotFoundError, OutageError, redact
from ..format import styles
from ..storage import urls
from ..storage.base import Reader
from ..tiers.entry import Origin, Spilled
from ..tiers.local import LocalTier
from ..tiers.peers import Peers
from ..tiers.slot_files import TierStore
from ..tiers.survey import Held, StoredRuns, TierSave, Verdict, group
from ..tiers.view import TierView

# DeepSpeed reads any other file, such as an expert's, between its collectives, where one rank cannot stop the others.
_READ_AHEAD = re.compile(r"(bf16_)?(zero_pp_rank_\d+_)?mp_rank_\d+_(model|optim)_states\.pt")


class Recovery:
    """Make it on every rank. From `survey` until `catch_up`, the saver's stores show the tiers' saves as their own."""

    def __init__(self, saver: Saver, ranks: Ranks, tier: LocalTier, nodes: list[int], peers: Peers | None) -> None:
        self._saver, self._ranks, self._tier, self._nodes, self._peers = saver, ranks, tier, nodes, peers
        self._node, self._attempt = nodes[ranks.rank], ranks.gather(new_run_id())[0]
        self._saves: dict[str, TierSave] = {}
        self._to_upload: dict[str, TierSave] = {}
        self._unverified: list[list[TierSave]] = []  # each folder's, if the newest is left for the load to check
        self._outages: list[tuple[OutageError, list[TierSave]]] = []  # and the saves by which the run goes on
        self.tickets: list[Ticket] = []  # of this rank's share of the catching up

    def survey(self, folder: str, outage: OutageError | None) -> Origin:
        """On every rank. Raises the `outage` unless the tiers hold a whole save for the folder."""
        ranks = self._ranks
        found = group(held for own in ranks.gather(self._inventory(folder)) for held in own)
        saves = [self._saves.get(save.first.stamp.save_id, save) for save in found]
        new = [save for save in saves if save.first.stamp.save_id not in self._saves]
        if outage is None:
            origin, verdicts = ranks.from_first(lambda: self._ask_store(folder, new))
            for save, verdict in zip(new, verdicts, strict=True):
                save.verdict = verdict
        self._verify_newest(new, may_leave_to_load=True)
        if outage is not None:
            origin = self._without_store(folder, saves, new, outage)
            self._outages.append((outage, saves))
        for save in new:
            self._saves[save.first.stamp.save_id] = save
            self._act_on(save)
        if ranks.rank == 0 and any(save.verdict == Verdict.FOREIGN for save in new):
            log.warning("The run in %s has been deleted, so its snapshots in the tiers are dropped.", redact(folder))
        return origin

    def upload_own_parts(self, folder: str) -> None:
        """For a saver that knows no other rank: it takes it that they upload the parts that this node lacks."""
        saves = group(held for held in self._inventory(folder) if not held.entry.is_copy)
        verdicts = StoredRuns(self._saver.store(folder, with_tiers=False)).judge_all(saves)
        for save, verdict in zip(saves, verdicts, strict=True):
            save.verdict = Verdict.PARTLY_STORED if verdict == Verdict.INCOMPLETE else verdict
            self._saves[save.first.stamp.save_id] = save
            self._act_on(save)
        self.catch_up()

    def _inventory(self, folder: str) -> list[Held]:
        entries = self._tier.entries() if self._node == self._ranks.rank else ()
        return [
            Held(entry, self._node, entry.is_uploaded(), entry.is_in_use())
            for entry in entries
            if urls.is_within(entry.url, folder) and entry.is_present()
        ]

    def _ask_store(self, folder: str, saves: list[TierSave]) -> tuple[Origin, list[Verdict]]:
        runs = StoredRuns(self._saver.store(folder, with_tiers=False))
        with self._saver.waiting_for(f"the list of {folder}"):
            verdicts = runs.judge_all(saves)
            # Tiers on nodes that are not in this job must not pass for the new run's either.
            origins = [save.first.origin for save in saves if save.first.origin]
            is_emptied = any(
                o.folder == folder and o.run == runs.marker(folder) and runs.is_deleted(o) for o in origins
            )
            run = runs.mark(folder, self._saver.features[folder], anew=is_emptied)
            return Origin(folder, run, runs.has_files(folder), self._attempt), verdicts

    def _without_store(self, folder: str, saves: list[TierSave], new: list[TierSave], outage: OutageError) -> Origin:
        runs = {origin.folder: origin for origin in _origins_despite(outage, saves)}  # the newest of each folder
        for save in new:
            if (origin := save.first.origin) and origin.run != runs.get(origin.folder, origin).run:
                save.verdict = Verdict.OLD
            elif any(held.is_uploaded for held in save.copies):
                save.verdict = Verdict.STORED
        self._saver.view.unreachable.append(folder)
        if self._ranks.rank == 0:
            log.warning("%s The run goes on from the tiers, and uploads when the store is back.", outage)
        return replace(runs.get(folder) or Origin(folder, "", False, ""), attempt=self._attempt, number=0, record="")

    def _verify_newest(self, saves: list[TierSave], may_leave_to_load: bool = False) -> None:
        """A damaged part gives way to its copy, and a save without a sound one to the save before it."""
        while usable := [save for save in saves if save.is_usable]:
            newest = [save for save in usable if save.first.stamp.step == usable[-1].first.stamp.step]
            in_use = [held for save in newest for rank in save.parts for held in self._in_use(save, rank)]
            own = [held.entry for held in in_use if self._worker_for(held) == self._ranks.rank]
            left = {save.first.stamp.save_id for save in newest if may_leave_to_load and _load_checks(save)}
            found = self._ranks.gather(self._ranks.together(partial(_discard_damaged, own, left)))
            damaged = {(self._nodes[rank], folder) for rank, folders in enumerate(found) for folder in folders}
            if not damaged:
                self._unverified += [saves] if left else []
                return
            for copies in (copies for save in newest for copies in save.parts.values()):
                copies[:] = [held for held in copies if (held.node, held.entry.folder) not in damaged]

    def drop_damaged(self) -> bool:
        """On every rank: verify what `survey` has left for a load to check. Returns whether the view has changed."""
        has_changed = False
        while self._unverified:
            saves = self._unverified.pop()
            counts = [len(save.copies) for save in saves]
            self._verify_newest(saves)
            for save, count in zip(saves, counts, strict=True):
                if len(save.copies) < count:
                    has_changed = True
                    self._to_upload.pop(save.first.stamp.save_id, None)
                    self._act_on(save)
        if has_changed:
            for outage, saves in self._outages:
                _origins_despite(outage, saves)
            self._saver.view.files.clear()
            for save in filter(lambda save: save.is_usable, self._saves.values()):
                self._saver.view.add(save, self._open)
        return has_changed

    def _in_use(self, save: TierSave, rank: int) -> list[Held]:
        """The copies of a part that some rank will read: the first, and one on the node that needs it most."""
        needing = self._nodes[rank : rank + 1] if save.first.shard else self._nodes
        return [held for index, held in enumerate(save.parts[rank]) if index == 0 or held.node in needing]

    def _worker_for(self, held: Held) -> int:
        """The rank that verifies, serves and uploads it."""
        members = [rank for rank, node in enumerate(self._nodes) if node == held.node]
        return held.entry.rank if held.entry.rank in members else members[held.entry.rank % len(members)]

    def _open(self, copies: list[Held], name: str, url: str) -> Reader:
        held = next((held for held in copies if held.node == self._node), copies[0])
        if held.node != self._node and self._peers:
            return self._peers.open(self._worker_for(held), held.entry, name, url)
        try:
            return TierStore().open(held.entry.path(name))
        except NotFoundError:
            raise CorruptCheckpointError(f"{url} has vanished from {held.entry.folder}.") from None

    def _act_on(self, save: TierSave) -> None:
        first, own = save.first, [held.entry for held in save.copies if self._worker_for(held) == self._ranks.rank]
        if save.verdict == Verdict.AHEAD and save.missing:
            save.verdict = Verdict.INCOMPLETE
        if save.verdict == Verdict.INCOMPLETE and self._ranks.rank == 0:
            log.warning("Dropped %s: no tier has the part of %s.", redact(first.url), name_ranks(save.missing))
        for entry in own:
            if save.verdict == Verdict.STORED:
                entry.mark_uploaded()
            elif save.verdict in (Verdict.REPLACED, Verdict.FOREIGN, Verdict.INCOMPLETE):
                self._tier.evict(entry.folder)
        if save.is_usable:
            self._saver.view.add(save, self._open)
        is_under_way = all(copies[0].is_in_use for copies in save.parts.values() if copies)
        if save.verdict in (Verdict.AHEAD, Verdict.PARTLY_STORED) and not (first.is_rolling or is_under_way):
            self._to_upload[first.stamp.save_id] = save

    def _ahead(self, matches: Callable[[str], bool]) -> list[TierSave]:
        return [save for save in self._saves.values() if save.verdict == Verdict.AHEAD and matches(save.first.url)]

    def is_ahead(self, url: str) -> bool:
        """Whether the checkpoint at `url` was found in the tiers, and not in the store."""
        return bool(self._ahead(url.__eq__))

    def records(self, folder: str) -> list[str]:
        """Those that the usable snapshots of the folder's run carry."""
        origins = (save.first.origin for save in self._saves.values() if save.is_usable)
        return [origin.record for origin in origins if origin and origin.folder == folder and origin.record]

    def adopt(self, url: str) -> None:
        """On every rank: the run has resumed from `url`, so the store must get it."""
        for save in self._ahead(url.__eq__)[-1:]:
            self._to_upload[save.first.stamp.save_id] = save

    def catch_up(self) -> list[str]:
        """On every rank, once nothing more is loaded. It starts the uploads, and returns their URLs."""
        saves = sorted(self._to_upload.values(), key=lambda save: save.first.stamp.order)
        self._saver.view, self._to_upload, self._unverified, self._outages = TierView(), {}, [], []
        for save in saves:
            # Under a new id, nothing that the earlier attempt has left or still does can touch this commit.
            commit_id = None if save.missing else f"{self._attempt}-{list(self._saves).index(save.first.stamp.save_id)}"
            if self._ranks.rank == 0:
                log.info("Uploading %s, which an earlier run left in the tiers.", redact(save.first.url))
            for held in (copies[0] for _, copies in sorted(save.parts.items()) if copies):
                if self._worker_for(held) == self._ranks.rank:
                    self.tickets.append(self._saver.operations.upload(held.entry, commit_id))
        return [save.first.url for save in saves]


def recover_alone(saver: Saver, folder: str) -> None:
    if saver.tier:
        Recovery(saver, Ranks(), saver.tier, [0], None).upload_own_parts(folder)


def _origins_despite(outage: OutageError, saves: list[TierSave]) -> list[Origin]:
    """Raises the `outage` if the tiers hold nothing to go on from."""
    if origins := [save.first.origin for save in saves if save.is_usable and save.first.origin]:
        return origins
    raise outage


def _load_checks(save: TierSave) -> bool:
    """Whether a resume checks every byte that it uses, and all ranks hear of any damage. An upload checks again."""
    shard = save.first.shard
    if shard and shard.style == styles.DEEPSPEED.name:
        names = [name for held in save.copies for name in held.entry.files]
        return save.first.is_rolling and all(map(_READ_AHEAD.fullmatch, names))
    return save.first.is_rolling and (not shard or shard.style == styles.DCP.name)


def _discard_damaged(entries: list[Spilled], left_to_load: set[str]) -> list[str]:
    damaged = []
    for entry in entries:
        try:
            if not (entry.stamp.save_id in left_to_load and entry.has_sound_frames()):
                entry.verify()
        except CheckpointError as error:
            log.warning("A snapshot in the tier is damaged, and is dropped: %s", error)
            entry.discard()
            damaged.append(entry.folder)
    return damaged

"""The work of one save, removal or link, stage by stage."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

from ..commit import retention
from ..commit.receipts import Receipt
from ..commit.rendezvous import PeerFailedError, Rendezvous, kind_of
from ..errors import (
    CheckpointError,
    CorruptCheckpointError,
    NotFiniteError,
    OvertakenError,
    TransientStoreError,
    redact,
)
from ..format import catalog, styles
from ..storage import urls
from ..storage.base import Features, Store
from ..storage.heartbeat import Heartbeat
from ..storage.local import LocalStore
from ..storage.retry import Retry
from ..tiers.entry import Spilled, erase, lock, unlock
from ..tiers.slot_files import SlotStore
from . import sources
from .context import JobContext
from .messages import Begun, Committed, Consumed, Dropped, Link, Notice, Progress, Released, Remove, Save
from .scheduler import Stage
from .transfer import Throttle, Transfer


class RetentionJob:
    """A removal or a link."""

    first_stage = Stage.COMMIT

    def __init__(self, request: Remove | Link, context: JobContext) -> None:
        self._request, self._context, self.url = request, context, request.url
        self._issued = time.time()
        self.retry = Retry(context.shared.settings.retry_timeout)

    def run(self, stage: Stage) -> Committed | Dropped:
        request, tier = self._request, self._context.tier
        store = request.spec.open().with_retry(self.retry)
        with self._context.order.turn(request.op, request.url) as is_newest:
            if not is_newest:
                return Dropped(request.op)
            if request.claim:
                request.claim.check(store)
            if isinstance(request, Link):
                retention.link(store, request.source, request.url)
            else:
                retention.remove(store, request.url, request.last_save_id)
                if tier:
                    tier.forget(request.url, self._issued)
        return Committed(request.op)

    def trouble(self) -> str | None:
        return self.retry.trouble()

    def clean_up(self, error: Exception) -> str:
        return ""


class SaveJob:
    def __init__(self, save: Save, context: JobContext) -> None:
        self._save, self._context, self.url = save, context, save.url
        self._settings = context.shared.settings
        self._label = f"{save.commit_id or save.stamp.save_id}.{save.shard.rank if save.shard else 0}"
        self.retry = Retry(self._settings.retry_timeout, extend=self._may_keep_trying)
        if save.features:  # the trainer's check has shown that the settings are right
            self.retry = replace(self.retry, shorter={})
        self.ring = None
        if save.ring_size:
            self.ring = sources.Ring(context.arena, save.ring_size, lambda n: context.emit(Consumed(save.op, n)))
        # A URL with a password in it must not be written down.
        spills = context.tier and not (save.spilled or save.receipt or save.failure) and redact(save.url) == save.url
        self.first_stage = self._stage = Stage.SPILL if spills or not save.for_store else Stage.UPLOAD
        self._spills, self._receipt = spills, save.receipt
        self._spilled: Spilled | None = None
        self._failure = CheckpointError(save.failure) if save.failure else None  # of which other ranks must hear
        self._lock = lock(save.spilled) if save.spilled else None
        if save.slot and (folder := os.path.dirname(save.slot)) not in context.slot_locks:
            context.slot_locks[folder] = lock(folder)
        self._transfers: list[Transfer] = []
        self._stored: list[str] = []
        self._heartbeat: Heartbeat | None = None
        self._rendezvous: Rendezvous | None = None
        self._size = self._done = 0
        self._started = self._reported = 0.0

    def run(self, stage: Stage) -> Committed | Dropped | None:
        self._stage = stage
        self.retry.check()
        if not self._save.for_store:
            return self._only_spill()
        return {Stage.SPILL: self._spill, Stage.UPLOAD: self._upload, Stage.COMMIT: self._commit}[stage]()

    def trouble(self) -> str | None:
        awaited = self._rendezvous and self._rendezvous.awaited
        return self.retry.trouble() or (f"{self.url} waits for {awaited}." if awaited else None)

    def lose_trainer(self) -> None:
        if self.ring:
            self.ring.feed(None)
        if self._save.disposable:
            self.retry.cancel()

    def _contents(self) -> list[sources.Content]:
        save = self._save
        if self._spilled:
            return [sources.on_disk(name, self._spilled.path(name)) for name in self._spilled.files]
        if self.ring:
            return sources.in_ring(save.files, self.ring)
        return sources.in_arena(save.files, self._memory, save.offsets or ())

    @cached_property
    def _memory(self) -> memoryview:
        try:
            return sources.mapped(self._save.slot) if self._save.slot else self._context.arena
        except FileNotFoundError:
            raise CheckpointError(f"{self._save.slot}, which held its snapshot, has been deleted.") from None

    def _slot_to_adopt(self) -> str | None:
        """A save for the store would keep its slot for too long. A stock loader needs a folder of real files."""
        save = self._save
        return None if save.for_store or (save.shard and save.shard.style == styles.FOLDER.name) else save.slot

    def _only_spill(self) -> Committed | Dropped:
        save, started = self._save, time.monotonic()
        if self._spills:
            self._spill()
        if self._failure:
            raise self._failure
        self._unlock()
        if not (self._spilled or save.spilled):
            return Dropped(save.op)
        return Committed(save.op, self._spilled.size if self._spilled else 0, 0, time.monotonic() - started)

    def _spill(self) -> None:
        save, tier, contents = self._save, self._context.tier, self._contents()
        assert tier
        folder, slot = None, self._slot_to_adopt()
        try:
            reserved = tier.reserve(self._label, sum(content.size for content in contents), is_there=bool(slot))
            if reserved is None:
                self._could_not_spill("it does not fit in spill_limit or on the disk.")
                return
            folder, self._lock = reserved
            entry = Spilled(folder, save.url, save.stamp, {}, save.shard, save.origin)
            unthrottled = replace(self._context.shared, throttle=Throttle(None))
            disk = (SlotStore(slot, self._memory) if slot else LocalStore()).with_retry(self.retry)
            for content in contents:
                transfer = Transfer(
                    unthrottled, disk, Features(), entry.path(content.name), content, on_progress=self._moved
                )
                transfer.send()
                entry.files[content.name] = transfer.commit()
            entry.write()
        except (OSError, CheckpointError) as error:
            if folder:
                erase(folder)
            if isinstance(error, NotFiniteError):
                self._failure = error
                return
            if self.ring and self.ring.position:
                raise
            self._could_not_spill(str(error))
            return
        self._spilled = entry
        self._context.emit(Released(save.op, folder, None))

    def _could_not_spill(self, cause: str) -> None:
        if self._save.for_store:
            self._notify(f"Could not spill {self.url}, so it stays in memory until it is uploaded: {cause}")
        elif not self._context.has_skipped_snapshots:
            self._context.has_skipped_snapshots = True
            self._notify(f"Snapshots that are only for the tier are skipped, starting with {self.url}: {cause}")

    def _upload(self) -> None:
        save = self._save
        self._started = time.monotonic()
        if save.spilled:
            self._spilled = Spilled.read(save.spilled) if self._lock is not None else None
            if not (self._spilled or self._receipt):
                raise CheckpointError(f"its copy in {save.spilled} is gone.")
        store = save.spec.open().with_retry(self.retry)
        for upload in save.abandoned:
            store.abort(upload)
        folder = save.url if save.shard else urls.parent(save.url)
        features = save.features or self._check(store, folder)
        if save.shard:
            self._rendezvous = Rendezvous(store, features, save.url, save.stamp, save.shard, save.commit_id)
        if self._failure:
            raise self._failure
        if save.recovered and self._spilled:
            self._spilled.verify()  # it has lain on a disk since another run, and may replace a good checkpoint
        if self._rendezvous:
            self._upload_shard(store, features, self._rendezvous)
        else:
            self._prepare(store, features, folder, lambda name: save.url)
            self._transfers[0].send()

    def _check(self, store: Store, folder: str) -> Features:
        bucket = (self._save.spec, "/".join(folder.split("/")[:3]))
        if bucket not in self._context.features:
            self._context.features[bucket] = store.check(folder)
        return self._context.features[bucket]

    def _prepare(self, store: Store, features: Features, home: str, locate: Callable[[str], str]) -> list[str]:
        contents, op, context = self._contents(), self._save.op, self._context
        targets = [locate(content.name) for content in contents]
        self._size = sum(content.size for content in contents)
        self._transfers = [
            Transfer(context.shared, store, features, url, content, lambda up: context.emit(Begun(op, up)), self._tick)
            for url, content in zip(targets, contents, strict=True)
        ]
        if helpers := self._save.helpers:
            layouts = {file.name: file.layouts for file in self._save.files}
            for transfer, content in zip(self._transfers, contents, strict=True):
                transfer.share_with(helpers, layouts[content.name])
        if self._save.shard or self._transfers[0].parts > 1:
            self._heartbeat = Heartbeat(store, home, self._label, targets)
        return targets

    def _upload_shard(self, store: Store, features: Features, rendezvous: Rendezvous) -> None:
        save = self._save
        assert save.shard
        if self._receipt is None:
            folder = rendezvous.choose_folder()
            home = urls.descend(save.url, folder)
            targets = self._prepare(store, features, save.url, lambda name: urls.join(home, name))
            files = {}
            for url, transfer in zip(targets, self._transfers, strict=True):
                transfer.send()
                rendezvous.check_claim()
                files[urls.relative(url, home)] = transfer.commit()
                self._stored.append(url)
            self._receipt = Receipt(folder, files, self._settings.commit_timeout, save.shard.index, save.stamp.step)
            self._context.emit(Released(save.op, self._spilled.folder if self._spilled else None, self._receipt))
        self._size = sum(file.size for file in self._receipt.files.values())
        if save.shard.rank:
            # After the commit the checkpoint may be removed at any time, and a heartbeat would bring it back.
            self._stop_heartbeat()
        rendezvous.hand_in(self._receipt)

    @contextmanager
    def _turn(self) -> Iterator[bool]:
        save = self._save
        with self._context.order.turn(save.op, save.url) as is_newest:
            store = save.spec.open().with_retry(self.retry)
            if is_newest and save.claim and not self._is_last_word(store):
                save.claim.check(store)
            if is_newest and save.recovered:  # another rank or job may have saved there since
                stored = catalog.order_at(store, save.url, unless=save.stamp.save_id)
                is_newest = not save.stamp.order < stored < catalog.SAME_SAVE
            if is_newest and save.name_was_free and (kept := retention.keep_aside(store, save.url, save.stamp.save_id)):
                self._notify(f"Another job has just saved {save.url} too. Its checkpoint is now {kept}.")
            yield is_newest

    def _is_last_word(self, store: Store) -> bool:
        """A dead job's save may still land where it replaces nothing. Its attempt ranks it behind its successor's."""
        save = self._save
        is_free = self._context.orphaned and catalog.order_at(store, save.url, unless=save.stamp.save_id) == ()
        return is_free and bool(save.stamp.attempt)

    def _commit(self) -> Committed:
        if self._rendezvous and self._receipt:
            self._rendezvous.settle(self._receipt, self._grace, self._turn)
        else:
            with self._turn() as is_newest:
                if is_newest:
                    self._transfers[0].commit()
                else:  # which comes to the same as a commit that is then overwritten
                    self._transfers[0].abort()
        seconds = time.monotonic() - self._started
        self._stop_heartbeat()
        if self._spilled:
            self._spilled.mark_uploaded()
        if self._context.tier:
            self._context.tier.forget(self._save.url, self._save.stamp.taken, self._save.stamp.save_id)
            if self._spilled and self._spilled.origin:
                self._context.tier.trim(self._spilled.origin)
        self._unlock()
        sent = sum(transfer.sent for transfer in self._transfers)
        return Committed(
            self._save.op, self._size, sent, seconds, self._rendezvous.total_size if self._rendezvous else 0
        )

    def _grace(self) -> float | None:
        is_ending = self._context.orphaned or self._context.job_has_failed or self._save.recovered
        return self._settings.grace if is_ending else None

    def _may_keep_trying(self, error: TransientStoreError) -> bool:
        if not self._spilled or self._context.trainer_is_impatient or self._context.orphaned:
            return False
        self._notify(f"{self._save.url} is safe in {self._spilled.folder}, but not uploaded yet: {error}")
        return True

    def _moved(self, size: int) -> None:
        self._context.bytes_moved += size

    def _tick(self, size: int) -> None:
        if self._stage == Stage.UPLOAD:
            self._context.give_way(self._save.op)
        self._done += size
        self._moved(size)
        if (now := time.monotonic()) - self._reported > 0.2:
            self._reported = now
            self._context.emit(Progress(self._save.op, self._done))

    def _notify(self, text: str) -> None:
        self._context.emit(Notice(self._save.op, text))

    def _stop_heartbeat(self) -> None:
        if self._heartbeat:
            self._heartbeat.stop(self._save.resent or any(transfer.left_litter for transfer in self._transfers))
            self._heartbeat = None

    def _unlock(self) -> None:
        if self._lock is not None:
            unlock(self._lock)
            self._lock = None

    def clean_up(self, error: Exception) -> str:
        """Undo what can be undone. Returns a sentence on what is kept."""
        self.retry.cancel()
        for transfer in self._transfers:
            transfer.abort()
        self._stop_heartbeat()
        hopeless = isinstance(error, PeerFailedError | CorruptCheckpointError) or self._save.disposable
        if self._rendezvous:
            hopeless |= self._rendezvous.withdraw(error, self._stored)
            if self._save.disposable:
                self._context.to_erase.append(self._rendezvous)
        if self._spilled and self._spilled.origin:  # the next attempt sees all tiers, and can tell
            hopeless = isinstance(error, CorruptCheckpointError)
        if self._spilled and hopeless:
            self._spilled.discard()
        self._unlock()
        if self._spilled and not hopeless and kind_of(error) not in (NotFiniteError, OvertakenError):
            return f" It is kept in {self._spilled.folder}, and the next run with this spill_dir takes it up."
        return ""

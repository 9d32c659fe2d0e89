"""The work of one save, removal or link, stage by stage."""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from .. import housekeeping, local_tier
from ..errors import CheckpointError, CorruptCheckpointError, TransientStoreError, redact
from ..local_tier import LocalTier, Spilled
from ..restore.files import verify_bytes
from ..sharded.rendezvous import PeerFailedError, Receipt, Rendezvous
from ..storage import urls
from ..storage.base import Features, Store
from ..storage.heartbeat import Heartbeat
from ..storage.local import LocalStore
from ..storage.retry import Retry
from . import sources
from .messages import Begun, Committed, Consumed, Event, Link, Notice, Progress, Released, Remove, Save
from .scheduler import Stage
from .transfer import Shared, Throttle, Transfer


@dataclass(slots=True)
class Workshop:
    """What the jobs of one uploader have in common."""

    shared: Shared
    arena: memoryview
    emit: Callable[[Event], None]
    tier: LocalTier | None
    features: dict[str, Features] = field(default_factory=dict)
    to_erase: list[Rendezvous] = field(default_factory=list)  # once the trainer has gone
    trainer_waits: bool = False
    job_has_failed: bool = False
    orphaned: bool = False


class HousekeepingJob:
    first_stage = Stage.COMMIT

    def __init__(self, request: Remove | Link, workshop: Workshop) -> None:
        self._request, self._tier, self.url = request, workshop.tier, request.url
        self._issued = time.time()
        self.retry = Retry(workshop.shared.settings.retry_timeout)

    def run(self, stage: Stage) -> Committed:
        request = self._request
        store = request.spec.open().with_retry(self.retry)
        if isinstance(request, Link):
            housekeeping.link(store, request.source, request.url)
        else:
            housekeeping.remove(store, request.url, request.last_save_id)
            if self._tier:
                self._tier.forget(request.url, self._issued)
        return Committed(request.op)

    def clean_up(self, error: Exception) -> str:
        return ""


class SaveJob:
    def __init__(self, save: Save, workshop: Workshop) -> None:
        self._save, self._workshop, self.url = save, workshop, save.url
        self._settings = workshop.shared.settings
        self._label = f"{save.stamp.save_id}.{save.shard.rank if save.shard else 0}"
        self.retry = Retry(self._settings.retry_timeout, extend=self._may_keep_trying)
        self.ring = None
        if save.ring_size:
            self.ring = sources.Ring(workshop.arena, save.ring_size, lambda n: workshop.emit(Consumed(save.op, n)))
        # A URL with a password in it must not be written down.
        spills = workshop.tier and not (save.spilled or save.receipt or save.failure) and redact(save.url) == save.url
        self.first_stage = Stage.SPILL if spills else Stage.UPLOAD
        self._receipt = save.receipt
        self._spilled: Spilled | None = None
        self._lock: int | None = None
        self._transfers: list[Transfer] = []
        self._stored: list[str] = []
        self._heartbeat: Heartbeat | None = None
        self._rendezvous: Rendezvous | None = None
        self._size = self._done = 0
        self._started = self._reported = 0.0

    def run(self, stage: Stage) -> Committed | None:
        self.retry.check()
        return {Stage.SPILL: self._spill, Stage.UPLOAD: self._upload, Stage.COMMIT: self._commit}[stage]()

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
        return sources.in_arena(save.files, self._workshop.arena, save.offsets or ())

    def _spill(self) -> None:
        save, tier, contents = self._save, self._workshop.tier, self._contents()
        assert tier
        folder = None
        try:
            reserved = tier.reserve(self._label, sum(content.size for content in contents))
            if reserved is None:
                self._notify(f"{save.url} does not fit in spill_limit, so it stays in memory until it is uploaded.")
                return
            folder, self._lock = reserved
            entry = Spilled(folder, save.url, save.stamp, {}, save.shard)
            unthrottled = replace(self._workshop.shared, throttle=Throttle(None))
            disk = LocalStore().with_retry(self.retry)
            for content in contents:
                transfer = Transfer(unthrottled, disk, Features(), entry.path(content.name), content)
                transfer.send()
                entry.files[content.name] = transfer.commit()
            entry.write()
        except (OSError, CheckpointError) as error:
            if folder:
                shutil.rmtree(folder, ignore_errors=True)
            if self.ring and self.ring.position:
                raise
            self._notify(f"Could not spill {save.url}, so it stays in memory until it is uploaded: {error}")
            return
        self._spilled = entry
        self._workshop.emit(Released(save.op, folder, None))

    def _upload(self) -> None:
        save = self._save
        self._started = time.monotonic()
        if save.spilled:
            self._lock = local_tier.lock(save.spilled)
            self._spilled = Spilled.read(save.spilled) if self._lock is not None else None
            if not (self._spilled or self._receipt):
                raise CheckpointError(f"its copy in {save.spilled} is gone, or another process is uploading it.")
        if save.recovered and self._spilled:
            self._verify(self._spilled)
        store = save.spec.open().with_retry(self.retry)
        for upload in save.abandoned:
            store.abort(upload)
        folder = save.url if save.shard else urls.parent(save.url)
        features = save.features or self._check(store, folder)
        if save.shard:
            self._rendezvous = Rendezvous(store, features, save.url, save.stamp, save.shard)
        if save.failure:
            raise CheckpointError(save.failure)
        if self._rendezvous:
            self._upload_shard(store, features, self._rendezvous)
        else:
            self._prepare(store, features, folder, lambda name: save.url)
            self._transfers[0].send()

    def _verify(self, entry: Spilled) -> None:
        """It has lain on a disk since another run, and may replace a good checkpoint."""
        for name, expected in entry.files.items():
            verify_bytes(LocalStore(), entry.path(name), expected, concurrency=4)

    def _check(self, store: Store, folder: str) -> Features:
        bucket = "/".join(folder.split("/")[:3])
        if bucket not in self._workshop.features:
            self._workshop.features[bucket] = store.check(folder)
        return self._workshop.features[bucket]

    def _prepare(self, store: Store, features: Features, home: str, locate: Callable[[str], str]) -> list[str]:
        contents, op, workshop = self._contents(), self._save.op, self._workshop
        targets = [locate(content.name) for content in contents]
        self._size = sum(content.size for content in contents)
        self._transfers = [
            Transfer(
                workshop.shared, store, features, url, content, lambda up: workshop.emit(Begun(op, up)), self._tick
            )
            for url, content in zip(targets, contents, strict=True)
        ]
        if self._save.shard or self._transfers[0].parts > 1:
            self._heartbeat = Heartbeat(store, home, self._label, targets)
        return targets

    def _upload_shard(self, store: Store, features: Features, rendezvous: Rendezvous) -> None:
        save = self._save
        assert save.shard
        if self._receipt is None:
            folder = rendezvous.choose_folder()
            targets = self._prepare(store, features, save.url, lambda name: urls.join(save.url, folder, name))
            files = {}
            for url, transfer in zip(targets, self._transfers, strict=True):
                transfer.send()
                files[urls.relative(url, urls.join(save.url, folder))] = transfer.commit()
                self._stored.append(url)
            self._receipt = Receipt(folder, files, self._settings.commit_timeout, save.shard.index)
            self._workshop.emit(Released(save.op, self._spilled.folder if self._spilled else None, self._receipt))
        self._size = sum(file.size for file in self._receipt.files.values())
        if save.shard.rank:
            # After the commit the checkpoint may be removed at any time, and a heartbeat would bring it back.
            self._stop_heartbeat()
        rendezvous.hand_in(self._receipt)

    def _commit(self) -> Committed:
        if self._rendezvous and self._receipt:
            self._rendezvous.settle(self._receipt, self._grace)
        else:
            self._transfers[0].commit()
        seconds = time.monotonic() - self._started
        self._stop_heartbeat()
        if self._spilled:
            self._spilled.mark_uploaded()
        if self._workshop.tier:
            with suppress(OSError):
                self._workshop.tier.forget(self._save.url, self._save.stamp.taken)
        self._unlock()
        return Committed(self._save.op, self._size, sum(transfer.sent for transfer in self._transfers), seconds)

    def _grace(self) -> float | None:
        is_ending = self._workshop.orphaned or self._workshop.job_has_failed or self._save.recovered
        return self._settings.grace if is_ending else None

    def _may_keep_trying(self, error: TransientStoreError) -> bool:
        if not self._spilled or self._workshop.trainer_waits or self._workshop.orphaned:
            return False
        self._notify(f"{self._save.url} is safe in {self._spilled.folder}, but not uploaded yet: {error}")
        return True

    def _tick(self, size: int) -> None:
        self._done += size
        if (now := time.monotonic()) - self._reported > 0.2:
            self._reported = now
            self._workshop.emit(Progress(self._save.op, self._done))

    def _notify(self, text: str) -> None:
        self._workshop.emit(Notice(self._save.op, text))

    def _stop_heartbeat(self) -> None:
        if self._heartbeat:
            self._heartbeat.stop(self._save.resent or any(transfer.left_litter for transfer in self._transfers))
            self._heartbeat = None

    def _unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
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
                self._workshop.to_erase.append(self._rendezvous)
        if self._spilled and hopeless:
            self._spilled.discard()
        self._unlock()
        if self._spilled and not hopeless:
            return f" It is kept in {self._spilled.folder}, and the next run with this spill_dir uploads it."
        return ""

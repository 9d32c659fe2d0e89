"""A run's checkpoints as Ray Train wants them: each in a folder of its own in Ray's storage, which Ray rotates."""

import json
import re
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count, takewhile
from typing import Any

import ray.train

from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt.checkpointer.policies.policy import Policy
from lightning_async_ckpt.checkpointer.saving.run import TrainingRun
from lightning_async_ckpt.checkpointer.series import Series
from lightning_async_ckpt.commit import retention
from lightning_async_ckpt.core.ticket import Ticket
from lightning_async_ckpt.errors import CheckpointError, redact
from lightning_async_ckpt.format import catalog
from lightning_async_ckpt.lineage import listing
from lightning_async_ckpt.lineage.attempts import Claim
from lightning_async_ckpt.lineage.line import Line, Saved
from lightning_async_ckpt.lineage.names import RAY_CHECKPOINT, RAY_FILE
from lightning_async_ckpt.lineage.record import Record
from lightning_async_ckpt.storage import urls
from lightning_async_ckpt.storage.access import Access
from lightning_async_ckpt.storage.base import Store

from . import internals, reports
from .milestones import Milestones, is_copy, original_of

_OURS = re.compile(r"checkpoint_[\d_-]+_[0-9a-f]{6}_\d{6}/checkpoint\.ckpt")

Metrics = Callable[[], dict[str, Any]]
"""Those of the step that has just been saved or loaded."""


def _new_prefix() -> str:
    """Unique to an attempt, so nothing that a failed one still writes can land in its folders."""
    return f"{RAY_CHECKPOINT}{time.strftime('%Y-%m-%d_%H-%M-%S')}_{uuid.uuid4().hex[:6]}"


class RaySeries(Series):
    """Make it on every rank, before the uploader starts."""

    is_rotated = False
    is_disposable = True  # only the worker that saved it can tell Ray of it

    def __init__(self, run: TrainingRun, metrics: Metrics, validation: Any = False) -> None:
        storage = ray.train.get_context().get_storage()
        self._access = Access(filesystem=storage.storage_filesystem)
        super().__init__(self._access.on_filesystem(storage.experiment_fs_path), splits_folds=True)
        self._run, self._metrics, self._validation = run, metrics, validation
        self._prefix, self._numbers = run.ranks.gather(_new_prefix())[0], count(1)
        self._milestones: Milestones | None = None
        run.saver.access.mount(self.folder, self._access)
        run.saver.operations.hosting = "detached"

    def after_claim(self, line: Line, claim: Claim, policy: Policy) -> None:
        if self._run.ranks.rank:
            return
        limit = internals.num_to_keep()
        if "keep" in policy.given and policy.keep != limit:
            log.warning("keep=%d has no effect in Ray's storage. Give CheckpointConfig a num_to_keep.", policy.keep)
        if policy.keep_every:
            self._milestones = Milestones(self._run.saver.store(claim.folder, with_tiers=False), line, claim)
            if not limit:
                log.warning("keep_every thins nothing out: without num_to_keep, Ray keeps every checkpoint.")

    def owns(self, name: str) -> bool:
        return bool(_OURS.fullmatch(name))

    def name_for(self, line: Line, step: int, may_be_taken: bool) -> str:
        return f"{self._prefix}_{next(self._numbers):06d}/{RAY_FILE}"

    def saved_in(self, store: Store, folder: str, record: Record) -> list[Saved]:
        names = (f"{urls.name(entry.url)}/{RAY_FILE}" for entry in store.children(folder))
        # In this order, Ray's own checkpoint is resumed rather than its copy.
        found = listing.examine_all(store, folder, sorted(name for name in names if self.owns(original_of(name))))
        return [replace(saved, is_rotated=not self.owns(saved.name)) for saved in found]

    def _url_of(self, checkpoint: Any) -> str:
        return urls.join(self._access.on_filesystem(checkpoint.path), RAY_FILE)

    def other_checkpoints(self, folder: str) -> Iterator[str]:
        """Ray's latest, if another writer has saved it."""
        latest = ray.train.get_checkpoint()
        if latest and folder == self.folder == urls.parent(urls.parent(url := self._url_of(latest))):
            if catalog.examine(self._run.saver.store(url), url) is None:
                raise CheckpointError(
                    f"Cannot resume: Ray's latest checkpoint, {latest.path}, has no {RAY_FILE}. Use another "
                    "run name. With RayAsyncReportCallback, you can also pass resume=False, or a ckpt_path to fit."
                )
            yield url

    def after_resume(self, resumed: str, line: Sequence[str]) -> None:
        """If Ray has never heard of it, report it, so that `num_to_keep` covers it, and remove older such ones."""
        run = self._run
        known = run.ranks.from_first(lambda: {self._url_of(checkpoint) for checkpoint in reports.registered()})
        own = (url for url in line if not is_copy(url))
        unknown = list(takewhile(lambda url: url not in known, own))
        if unknown[:1] != [resumed]:
            return
        run.catch_up()
        tickets = [t for t in (run.tiers.recovery.tickets if run.tiers else ()) if t.url == resumed]
        # If only a tier has it, the others are the store's newest. A rank that uploads it knows when that ends.
        uploading = run.ranks.gather(bool(tickets))
        removes = run.ranks.rank == (uploading.index(True) if any(uploading) else 0)
        store = run.saver.store(resumed, with_tiers=False)

        def wait() -> None:
            for ticket in tickets:
                ticket.wait()
            if removes and unknown[1:]:
                _remove_superseded(store, unknown[1:], by=resumed)

        self._report(resumed, wait)

    def after_save(self, url: str, ticket: Ticket | None) -> None:
        def wait() -> None:
            assert ticket
            ticket.wait()
            if self._milestones and ticket.state == "committed":
                self._milestones.consider(url)

        self._report(url, wait if ticket else None)

    def _report(self, url: str, wait: Callable[[], None] | None) -> None:
        name = urls.relative(urls.parent(url), self.folder)
        reports.report_once_committed(self._metrics(), name, wait, self._validation)

    def after_last_commit(self) -> None:
        reports.registered()


class PointerSeries(Series):
    """A run in a folder of the script's own. Ray takes no checkpoint from there, so it gets a file with the URL."""

    def __init__(self, series: Series, metrics: Metrics) -> None:
        super().__init__(series.folder, series.splits_folds)
        self._metrics, self._prefix, self._numbers = metrics, _new_prefix(), count(1)

    def after_save(self, url: str, ticket: Ticket | None) -> None:
        storage, name = ray.train.get_context().get_storage(), f"{self._prefix}_{next(self._numbers):06d}"

        def point_to_it() -> None:
            assert ticket
            ticket.wait()
            storage.storage_filesystem.create_dir(folder := storage.build_checkpoint_path_from_name(name))
            with storage.storage_filesystem.open_output_stream(f"{folder}/checkpoint.json") as file:
                file.write(json.dumps({"url": redact(url)}).encode())

        reports.report_once_committed(self._metrics(), name, point_to_it if ticket and ticket.rank == 0 else None)

    def after_last_commit(self) -> None:
        reports.registered()


def _remove_superseded(store: Store, checkpoints: list[str], by: str) -> None:
    """Only if `store` itself has the checkpoint `by`, whatever the tiers have."""
    try:
        if (successor := catalog.examine(store, by)) and successor.state == "committed":
            for url in checkpoints:
                retention.remove(store, url)
    except CheckpointError as error:  # not worth the attempt
        log.warning("Could not remove a checkpoint that Ray never heard of: %s", error)

"""Report a checkpoint at once, to keep its place among the script's reports, but hold it back until its commit."""

import copy
from collections.abc import Callable
from typing import Any

import ray.train
from ray.train import Checkpoint, CheckpointConsistencyMode, CheckpointUploadMode

from . import internals


def report_once_committed(
    metrics: dict[str, Any], name: str, wait: Callable[[], None] | None, validation: Any = False
) -> None:
    """On every rank. `name` is a folder in Ray's storage. A rank that stores nothing has no `wait`."""
    storage = ray.train.get_context().get_storage()
    internals.amend_reports(keep_metrics_from_blocking)

    def wait_for_commit(checkpoint: Checkpoint, name: str) -> Checkpoint:
        assert wait
        wait()
        return checkpoint

    stored = Checkpoint(storage.build_checkpoint_path_from_name(name), storage.storage_filesystem)
    ray.train.report(
        metrics,
        checkpoint=stored if wait else None,
        checkpoint_dir_name=name,
        checkpoint_upload_mode=CheckpointUploadMode.ASYNC,
        delete_local_checkpoint_after_upload=False,
        checkpoint_upload_fn=wait_for_commit,
        validation=validation if wait else False,
    )


def registered() -> list[Checkpoint]:
    """It waits until Ray has taken in every report so far."""
    reported = ray.train.get_all_reported_checkpoints(consistency_mode=CheckpointConsistencyMode.COMMITTED)
    return [each.checkpoint for each in reported]


def keep_metrics_from_blocking(report: internals.Report) -> None:
    """Ray keeps reports in order, so a plain one would wait for the upload that is ahead of it."""
    if report["checkpoint"] is None and internals.has_unregistered_reports():
        report["checkpoint_upload_mode"] = CheckpointUploadMode.ASYNC
        report["metrics"] = copy.deepcopy(report["metrics"])

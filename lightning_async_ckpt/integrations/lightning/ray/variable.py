"""What the environment toggle changes in a Ray Train worker."""

import os
import shutil
import tempfile
import threading
from typing import Any

from pyarrow.fs import LocalFileSystem
from ray.train import Checkpoint, CheckpointUploadMode

from lightning_async_ckpt.integrations.ray import internals
from lightning_async_ckpt.integrations.ray.reports import keep_metrics_from_blocking

from ..plugin import AsyncS3CheckpointIO
from .callback import RayAsyncReportCallback

_MOST_STAGED = 2


def adapt(io: AsyncS3CheckpointIO, callbacks: list[Any]) -> list[str]:
    """Changes `callbacks` in place. Returns what was changed, in words."""
    if internals.worker_state() is None:
        return []
    changes = ["ray.train.report uploads in the background"]
    for index, callback in enumerate(callbacks):
        if type(callback).__name__ == "RayTrainReportCallback" and type(callback).__module__.startswith("ray."):
            frequency = getattr(callback, "checkpoint_frequency", 1)
            callbacks[index] = RayAsyncReportCallback(None, getattr(callback, "validation", False), frequency)
            changes.append("RayTrainReportCallback is replaced by RayAsyncReportCallback")
    slots = threading.Semaphore(_MOST_STAGED)

    def upload_in_background(report: internals.Report) -> None:
        checkpoint = report["checkpoint"]
        is_plain = report["checkpoint_upload_mode"] == CheckpointUploadMode.SYNC and not report["checkpoint_upload_fn"]
        if not (is_plain and checkpoint and isinstance(checkpoint.filesystem, LocalFileSystem)):
            return
        slots.acquire()
        # The script may delete or reuse its directory as soon as `report` returns.
        staged = tempfile.mkdtemp(prefix="async-ckpt-")
        ours = io.last_ticket.url if io.last_ticket else None
        shutil.copytree(checkpoint.path, staged, dirs_exist_ok=True, copy_function=lambda a, b: _stage(a, b, ours))
        if report["delete_local_checkpoint_after_upload"]:
            shutil.rmtree(checkpoint.path, ignore_errors=True)

        def upload(checkpoint: Checkpoint, name: str) -> Any:
            try:
                return internals.persist(checkpoint, name)
            finally:
                slots.release()

        report["checkpoint"], report["checkpoint_upload_fn"] = Checkpoint.from_directory(staged), upload
        report["checkpoint_upload_mode"], report["metrics"] = CheckpointUploadMode.ASYNC, dict(report["metrics"])
        report["delete_local_checkpoint_after_upload"] = True

    internals.amend_reports(keep_metrics_from_blocking)
    internals.amend_reports(upload_in_background)
    return changes


def _stage(source: str, target: str, ours: str | None) -> None:
    # The plugin replaces a file by renaming, so a hard link to it keeps its bytes. Other writers overwrite in place.
    if os.path.abspath(source) == ours:
        try:
            return os.link(source, target)
        except OSError:
            pass
    shutil.copyfile(source, target)

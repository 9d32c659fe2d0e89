"""Put this SLURM job back in the queue."""

import os
import subprocess

from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt._util.signal_masks import job_signals_blocked

_TIMEOUT_SECONDS = 60.0


def job_id() -> str | None:
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def requeue() -> None:
    """Does nothing outside SLURM."""
    if not (job := job_id()):
        return
    log.info("Requeueing SLURM job %s.", job)
    try:
        with job_signals_blocked():  # a launcher signals this rank's group as soon as another rank has exited
            subprocess.run(["scontrol", "requeue", job], check=True, timeout=_TIMEOUT_SECONDS)
    except (OSError, subprocess.SubprocessError) as error:
        log.error("Could not requeue SLURM job %s: %s Submit it again, and it resumes.", job, error)

"""Loader workers survive every signal to their job, from their start on, and still end with it."""

import signal
import time
from pathlib import Path

import pytest

from harness.scheduler import Job
from tests.checkpointer.notices.jobs import PATIENCE
from tests.support import eventually

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("method", "kind", "sharing", "ending"),
    [
        ("fork", "torch", "file_system", "exit"),
        ("fork", "torchdata", "file_descriptor", "kill"),
        ("fork", "earlier", "file_descriptor", "exit"),
        ("spawn", "torch", "file_descriptor", "exit"),
        ("forkserver", "torch", "file_descriptor", "kill"),
    ],
)
def test_workers_survive_signals_and_end_with_their_job(tmp_path, method, kind, sharing, ending):
    command = [Path(__file__).with_name("workers.py"), method, kind, sharing]
    with Job(command, tmp_path, {}, tmp_path / "output") as job:
        eventually(lambda: Path("started").exists() or job.is_over(), PATIENCE)
        deadline = time.monotonic() + PATIENCE
        while "sum" not in job.output() and job.status is None and time.monotonic() < deadline:
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
                job.signal(number)
            Path("go").touch()
            time.sleep(0.05)
        assert "sum 28" in job.output(), job.output()
        eventually(Path("stuck").exists)
        if ending == "kill":
            job.signal(signal.SIGKILL, [job.pid])
        else:
            Path("end").touch()
        eventually(job.is_over)
        assert job.status == (-signal.SIGKILL if ending == "kill" else 0)
        assert "Traceback" not in job.output() and "died unexpectedly" not in job.output()

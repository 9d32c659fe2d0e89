"""Real jobs with dropout and shuffling, hit by real signals at seeded moments, end with the unbroken run's weights."""

import os
import random
import signal
import time
from pathlib import Path

import pytest

from harness import forks
from tests.faults.jobs import BATCHES, EPOCHS, JOBS, train
from tests.support import eventually

pytestmark = pytest.mark.slow


def weights(job, count):
    return [job.notes("weights", rank)[0]["weights"] for rank in range(count)]


@pytest.mark.parametrize("name", ["single", "ddp3"])  # test_preemption.py has the jobs of two ranks
def test_a_job_ends_with_the_weights_of_an_unbroken_run(s3, tmp_path, name):
    rng, count = random.Random(name), JOBS[name]
    with forks.ranks(count, tmp_path, s3.env, train, name, None, False) as unbroken:
        assert unbroken.wait() == [0] * count, unbroken.output()[-4000:]
        expected = weights(unbroken, count)
    reached, lost_nothing = 0, True
    for number in (*rng.sample([signal.SIGTERM, signal.SIGTERM, signal.SIGKILL], 3), None):
        with forks.ranks(count, tmp_path, s3.env, train, name, s3.url, bool(number)) as job:
            if number:
                wanted = rng.randint(1, BATCHES * EPOCHS // 5)
                eventually(lambda: len(job.notes("batch", 0)) >= wanted or not job.is_running(), 200)  # noqa: B023
                time.sleep(rng.uniform(0, 0.05))
                job.signal(number, rng.choice([None, [0], [count - 1]]) if number == signal.SIGTERM else None)
            statuses = job.wait()
            assert statuses == [{signal.SIGTERM: 143, signal.SIGKILL: -9, None: 0}[number]] * count, job.output()[
                -4000:
            ]
            batches = [note["batch"] for note in job.notes("batch", 0)]
        assert batches[0] == reached if lost_nothing else batches[0] <= reached
        reached, lost_nothing = batches[-1] + 1, number == signal.SIGTERM
    assert weights(job, count) == expected
    with forks.ranks(count, tmp_path, s3.env, train, name, s3.url, False) as again:
        assert again.wait() == [0] * count and not again.notes("batch"), again.output()[-4000:]


def test_another_number_of_ranks_resumes_and_says_what_differs(s3, tmp_path):
    with forks.ranks(2, tmp_path, s3.env, train, "ddp", s3.url, True) as job:
        eventually(lambda: len(job.notes("batch", 0)) >= 3 or not job.is_running(), 200)
        job.signal(signal.SIGTERM, [1])
        assert job.wait() == [143, 143]
    with forks.ranks(3, tmp_path, s3.env, train, "ddp", s3.url, False) as wider:
        assert wider.wait() == [0] * 3, wider.output()[-4000:]
    assert wider.output().count("it was saved by 2 ranks") == 1 and wider.notes("batch")[0]["batch"] > 0


def test_slurms_signal_commits_the_step_and_then_requeues(tmp_path):
    (scontrol := tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" $(ls run) > seen\n')
    scontrol.chmod(0o755)
    env = {f"SLURM_{name}": "0" for name in ("PROCID", "LOCALID", "NODEID")} | {
        "PATH": f"{tmp_path}:{os.environ['PATH']}"
    }
    env |= {"SLURM_NTASKS": "1", "SLURM_JOB_NAME": "job", "SLURM_JOB_ID": "7"}
    with forks.ranks(1, tmp_path, env, train, "single", "run", True) as job:
        eventually(lambda: len(job.notes("batch")) >= 3 or not job.is_running(), 200)
        job.signal(signal.SIGUSR1)
        assert job.wait() == [143], job.output()[-4000:]
    command, identity, *files = Path("seen").read_text().split()
    assert (command, identity) == ("requeue", "7") and f"continuous-{len(job.notes('batch'))}.ckpt" in files

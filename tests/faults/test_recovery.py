"""Real jobs whose ranks each have a tier of their own."""

import os
import shutil
import time
from contextlib import ExitStack

import pytest

from harness import forks
from tests.faults.jobs import BATCHES, train
from tests.faults.recovery import EPOCHS, FAULTS, Trial, entries, newest_whole_step, run_trial
from tests.support import eventually

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("recovery")]  # which computes each unbroken run once


@pytest.mark.parametrize("seed", range(len(FAULTS)), ids=FAULTS)
def test_a_job_ends_with_the_weights_of_an_unbroken_run_after(minio, seed):
    run_trial(seed, minio)


def test_a_save_that_has_lost_a_part_is_dropped_at_once_with_one_line(minio):
    with ExitStack() as stack:
        trial = Trial(1, minio, stack)
        trial.copies, trial.upload_interval = 0, 1000
        trial.start(True)
        trial.await_batches(1)
        eventually(lambda: newest_whole_step(trial.tiers))
        trial.kill([0, 1])
        trial.job.wait()
        trial.lose([1])
        trial.start(False)
        assert trial.job.wait() == 0 and trial.job.batches()[0] == 0
        lines = [line for line in trial.job.output().splitlines() if "no tier has the part of rank 1" in line]
        assert lines and len(lines) == len(set(lines)) and not any(any(entries(tier)) for tier in trial.tiers)


def test_damage_that_only_the_load_finds_gives_way_to_the_peers_copy(minio):
    with ExitStack() as stack:
        trial = Trial(3, minio, stack)  # DDP
        trial.upload_interval = 1000

        def steps_in(tier):
            return {fields["step"] for _, fields in entries(tier)}

        def await_a_copy(count):
            Trial.await_batches(trial, count)
            eventually(lambda: steps_in(trial.tiers[1]))

        def damage(tier):
            newest = max(steps_in(trial.tiers[0]) & steps_in(trial.tiers[1]))
            for folder, fields in [found for each in trial.tiers for found in entries(each)]:
                if fields["step"] != newest:
                    shutil.rmtree(folder)
                elif str(folder.parent) == tier:
                    data = bytearray((path := folder / "files" / "checkpoint").read_bytes())
                    data[64] ^= 1  # the first byte of the first tensor
                    path.write_bytes(data)

        trial.await_batches, trial.damage = await_a_copy, damage
        trial.run()
        assert trial.job.batches()[0] > 0 and "in the tier is damaged" in trial.job.output()


def with_a_stuck_keeper(tiers, *arguments):
    from lightning_async_ckpt.tiers import peers

    def download(*_):
        forks.note(stuck=True, nicer_by=os.nice(0) - os.getpriority(os.PRIO_PROCESS, os.getpid()))
        time.sleep(600)

    peers._download = download
    os.environ["LIGHTNING_ASYNC_CKPT_SPILL_DIR"] = tiers[int(os.environ["RANK"])]
    train(*arguments)


def test_a_peer_that_is_stuck_holds_up_no_step(s3, tmp_path):
    env, tiers = s3.env | {"LIGHTNING_ASYNC_CKPT_PEER_COPIES": "1"}, [str(tmp_path / name) for name in "ab"]
    with forks.ranks(2, tmp_path, env, with_a_stuck_keeper, tiers, "zero3", s3.url, True, EPOCHS) as job:
        eventually(lambda: job.notes("stuck") or not job.is_running(), 200)
        eventually(lambda: len(job.notes("batch", 0)) > BATCHES * (EPOCHS - 1), 40)
        assert job.notes("stuck")[0]["time"] < job.notes("batch")[-1]["time"]
        assert job.notes("stuck")[0]["nicer_by"] > 0, "the copy competes with training"

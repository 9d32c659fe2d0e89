"""Real scripts in real processes: strategies, signals and the toggle."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness.proxy import Reply
from tests.programs.common import digest
from tests.support import eventually, is_gone, job, part_of, run, uploaders_of

pytestmark = pytest.mark.slow

TOGGLE = "LIGHTNING_ASYNC_CKPT"


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_fit_returns_on_every_rank_only_when_all_is_committed(s3, strategy):
    plugin = {"url": f"{s3.url}/run", "bandwidth": "64KiB"}
    done = run("train.py", env=s3.env, plugin=plugin, trainer={"strategy": strategy, "devices": 2}, reload=True)
    assert s3.keys() == ["run/epoch=1-step=4.ckpt", "run/last.ckpt"]
    assert set(done.said("weights") + done.said("reloaded")) == {
        digest(s3.load("run/last.ckpt")["state_dict"].values())
    }
    assert len(done.said("reloaded")) == (2 if strategy == "ddp" else 1)


def test_a_save_that_fails_at_the_end_fails_every_rank(s3):
    s3.proxy.spoil(part_of("step=4"), Reply(403, "AccessDenied"))
    with job(
        "train.py", 2, s3.env, plugin={"url": f"{s3.url}/run"}, trainer={"strategy": "ddp", "devices": 2}
    ) as started:
        assert started.wait() == [1, 1]
    assert "access denied" in started.output(0) and "run/epoch=0-step=2.ckpt" in s3.keys()


@pytest.mark.parametrize(("strategy", "devices"), [("auto", 1), ("ddp_spawn", 2)])
def test_fabric_saves_overlap_and_loads_wait(s3, strategy, devices):
    gate = s3.proxy.hold(part_of("first.ckpt"))
    with job("fabric.py", env=s3.env, url=s3.url, strategy=strategy, devices=devices) as started:
        started.await_output("@@returned")
        gate.open()
        started.succeed()
    assert s3.keys() == ["first.ckpt", "second.ckpt"]


def stuck_job(s3, **settings):
    return job(
        "train.py",
        env=s3.env,
        plugin={"url": s3.url, **settings},
        dawdle_from=4,
        trainer={"max_epochs": 999, "limit_train_batches": 4},
    )


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["sigterm", "ctrl_c"])
def test_pending_saves_land_after_a_signal_to_every_process(s3, number):
    gate = s3.proxy.hold(part_of(".ckpt"))
    with stuck_job(s3) as started:
        gate.await_request()
        started.await_output("@@step 4")
        (uploader,) = uploaders_of(started.pid)
        os.killpg(started.pid, number)
        os.kill(uploader, number)
        started.await_output("Waiting up to 120 s")
        gate.open()
        started.wait()
    assert "last.ckpt" in s3.keys() and s3.load("last.ckpt")["global_step"] >= 4 and is_gone(uploader)


@pytest.mark.parametrize("ending", ["grace", "second_ctrl_c"])
def test_a_stuck_save_is_abandoned_loudly(s3, ending):
    gate = s3.proxy.hold(part_of(".ckpt"))
    with stuck_job(s3, grace=1 if ending == "grace" else 500) as started:
        gate.await_request()
        started.await_output("@@step 4")
        (uploader,) = uploaders_of(started.pid)
        os.killpg(started.pid, signal.SIGINT)
        started.await_output("Waiting up to")
        if ending == "second_ctrl_c":
            os.killpg(started.pid, signal.SIGINT)
        assert started.wait(30) == [1]
    assert "it was cancelled" in started.output()
    eventually(lambda: is_gone(uploader), 30)


def test_slurm_is_asked_to_requeue_only_after_the_commit(tmp_path):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text("#!/bin/sh\nls hpc_ckpt_1.ckpt checkpoints/last.ckpt > seen\n")
    scontrol.chmod(0o755)
    slurm = {
        "SLURM_NTASKS": "1",
        "SLURM_JOB_NAME": "job",
        "SLURM_JOB_ID": "7",
        "SLURM_PROCID": "0",
        "SLURM_LOCALID": "0",
    }
    env = slurm | {"SLURM_NODEID": "0", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    run("train.py", env=env, plugin={"bandwidth": "128KiB"}, requeue_at=5)
    assert Path("seen").read_text().split() == ["checkpoints/last.ckpt", "hpc_ckpt_1.ckpt"]


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_a_url_in_the_toggle_sends_checkpoints_there_and_a_restart_finds_them(s3, package):
    env = s3.env | {TOGGLE: f"{s3.url}/run"}
    first = run("train.py", env=env, package=package, dirpath="ckpts", ckpt_path="last", own_save=True)
    assert first.output().count(f"{TOGGLE} is on") == 1 and first.said("own") == [4, 8]
    assert s3.keys() == ["run/.async_ckpt.folder", "run/epoch=1-step=8.ckpt", "run/last.ckpt"]
    assert not Path("ckpts").exists()
    path = "last" if package == "lightning.pytorch" else "ckpts/last.ckpt"
    again = run("train.py", env=env, package=package, dirpath="ckpts", ckpt_path=path, trainer={"max_epochs": 3})
    assert again.said("step") == [8, 9, 10, 11]


def test_the_toggle_reaches_spawned_ranks():
    done = run("train.py", env={TOGGLE: "1"}, trainer={"strategy": "ddp_spawn", "devices": 2}, reload=True)
    assert "Committed" in done.output() and done.said("reloaded") == done.said("weights")


def test_the_plugin_works_in_pytorch_lightning(s3):
    run("train.py", env=s3.env, package="pytorch_lightning", plugin={"url": s3.url})
    assert s3.keys() == ["epoch=1-step=8.ckpt", "last.ckpt"]


def test_the_toggle_never_replaces_a_custom_plugin_silently():
    output = run("train.py", env={TOGGLE: "1"}, custom_io=True).output()
    assert "has its own Custom, which stays" in output and "Committed" not in output


@pytest.mark.parametrize("value", [None, "0", "false"])
def test_the_toggle_costs_nothing_while_off(value):
    script = (
        "import sys; assert not [name for name in sys.modules if 'async_ckpt' in name];"
        "before = set(sys.modules); from lightning_async_ckpt.env.entry_points import lightning_callbacks;"
        "assert lightning_callbacks() == [];"
        "print(*sorted(n for n in set(sys.modules) - before if 'async_ckpt' in n or n == 'torch'))"
    )
    result = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | ({TOGGLE: value} if value else {}),
        capture_output=True,
        text=True,
    )
    # Only what reads the variables and checks their spelling.
    names = ("", "._util", "._util.parsers", "._util.text", "._util.units")
    names += (".env", ".env.entry_points", ".errors", ".settings")
    assert result.stdout.split() == [f"lightning_async_ckpt{name}" for name in names], result.stderr

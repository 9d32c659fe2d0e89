"""A notice commits the step under each launcher, whichever process it is sent to, and leaves no process behind."""

import json
import os
import signal
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

import psutil
import pytest

from tests.checkpointer.notices.jobs import PATIENCE, SCRIPT, Training, assert_last_step_is_committed
from tests.support import eventually

pytestmark = pytest.mark.slow

TERM, INT, HUP, USR1 = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1
SPAWNED = {"multiprocessing_context": "spawn", "persistent_workers": True}
VARIABLES = {"LIGHTNING_ASYNC_CKPT": "./run", "LIGHTNING_ASYNC_CKPT_CONTINUOUS": "1"}


def send(job, number, target):
    if target == "group":
        job.signal_group(number)
    elif target == "all":
        job.signal(number)
    else:
        job.signal(number, [job.pid if target == "command" else job.rank_pid(target)])


def check_notice(launcher, number, target, **case):
    with Training(launcher, ranks=2, **case) as job:
        send(job, number, target)
        job.until(lambda: "Saving at the end of this step" in job.output())
        status = job.finish()
        assert_last_step_is_committed(job.folder)
        assert "DataLoader worker" not in job.output() and "Forcefully" not in job.output()
        return status


@pytest.mark.parametrize(
    ("launcher", "number", "target", "case", "status"),
    [
        ("torchrun", TERM, "command", {"strategy": "ddp", "cold": True}, 1),
        ("torchrun", USR1, "all", {"framework": "fabric", "strategy": "ddp", "loader": SPAWNED}, -USR1),
        ("deepspeed", TERM, "command", {"framework": "engine"}, -TERM),
        ("fabric run", INT, "group", {"framework": "fabric", "strategy": "ddp"}, 1),
        ("python", TERM, 1, {"strategy": "ddp"}, 143),
        ("python", TERM, "all", {"strategy": "ddp", "loader": {"persistent_workers": True}}, 143),
        ("python", TERM, "command", {"strategy": "ddp_spawn", "env": VARIABLES}, 143),
        ("python", INT, "group", {"framework": "fabric", "strategy": "ddp_spawn"}, 143),
    ],
    ids=["torchrun", "torchrun-dies", "deepspeed", "fabric-run", "ddp", "persistent", "ddp_spawn", "fabric-spawn"],
)
def test_a_notice_commits_the_step(launcher, number, target, case, status):
    assert check_notice(launcher, number, target, **case) == status


def test_rank_0_is_not_killed_while_it_requeues(tmp_path):
    """Lightning looks every 5 s, and kills rank 0 if another rank has failed."""
    (scontrol := tmp_path / "scontrol").write_text('#!/bin/sh\nsleep 9; echo "$@" > seen\n')
    scontrol.chmod(0o755)
    env = {"SLURM_JOB_ID": "7", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert check_notice("python", USR1, "all", framework="fabric", strategy="ddp", env=env) == 143
    assert Path("seen").read_text() == "requeue 7\n"


def test_a_second_ctrl_c_to_torchrun_ends_the_job_at_once():
    with Training("torchrun", ranks=2, strategy="ddp") as job:
        job.signal_group(INT)
        job.until(lambda: job.output().count("Received Ctrl-C") == 2)
        time.sleep(1.1)
        job.signal_group(INT)
        job.wait(25)  # torchrun would kill them after 30 s
        assert "Stopping at once on a second Ctrl-C" in job.output()


def test_a_job_that_hangs_in_a_collective_ends_at_grace():
    with Training(ranks=2, strategy="ddp", stuck="collective", env={"LIGHTNING_ASYNC_CKPT_GRACE": "1"}) as job:
        send(job, TERM, 0)
        assert job.wait(60) == 143
        assert "Received SIGTERM on rank 0" in job.output() and "has passed since the notice. A restart" in job.output()


def as_pid_one(*arguments, **case):
    unshare = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("may not make a PID namespace")
    with open("output", "w") as output:
        env = os.environ | {"CASE": json.dumps(case)}
        return psutil.Popen([*unshare, sys.executable, *arguments], env=env, stdout=output, stderr=output)


def stop_pid_one(unshare):
    try:
        eventually(lambda: unshare.poll() is not None or "held" in Path("journal").read_text(), PATIENCE)
        unshare.children()[0].terminate()
        Path("go").touch()
        return unshare.wait(PATIENCE / 4)
    finally:
        if unshare.poll() is None:
            unshare.kill()


def test_pid_one_commits_the_step():
    Path("journal").touch()
    assert stop_pid_one(as_pid_one(SCRIPT)) == 143
    assert_last_step_is_committed(Path.cwd())


def test_pid_one_does_not_drop_a_notice_before_training():
    Path("journal").touch()
    script = "import lightning_async_ckpt, time; print('held', file=open('journal', 'w'), flush=True); time.sleep(999)"
    assert stop_pid_one(as_pid_one("-c", script)) == 143


@pytest.mark.parametrize("package", ["lightning.fabric", "lightning_fabric"])
def test_lightnings_observer_is_as_we_expect(package):
    observer = import_module(f"{package}.strategies.launchers.subprocess_script")._ChildProcessObserver(0, ranks := [])
    assert observer._child_processes is ranks and observer._run() is True


@pytest.mark.skipif("NOTICE_MATRIX" not in os.environ, reason="takes minutes: set NOTICE_MATRIX=1")
@pytest.mark.parametrize("target", ["command", "group", "all", 0, 1])
@pytest.mark.parametrize(
    ("launcher", "framework", "strategy"),
    [
        *[("python", framework, strategy) for framework in ("trainer", "fabric") for strategy in ("ddp", "ddp_spawn")],
        *[("torchrun", framework, "ddp") for framework in ("trainer", "fabric", "engine")],
        *[("deepspeed", "engine", "ddp"), ("fabric run", "fabric", "ddp")],
    ],
)
def test_every_launcher_and_target(launcher, framework, strategy, target):
    """The signals and the kinds of worker take turns."""
    turn = sum(f"{launcher}{framework}{strategy}{target}".encode())
    loader = {"multiprocessing_context": ("fork", "spawn")[turn // 4 % 2], "persistent_workers": turn % 3 == 0}
    case = {"framework": framework, "strategy": strategy, "loader": loader}
    assert check_notice(launcher, (TERM, INT, HUP, USR1)[turn % 4], target, **case) != 0

"""What each signal does to one rank, at each moment."""

import asyncio
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import psutil
import pytest

from lightning_async_ckpt import Saver, Settings
from lightning_async_ckpt.checkpointer.notices.notice import Notice
from lightning_async_ckpt.distributed.votes import Vote
from tests.checkpointer.notices.jobs import Training, assert_last_step_is_committed
from tests.support import eventually, state

SLURM = {f"SLURM_{name}": "0" for name in ("PROCID", "LOCALID", "NODEID")}
SLURM |= {"SLURM_NTASKS": "1", "SLURM_JOB_NAME": "job", "SLURM_JOB_ID": "7"}


@pytest.fixture
def slurm(tmp_path):
    """Its `scontrol` writes its arguments, and the checkpoints that exist, to `seen`."""
    (scontrol := tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" $(ls run) >> seen\n')
    scontrol.chmod(0o755)
    return SLURM | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}


@pytest.mark.slow
@pytest.mark.parametrize(("number", "name"), [(signal.SIGINT, "Ctrl-C"), (signal.SIGHUP, "SIGHUP")])
def test_a_terminals_signal_is_a_notice_even_if_it_ends_the_reader_of_the_output(number, name):
    with Training(output="tee") as job:
        job.signal_group(number)
        job.until_logged(f"Received {name}")
        job.until(
            lambda: not any(process.name() == "tee" and process.status() != "zombie" for process in job.processes())
        )
        assert job.finish() == 143
        assert_last_step_is_committed(job.folder)


@pytest.mark.slow
def test_a_second_ctrl_c_ends_it_at_once_but_an_echo_does_not():
    with Training(env={"LOCAL_RANK": "0"}) as job:
        job.signal_group(signal.SIGINT)
        job.until_logged("Received Ctrl-C")
        job.signal_group(signal.SIGINT)
        time.sleep(1.2)
        assert job.status is None
        job.signal_group(signal.SIGINT)
        assert job.wait(60) == 130 and "second Ctrl-C. A restart" in job.output()


@pytest.mark.slow
def test_nohup_and_the_scripts_own_handlers_hold():
    with Training(nohup=True, own_handlers=True) as job:
        job.signal(signal.SIGHUP)
        job.signal(signal.SIGUSR1, [job.pid])
        job.until_logged("most recent call first")
        job.signal(signal.SIGTERM, [job.pid])
        job.until_logged("Received SIGTERM")
        assert job.finish() == 143 and job.output().count("Received") == 1 and len(job.notes("own_handler")) == 1
        assert_last_step_is_committed(job.folder)


@pytest.mark.slow
@pytest.mark.parametrize("presses", [1, 2])
def test_a_notebook_survives_ctrl_c(presses):
    with Training(notebook=True, env={"LIGHTNING_ASYNC_CKPT_GRACE": "60" if presses == 1 else "0.1"}) as job:
        job.signal_group(signal.SIGINT)
        job.until_logged("Received Ctrl-C")
        if presses == 1:
            job.finish()
            assert_last_step_is_committed(job.folder)
        else:
            time.sleep(1)
            job.signal_group(signal.SIGINT)
        assert job.wait() == 0 and job.notes("survived")[0]["survived"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "case", "requeues"),
    [
        (signal.SIGUSR1, {"framework": "fabric"}, True),
        (signal.SIGUSR2, {"slurm": {"requeue_signal": signal.SIGUSR2}}, True),
        (signal.SIGUSR1, {"slurm": {"auto_requeue": False}}, False),
    ],
    ids=["plain-loop", "another-signal", "no-auto-requeue"],
)
def test_slurms_signal_commits_the_step_and_then_requeues(slurm, number, case, requeues):
    with Training(env=slurm, **case) as job:
        job.signal(number)
        job.until_logged(f"Received {number.name}")
        assert job.finish() == 143
        assert_last_step_is_committed(job.folder)
    seen = Path("seen").read_text() if Path("seen").exists() else ""
    assert (seen.startswith("requeue 7") and "continuous-3" in seen) if requeues else not seen


@pytest.mark.slow
def test_a_notice_does_not_wait_out_the_set_up_and_still_requeues(slurm):
    with Training(env=slurm, stuck="set-up") as job:
        job.signal(signal.SIGUSR1)
        assert job.wait(60) == 143 and "before the first step. A restart" in job.output()
    assert Path("seen").read_text().startswith("requeue 7")


@pytest.mark.slow
def test_a_step_that_holds_the_gil_ends_at_grace():
    with Training(stuck="gil", env={"LIGHTNING_ASYNC_CKPT_GRACE": "1"}) as job:
        job.signal(signal.SIGTERM, [job.pid])
        assert job.wait(60) == -signal.SIGKILL
        assert "Received SIGTERM" in job.output() and "stuck after a notice. A restart" in job.output()


@pytest.fixture
def notice():
    yield (made := Notice())
    made.stop_listening()


def test_listening_twice_leaves_nothing_behind(notice):
    def everything():
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        return handlers, set(threading.enumerate()), set(psutil.Process().children()), signal.set_wakeup_fd(-1)

    before = everything()
    notice.listen(60, str), notice.listen(60, str)
    signal.raise_signal(signal.SIGTERM)
    assert notice.vote == Vote.STOP
    notice.stop_listening(), notice.stop_listening()
    handlers, threads, children, wakeup = everything()
    assert (handlers, wakeup) == (before[0], -1) and threads <= before[1] and children <= before[2]
    assert notice.vote == Vote.NONE


def test_a_forked_child_keeps_its_signals_to_itself(notice):
    notice.listen(60, str)
    if not (child := os.fork()):
        signal.raise_signal(signal.SIGTERM)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
    time.sleep(0.1)
    assert notice.vote == Vote.NONE


@pytest.mark.parametrize("first", ["loop", "notice"])
def test_an_event_loop_and_a_notice_both_get_their_signals(notice, caplog, first):
    async def both():
        got = asyncio.Event()
        steps = [lambda: asyncio.get_running_loop().add_signal_handler(signal.SIGWINCH, got.set)]
        steps.insert(first == "loop", lambda: notice.listen(60, str))
        for step in steps:
            step()
        signal.raise_signal(signal.SIGWINCH), signal.raise_signal(signal.SIGTERM)
        await asyncio.wait_for(got.wait(), 30)
        notice.stop_listening()

    asyncio.run(both())
    assert "Received SIGTERM" in caplog.text


def test_a_handler_that_the_script_sets_later_does_not_hide_the_notice(notice):
    notice.listen(60, str)
    before, heard = signal.signal(signal.SIGTERM, lambda *_: heard.append(1)), []
    try:
        signal.raise_signal(signal.SIGTERM)
        assert eventually(lambda: notice.vote) == Vote.STOP and heard
    finally:
        signal.signal(signal.SIGTERM, before)


def test_the_uploader_survives_signals_while_it_starts(monkeypatch, caplog, cold_uploaders):
    class Signalled(subprocess.Popen):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
                self.send_signal(number)

    monkeypatch.setattr(subprocess, "Popen", Signalled)
    with Saver(Settings.read()) as saver:
        ticket = saver.save(state(1, 11), "a.ckpt")
    assert ticket.state == "committed" and "Starting it again" not in caplog.text

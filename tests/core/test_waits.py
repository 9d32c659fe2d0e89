"""No wait is silent, and none is for ever."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import nullcontext, suppress
from pathlib import Path

import psutil
import pytest

from harness.proxy import RESET
from lightning_async_ckpt import CheckpointError, Saver, Settings
from lightning_async_ckpt._util import reporting
from lightning_async_ckpt.uploader.client import Uploader
from tests.support import Ranks, assert_same, eventually, is_gone, part_of, state

pytestmark = pytest.mark.slow


def python(script, limit=":"):
    command = ["sh", "-c", f'{limit}; exec "$@"', "sh", sys.executable, "-c", script]
    return subprocess.run(command, capture_output=True, text=True)


def test_an_outage_a_hung_request_and_a_missing_rank_are_logged_with_their_ends(s3, caplog):
    def rule(request):
        if "down" in request.key and not over.is_set():
            return RESET
        over.wait(600 * ("hung" in request.key))

    over = threading.Event()
    with s3.saver() as down, s3.saver() as hung, Ranks(2, s3.options) as ranks:
        down.save(state(0), f"{s3.url}/first.ckpt").wait()
        s3.proxy.rule = rule
        down.save(state(1), f"{s3.url}/down.ckpt"), hung.save(state(1), f"{s3.url}/hung.ckpt")
        tickets = ranks.save(f"{s3.url}/x", 1, only=[0])
        try:
            eventually(lambda: caplog.text.count("Checkpoints are stuck for 20 s") == 3)
        finally:
            over.set()
        for ticket in tickets + ranks.save(f"{s3.url}/x", 1, only=[1]):
            ticket.wait(60)
        eventually(lambda: caplog.text.count("no longer stuck") == 3)
    for cause in ("no answer from", "has not answered a request", "waits for rank 1"):
        assert any(cause in line and "Saves pending: 1. Last commit:" in line for line in caplog.messages)
    assert "s ago." in next(line for line in caplog.messages if "no answer from" in line)


def test_a_stopped_uploader_is_reported_and_replaced(s3, caplog, monkeypatch):
    monkeypatch.setattr("lightning_async_ckpt.uploader.client.TICK", 0.2)  # the watchdog's seconds pass faster
    with s3.saver() as saver:
        saver.save(state(0), f"{s3.url}/x.ckpt").wait()
        (stopped,) = saver.uploader_pids()
        os.kill(stopped, signal.SIGSTOP)
        try:
            saver.save(state(1), f"{s3.url}/x.ckpt").wait(120)
        finally:
            is_gone(stopped) or os.kill(stopped, signal.SIGKILL)
    assert f"stuck for 20 s: the uploader process {stopped} does not answer" in caplog.text
    assert_same(s3.load("x.ckpt"), state(1))


@pytest.mark.parametrize("wait", ["free shared memory", "to be committed", "to load"])
def test_a_long_wait_says_what_it_waits_for(s3, caplog, monkeypatch, wait):
    monkeypatch.setattr(reporting, "FIRST_WORD_SECONDS", 0.2)
    with s3.saver(memory_budget="16MiB") as saver:
        saver.save(state(0), f"{s3.url}/x.ckpt").wait()
        gate = s3.proxy.hold(lambda request: True)
        (opener := threading.Thread(target=lambda: eventually(lambda: wait in caplog.text) and gate.open())).start()
        if wait == "to load":
            saver.load(f"{s3.url}/x.ckpt")
        for seed in range(2 if "memory" in wait else 1):
            saver.save(state(seed, 11), f"{s3.url}/x.ckpt")
    opener.join()
    assert any(line.startswith("Waiting for") and wait in line for line in caplog.messages)


def test_a_save_that_cannot_be_handed_over_fails(monkeypatch):
    def send(*arguments):
        raise OSError(24, "Too many open files")

    monkeypatch.setattr(Uploader, "send", send)
    with pytest.raises(CheckpointError, match="Too many open files"), Saver() as saver:
        saver.save(state(1), "x.ckpt")
        saver.wait(20)


@pytest.mark.parametrize("sharded", [False, True])
def test_after_an_interruption_the_newest_save_lands_first_and_stays(s3, sharded):
    with Ranks(2 if sharded else 1, s3.options) as ranks:

        def save(name, step):
            if sharded:
                return ranks.save(f"{s3.url}/{name}", step)
            return [ranks.savers[0].save(state(step), f"{s3.url}/{name}", step=step)]

        save("warm", 0)[0].wait(60)
        gate = s3.proxy.hold(part_of("oldest"))
        older = save("oldest", 1) + save("last", 2)
        gate.await_request()
        newest = save("last", 3)
        endings = [threading.Thread(target=saver.finish, args=(True,)) for saver in ranks.savers]
        try:
            for ending in endings:
                ending.start()
            newest[0].wait(30)
            assert {ticket.state for ticket in older} == {"pending"}
        finally:
            gate.open()
            for ending in endings:
                ending.join()
    key = f"last/{s3.read('last/latest').decode()}/rank0.pt" if sharded else "last"
    assert s3.load(key)["seed"] == (300 if sharded else 3) and {ticket.state for ticket in older} == {"committed"}
    assert sum(key.startswith("last") and key.endswith(".pt") for key in s3.keys()) == 2 * sharded


@pytest.mark.parametrize("waits", [False, True])
def test_parts_are_sent_at_low_priority_only_while_training_runs(s3, waits):
    def look(request):
        if part_of("x.ckpt")(request):
            threads = (thread.id for thread in psutil.Process(pid).threads() if thread.id != pid)
            lowered.append(any(policy(thread) == os.SCHED_IDLE for thread in threads))

    def policy(thread):
        with suppress(ProcessLookupError):
            return os.sched_getscheduler(thread)

    lowered = []
    with s3.saver() as saver:
        saver.save(state(1), f"{s3.url}/first.ckpt").wait()
        (pid,), s3.proxy.rule = saver.uploader_pids(), look
        with saver.operations.impatient() if waits else nullcontext():
            saver.save(state(1, 11), f"{s3.url}/x.ckpt").wait()
    assert set(lowered) == {not waits}


@pytest.mark.parametrize("limit", ["ulimit -v 8388608", "ulimit -f 2097152"])
def test_a_small_checkpoint_needs_no_large_limits(limit):
    done = python("from lightning_async_ckpt import Saver; Saver().save({}, 'x.ckpt').wait()", limit)
    assert done.returncode == 0 and Path("x.ckpt").exists(), done.stderr


def test_a_budget_beyond_the_machine_is_only_a_bound():
    with Saver(Settings.read(memory_budget="1000TB")) as saver:
        assert saver.save({}, "x.ckpt").wait() is None and Path("x.ckpt").exists()


def test_a_failure_at_exit_lets_the_other_exit_handlers_run():
    Path("file").touch()
    done = python(
        "import atexit; atexit.register(print, 'ran')\n"
        "from lightning_async_ckpt import Saver; saver = Saver(); saver.save({}, 'file/x')"
    )
    assert (done.returncode, done.stdout) == (1, "ran\n")


def test_an_uploader_in_a_thread_finishes_at_exit():
    done = python(
        "import atexit, fsspec, torch, lightning_async_ckpt as p\n"
        "atexit.register(lambda: print(fsspec.filesystem('memory').ls('/run', detail=False)))\n"
        "saver = p.Saver(p.Settings.read(bandwidth='30MB'))\n"
        "saver.save(torch.ones(3 << 20), 'memory://run/a'), saver.link('memory://run/a', 'memory://run/b')"
    )
    assert (done.returncode, done.stdout) == (0, "['/run/a', '/run/b']\n"), done.stderr

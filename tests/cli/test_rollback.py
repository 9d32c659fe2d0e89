"""`rollback` and `fork`. tests/contract has them for every adapter."""

import shutil
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers.trainer_utils import get_last_checkpoint

from harness.proxy import Reply
from lightning_async_ckpt import Checkpointer, CheckpointError
from lightning_async_ckpt.errors import OvertakenError
from lightning_async_ckpt.export import newest
from lightning_async_ckpt.lineage import attempts, rollback
from lightning_async_ckpt.lineage.record import Record
from lightning_async_ckpt.storage.access import Access
from tests import support
from tests.checkpointer.watching.loops import status_of
from tests.faults.recovery import newest_whole_step
from tests.integrations.huggingface import test_continuous as hugging_face
from tests.integrations.torch.test_checkpointer import Job, unbroken
from tests.noisy import shuffled
from tests.support import assert_same, eventually

pytestmark = pytest.mark.slow


def train(steps, url="run", in_step=lambda run: None, ballast=None, **keywords):
    """It stores its last step. Returns the job."""
    job = Job()
    with Checkpointer(url, job.state | ballast if ballast else job.state, **{"keep": 9} | keywords) as run:
        for batch in run.continuous(shuffled(), steps=steps):
            job.train(batch)
            in_step(run)
    return job


def files(folder="run"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def checkpoints(folder="run"):
    return {path: data for path, data in files(folder).items() if path.suffix == ".ckpt"}


def test_no_retention_touches_what_a_rollback_has_left_and_another_rollback_undoes_it(command):
    train(2), train(4), train(6)
    before = checkpoints()
    assert command(None, "rollback", "run", "--to", 2)[1]["step"] == 2
    assert status_of("run").items() >= {"state": "stopped", "stored_step": 2}.items()
    assert (
        newest.read(Access().store(run := str(Path("run").resolve())), run, None, lambda found: found.stamp.step) == 2
    )
    assert [train(steps, keep=1).steps for steps in (4, 5, 7)] == [2, 1, 2]
    assert before.items() < checkpoints().items() and len(checkpoints()) == 4
    assert {each["reason"] for each in command(None, "gc", "run")[1]["kept"]} == {"abandoned line", "starting point"}
    assert command(None, "rollback", "run", "--to", "continuous-6.ckpt")[0] == 0
    job = train(8)
    assert job.steps == 2
    assert_same(job.result(), unbroken(8))


def test_a_script_that_passes_its_newest_checkpoint_does_not_undo_the_rollback(command, caplog):
    train(2), train(4)
    command(None, "rollback", "run", "--to", 2)
    assert train(5, start="run/continuous-4.ckpt").steps == 3 and "which a rollback has left" in caplog.text


def test_newer_steps_in_the_tier_do_not_undo_the_rollback(command):
    def crash(run):
        run.save_step(run.step, for_store=False)
        run.wait()
        if run.step == 5:
            raise ZeroDivisionError

    tier = {"spill_dir": "tier", "overhead": 0.999, "upload_interval": "1h"}
    train(2, **tier)
    with pytest.raises(ZeroDivisionError):
        train(9, in_step=crash, **tier)
    assert max(entry["step"] for entry in command(None, "ls", "tier")[1]) > 2
    # As if that job had begun while the store was down, so the rollback gets its number.
    Path("run", attempts.FOLDER, "2.json").unlink()
    assert command(None, "rollback", "run", "--to", 2)[0] == 0
    job = train(7, **tier)
    assert job.steps == 5
    assert_same(job.result(), unbroken(7))


def test_nor_does_a_peers_copy(command, warm_python):
    support.run("with_peers.py", 2, steps=2)
    with support.job("with_peers.py", 2, steps=10**6) as started:
        eventually(lambda: newest_whole_step(["tier1"]) > 2 or started.processes[0].poll(), 300)
        Path("crash").touch()
        started.wait()
    Path("crash").unlink(), shutil.rmtree("tier0", ignore_errors=True)
    assert newest_whole_step(["tier1"]) > 2 and command(None, "rollback", "run", "--to", 2)[0] == 0
    assert support.run("with_peers.py", 2, steps=3).said("start") == [2] and not newest_whole_step(["tier0", "tier1"])


def test_an_attempt_from_after_the_rollback_counts_though_only_the_tiers_know_it():
    stored = Record(3, line=3, rollback=3, origin="continuous-2.ckpt")
    later = replace(stored, attempt=5)
    assert rollback.settle(stored, [Record(2), Record(4), later]) == (later, {4})


def test_a_job_that_began_while_the_store_was_down_does_not_outbid_the_rollback(command):
    train(2)
    command(None, "rollback", "run", "--to", 2)
    access, folder = Access(), str(Path("run").resolve())
    claim = attempts.Claim(access.spec(folder), folder, Record(9, owner="unaware"), is_written=False)
    with pytest.raises(OvertakenError, match=r"rolled back to continuous-2\.ckpt"):
        claim.check(access.store(folder))


def test_a_variable_keeps_milestones_by_time_across_restarts_to_go_back_to(command, monkeypatch):
    monkeypatch.setenv("LIGHTNING_ASYNC_CKPT_KEEP_EVERY", "1ms for 3ms")
    for steps in range(1, 6):
        train(steps, keep=1, in_step=lambda run: time.sleep(0.002))
    assert sorted(entry["step"] for entry in command(None, "ls", "run")[1]) == [3, 4, 5]
    assert command(None, "rollback", "run", "--to", 3)[0] == 0 and train(5).steps == 2


def test_a_live_run_is_not_rolled_back_but_may_be_forked(command):
    def try_both(run):
        assert eventually(lambda: list(Path("run", attempts.FOLDER).glob("2-*.pulse")))
        status, result = command(None, "rollback", "run", "--to", 2)
        assert status == 2 and "is live" in result["error"]
        assert command(None, "fork", "run", "fork", "--at", 2)[0] == 0

    train(2)
    assert train(3, in_step=try_both).steps == 1 == train(3, "fork").steps


@pytest.mark.parametrize("verb", [("rollback", "--to"), ("fork", "new", "--at")], ids=lambda verb: verb[0])
def test_a_bad_request_names_the_cause_and_changes_nothing(command, verb):
    train(2), train(3), train(4)
    flipped, cut = Path("run/continuous-3.ckpt"), Path("run/continuous-4.ckpt")
    data = bytearray(flipped.read_bytes())
    data[data.index(b"scheduler")] ^= 1
    flipped.write_bytes(data), cut.write_bytes(cut.read_bytes()[:-99])
    Path("empty").mkdir()
    before = files(".")
    for url, step, expected, cause in [
        ("rum", 2, 2, "There is nothing at"),
        ("empty", 2, 2, "no run with continuous checkpoints"),
        ("run", 5, 2, "no checkpoint at 5. The good steps are: 2, 3."),
        ("run", 3, 1, "checksum"),
        ("run", 4, 1, "truncated"),
    ]:
        status, result = command(None, verb[0], url, *verb[1:], step)
        assert status == expected and cause in result["error"], result
    assert files(".") == before and not Path("new").exists()


def test_a_fork_refuses_a_target_that_holds_something(command):
    train(2)
    Path("notes").mkdir(), Path("notes/a.txt").touch()
    assert command(None, "fork", "run", "fork", "--at", 2)[0] == 0
    before = files(".")
    for target in ("run", "fork", "notes", "notes/a.txt"):
        assert "is not empty" in command(None, "fork", "run", target, "--at", 2)[1]["error"]
    assert files(".") == before


def test_a_fork_streams_between_stores_and_copies_on_the_server_within_one(command, s3):
    ballast = {"ballast": torch.ones(3 << 20)}  # 12 MiB
    train(2, ballast=ballast)
    assert command(s3, "fork", "run", f"{s3.url}/a", "--at", 2)[0] == 0
    s3.proxy.requests.clear()
    assert command(s3, "fork", f"{s3.url}/a", f"{s3.url}/b", "--at", 2, "--no-verify")[0] == 0
    assert s3.proxy.bytes_sent() + s3.proxy.bytes_read() < 2 << 20
    assert s3.read("b/continuous-2.ckpt") == Path("run/continuous-2.ckpt").read_bytes()
    other = Checkpointer(f"{s3.url}/b", Job(lr=0.5).state | ballast, storage_options=s3.options)
    with pytest.raises(CheckpointError, match="another experiment"), other:
        other.restore()


def test_a_fork_that_has_failed_is_no_run_until_it_is_made_again(command, s3):
    train(2)
    s3.proxy.spoil(lambda request: request.key.endswith(".ckpt") and request.size, Reply(403, "AccessDenied"))
    assert command(s3, "fork", "run", f"{s3.url}/a", "--at", 2)[0] == 2
    s3.proxy.rule = lambda request: None
    with pytest.raises(CheckpointError, match="If a fork did not finish"):
        train(3, f"{s3.url}/a", storage_options=s3.options)
    assert command(s3, "fork", "run", f"{s3.url}/a", "--at", 2)[0] == 0
    assert train(3, f"{s3.url}/a", storage_options=s3.options).steps == 1


@pytest.mark.parametrize("step", [2, 3])
def test_hugging_faces_own_saves_neither_undo_a_rollback_nor_are_lost_to_it(command, step):
    saves = {"save_strategy": "steps", "save_steps": 2, "output_dir": "run"}
    hugging_face.start(at=3, **saves)
    if step == 2:
        hugging_face.start(at=5, **saves)
    saved = {entry["taken"] for entry in command(None, "ls", "run")[1]}
    assert command(None, "rollback", "run", "--to", step)[0] == 0
    _, steps = hugging_face.start(resume=get_last_checkpoint("run"), save_total_limit=1, **saves)
    assert steps == [*range(step + 1, 9)]
    assert saved < {entry["taken"] for entry in command(None, "ls", "run")[1]}
    assert not Path("run/checkpoint-6").exists()

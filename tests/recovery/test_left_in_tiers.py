"""Resuming from the tier, in one process. tests/faults/test_recovery.py has several nodes and real kills."""

import os
import shutil
import stat
import time
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from harness.proxy import RESET
from lightning_async_ckpt import AsyncS3CheckpointIO, Checkpointer, CheckpointError, ContinuousCheckpoint
from lightning_async_ckpt.cli.main import main
from tests.faults.recovery import entries, newest_whole_step
from tests.integrations.lightning.test_continuous import fit
from tests.models import Hook
from tests.support import assert_same, eventually, part_of

pytestmark = pytest.mark.filterwarnings("ignore")


def train(s3, *callbacks, upload_interval=1000, settings=None, **keywords):
    """Every step is worth a snapshot."""
    io = AsyncS3CheckpointIO(storage_options=s3.options, spill_dir="tier", **(settings or {}))
    callback = ContinuousCheckpoint(f"{s3.url}/run", overhead=0.999, upload_interval=upload_interval)
    return fit(callback, Hook(on_train_batch_start=lambda trainer: time.sleep(0.02)), *callbacks, io=io, **keywords)


def crash_once_a_step_is_in_the_tier(s3, **keywords):
    def crash(trainer):
        if newest_whole_step(["tier"]) >= 3:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        train(s3, Hook(on_train_batch_start=crash), max_epochs=999, **keywords)
    return newest_whole_step(["tier"])


def checkpoints(s3):
    return [key for key in s3.keys() if key.endswith(".ckpt")]


def test_a_restart_trains_on_from_the_tier_while_the_store_catches_up(s3, caplog):
    step = crash_once_a_step_is_in_the_tier(s3)
    assert checkpoints(s3) == []
    gate, epochs = s3.proxy.hold(part_of(".ckpt")), step // 7 + 2

    def open_gate_at_the_last_step(trainer):
        if trainer.global_step == 7 * epochs - 1:
            gate.await_request()
            assert checkpoints(s3) == []
            gate.open()

    resumed = train(s3, Hook(on_train_batch_start=open_gate_at_the_last_step), max_epochs=epochs, number=1)
    unbroken = fit(max_epochs=epochs)
    assert resumed.steps == unbroken.steps[step:] and "only in the tiers" in caplog.text
    assert_same(resumed.state_dict(), unbroken.state_dict())
    assert {s3.load(key)["global_step"] for key in checkpoints(s3)} == {step, 7 * epochs}


def plain_state():
    return {"weights": torch.zeros(1 << 20)}


def leave_snapshots(*for_store):
    """One for each step, from 1. The weights hold the step. Returns the file of the newest."""
    state = plain_state()
    with pytest.raises(ZeroDivisionError), Checkpointer("run", state, spill_dir="tier") as run:
        run.restore()
        for step, is_stored in enumerate(for_store, 1):
            state["weights"].fill_(step)
            run.batches = step
            run.save_step(step, for_store=is_stored)
            run.wait()
        raise ZeroDivisionError
    return max(entries("tier"), key=lambda found: found[1]["step"])[0] / "files" / "checkpoint"


def resumed_step():
    state = plain_state()
    with Checkpointer("run", state, spill_dir="tier") as run:
        step = run.restore()
    assert state["weights"].eq(step).all()
    return step


def test_a_restore_from_the_tier_reads_the_tensors_once(monkeypatch):
    size, sizes = leave_snapshots(False).stat().st_size, []
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: sizes.append(count := preadv(*arguments)) or count)
    assert resumed_step() == 1 and size < sum(sizes) < 1.5 * size


@pytest.mark.parametrize(
    ("for_store", "offset", "step"),
    [([True, False], 9999, 1), ([True, False], 5, 1), ([True], 9999, 1), ([False], 9999, 0)],
    ids=["a tensor", "a header", "the store has it", "there is no other"],
)
def test_a_damaged_snapshot_gives_way_to_the_next_best(caplog, for_store, offset, step):
    file = leave_snapshots(*for_store)
    data = bytearray(file.read_bytes())
    data[offset] ^= 1
    file.write_bytes(data)
    assert resumed_step() == step and caplog.text.count("in the tier is damaged") == 1 and not file.exists()


def test_a_crashed_job_waits_no_longer_than_grace_for_what_its_tier_has(s3, caplog):
    def crash(trainer):
        if newest_whole_step(["tier"]):
            raise ZeroDivisionError

    s3.proxy.spoil(part_of(".ckpt"), RESET)
    settings = {"grace": 0.5, "retry_timeout": 10}
    with pytest.raises(ZeroDivisionError):
        train(s3, Hook(on_train_batch_start=crash), upload_interval=0, settings=settings, max_epochs=999)
    assert "still pending after grace" in caplog.text and newest_whole_step(["tier"])


@pytest.mark.slow
@pytest.mark.parametrize("upload_interval", [0, 1000])
def test_the_tier_holds_a_few_private_snapshots_and_none_at_the_end(s3, upload_interval):
    counts, modes, seen = [], set(), set()

    def look(trainer):
        found = list(entries("tier"))
        counts.append(len(found))
        seen.update(fields["step"] for _, fields in found)
        modes.update(stat.S_IMODE(entry.stat().st_mode) for entry in os.scandir() if entry.name == "tier")
        trainer.should_stop = len(seen) >= 12

    train(s3, Hook(on_train_batch_start=look), upload_interval=upload_interval, max_epochs=999)
    assert max(counts) <= 3 and modes == {0o700} and os.listdir("tier") == []
    assert len(checkpoints(s3)) == (1 if upload_interval else 2)


@pytest.mark.slow
@pytest.mark.parametrize("keeps_marker", [False, True])
def test_a_deleted_run_is_never_resumed_from_the_tier(s3, caplog, keeps_marker):
    train(s3, max_epochs=1)
    crash_once_a_step_is_in_the_tier(s3)
    for key in checkpoints(s3) if keeps_marker else s3.keys():
        s3.delete(key)
    assert train(s3, max_epochs=1).steps[0] == (0, 0) and caplog.text.count("has been deleted") == 1


@pytest.mark.slow
def test_last_comes_from_the_tier_without_waiting_for_its_upload(s3):
    def run(*callbacks, **keywords):
        io = AsyncS3CheckpointIO(storage_options=s3.options, spill_dir="tier", retry_timeout=0.3)
        return fit(ModelCheckpoint(f"{s3.url}/run", save_last=True), *callbacks, io=io, **keywords)

    s3.proxy.spoil(part_of(".ckpt"), RESET)
    with pytest.raises(CheckpointError, match="It is kept in"):
        run(max_epochs=1)
    gate, stored = s3.proxy.hold(part_of(".ckpt")), []
    watch = Hook(
        on_train_batch_start=lambda trainer: trainer.global_step == 9 and (stored.append(checkpoints(s3)), gate.open())
    )
    assert run(watch, max_epochs=2, ckpt_path="last").steps[0] == (1, 0) and stored == [[]]
    assert checkpoints(s3) == ["run/epoch=1-step=14.ckpt", "run/last.ckpt"]


@pytest.mark.slow
def test_a_store_that_is_down_at_the_start_is_an_error_unless_the_tier_has_the_run(s3):
    s3.proxy.spoil(lambda request: True, RESET)
    with pytest.raises(CheckpointError, match="Cannot save checkpoints"):
        train(s3)


@pytest.mark.slow
def test_peer_copies_need_a_tier_and_say_when_there_is_no_peer(s3, caplog):
    with pytest.raises(CheckpointError, match="Set spill_dir too"):
        AsyncS3CheckpointIO(peer_copies=1)
    train(s3, settings={"peer_copies": 1}, max_epochs=1)
    assert caplog.text.count("all ranks share one tier") == 1


@pytest.mark.slow
def test_ls_shows_the_tier_and_gc_takes_only_what_no_restart_needs(s3, monkeypatch, capsys):
    step = crash_once_a_step_is_in_the_tier(s3)
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    eventually(lambda: main(["ls", "tier"]) == 0)
    assert f"not uploaded  {s3.url}/run/continuous-{step}.ckpt" in capsys.readouterr().out
    tomorrow = time.time() + 86400
    monkeypatch.setattr("lightning_async_ckpt.cli.gc.time", type("Later", (), {"time": lambda: tomorrow}))
    assert main(["gc", "tier", "--delete"]) == 0 and newest_whole_step(["tier"]) == step
    shutil.copytree("tier", "elsewhere")
    train(s3, max_epochs=step // 7 + 1)
    assert main(["gc", "elsewhere"]) == 0 and newest_whole_step(["elsewhere"]) == step
    assert main(["gc", "elsewhere", "--delete"]) == 0 and list(Path("elsewhere").iterdir()) == []
    assert "the store has overtaken" in capsys.readouterr().out

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from harness.proxy import Reply
from lightning_async_ckpt import CheckpointError, Saver, Settings
from lightning_async_ckpt.core.leases import SharedCopy
from lightning_async_ckpt.core.options import SaveOptions
from lightning_async_ckpt.snapshot.capture import RankFiles
from tests.support import MIB, assert_same, eventually, is_gone, job, part_of, state


def arena_bytes(pid=None):
    """The memory in the arenas that a process holds open."""
    sizes = {}
    for link in Path(f"/proc/{pid or os.getpid()}/fd").iterdir():
        if link.exists() and "memfd:lightning-async-ckpt" in os.readlink(link):
            sizes[link.stat().st_ino] = link.stat().st_blocks * 512
    return sum(sizes.values())


def test_the_file_holds_the_state_at_the_call(s3):
    gate, value = s3.proxy.hold(lambda request: True), state(1, 11) | {"log": [1]}
    with s3.saver() as saver:
        ticket = saver.save(value, f"{s3.url}/x.ckpt", step=7)
        value["w0"].zero_()
        value["log"].append(2)
        assert ticket.state == "pending" and s3.keys() == []
        gate.open()
    assert_same(s3.load("x.ckpt"), state(1, 11) | {"log": [1]})


def test_operations_on_one_path_apply_in_order_and_a_load_waits(s3):
    with s3.saver() as saver:
        saver.save(state(1, 21), f"{s3.url}/x.ckpt")
        saver.save(state(2), f"{s3.url}/x.ckpt")
        saver.remove(f"{s3.url}/x.ckpt")
        saver.save(state(3), f"{s3.url}/x.ckpt")
        saver.save(state(4, 11), f"{s3.url}/y.ckpt")
        saver.remove(f"{s3.url}/y.ckpt")
        assert_same(saver.load(f"{s3.url}/x.ckpt"), state(3))
    assert s3.keys() == ["x.ckpt"]


def test_old_checkpoint_survives_when_its_replacement_fails(s3):
    s3.proxy.spoil(part_of("new"), Reply(403, "AccessDenied"))
    with s3.saver() as saver:
        saver.save(state(1), f"{s3.url}/old.ckpt")
        saver.save(state(2), f"{s3.url}/new.ckpt")
        removal = saver.remove(f"{s3.url}/old.ckpt")
        with pytest.raises(CheckpointError, match="new.ckpt"):
            saver.wait()
        removal.wait()
        assert removal.state == "dropped" and s3.keys() == ["old.ckpt"]
        saver.remove(f"{s3.url}/old.ckpt")  # the user has heard of the failure, and means it
    assert s3.keys() == []


def test_on_error_warn_logs_and_goes_on(s3, caplog):
    s3.proxy.spoil(part_of("bad"), Reply(403, "AccessDenied"))
    with s3.saver(on_error="warn") as saver:
        saver.save(state(1), f"{s3.url}/bad.ckpt")
        saver.save(state(2), f"{s3.url}/good.ckpt")
    assert f"Could not save {s3.url}/bad.ckpt" in caplog.text and s3.keys() == ["good.ckpt"]


def test_a_wait_that_times_out_leaves_the_save_running(s3):
    gate = s3.proxy.hold(part_of("x.ckpt"))
    with s3.saver() as saver:
        saver.save(state(1), f"{s3.url}/x.ckpt")
        with pytest.raises(CheckpointError, match="not committed in time"):
            saver.wait(0.1)
        gate.open()
    assert s3.keys() == ["x.ckpt"]


@pytest.mark.slow
def test_a_full_arena_makes_the_caller_wait_and_memory_stays_flat(s3):
    before = arena_bytes()
    with s3.saver(memory_budget="16MiB") as saver:
        for seed in range(12):
            saver.save(state(seed, 6), f"{s3.url}/{seed}.ckpt")
            assert len(saver.pending()) <= 3 and arena_bytes() - before <= 16 * MIB
        (pid,) = saver.uploader_pids()
    assert all(s3.load(f"{seed}.ckpt")["w3"].equal(state(seed, 6)["w3"]) for seed in range(12))
    assert is_gone(pid) and arena_bytes() == before


def test_supersede_skips_a_queued_save_and_keeps_its_removal(s3):
    with s3.saver(memory_budget="16MiB", when_full="supersede") as saver:
        saver.save(state(0), f"{s3.url}/0.ckpt").wait()
        gate, tickets = s3.proxy.hold(part_of("1.ckpt")), []
        for seed in (1, 2, 3, 4):
            tickets.append(saver.save(state(seed, 7), f"{s3.url}/{seed}.ckpt", series="steps"))
            saver.poll()
            saver.remove(f"{s3.url}/{seed - 1}.ckpt")
            gate.await_request()
        gate.open()
    assert [ticket.state for ticket in tickets] == ["committed", "dropped", "dropped", "committed"]
    assert s3.keys() == ["4.ckpt"]


@pytest.mark.slow
def test_a_budget_below_the_state_streams_the_same_file(any_s3):
    value, before = state(1, 70, tensors=9) | {"small": list(torch.arange(500).clone().split(1))}, arena_bytes()
    with any_s3.saver(memory_budget="16MiB") as saver:
        saver.save(value, f"{any_s3.url}/streamed.ckpt")
        assert arena_bytes() - before <= 16 * MIB
    with any_s3.saver() as saver:
        saver.save(value, f"{any_s3.url}/whole.ckpt")
    streamed, whole = (any_s3.read(key).rpartition(b"PK\x05\x06")[0] for key in ("streamed.ckpt", "whole.ckpt"))
    assert streamed == whole  # up to the comment, which has the save's id and time
    assert_same(any_s3.load("streamed.ckpt"), value)


def test_a_streamed_save_that_fails_releases_the_caller(s3):
    s3.proxy.spoil(lambda r: r.query.get("partNumber") == ["2"], Reply(403, "AccessDenied"))
    with pytest.raises(CheckpointError, match="access denied"), s3.saver(memory_budget="16MiB") as saver:
        saver.save(state(1, 70), f"{s3.url}/x.ckpt")
    assert s3.keys() == [] and s3.uploads() == []


def test_the_same_state_twice_is_copied_once(s3):
    gate, value, before = s3.proxy.hold(lambda request: True), state(1, 30), arena_bytes()
    with s3.saver() as saver:
        options = SaveOptions(shared_copy=SharedCopy())
        saver.submit(RankFiles.single(value), f"{s3.url}/best.ckpt", options)
        saver.submit(RankFiles.single(value | {"extra": torch.ones(3)}), f"{s3.url}/last.ckpt", options)
        assert arena_bytes() - before < 31 * MIB
        gate.open()
    assert_same(s3.load("last.ckpt"), value | {"extra": torch.ones(3)})


@pytest.mark.slow
def test_a_bandwidth_cap_is_kept(s3):
    with s3.saver(bandwidth="8MiB") as saver:
        ticket = saver.save(state(1, 16), f"{s3.url}/x.ckpt")
    assert ticket.speed <= 8.5 * MIB


def test_the_uploader_is_low_in_priority_and_never_loads_torch_or_cuda(s3, cold_uploaders):
    with s3.saver() as saver:
        saver.save(state(1, 11), f"{s3.url}/x.ckpt").wait()
        uploader = psutil.Process(saver.uploader_pids()[0])
        assert uploader.nice() > psutil.Process().nice()
        assert not [
            m.path for m in uploader.memory_maps() if any(name in m.path for name in ("libtorch", "libcuda", "numpy"))
        ]
        assert not [
            file.path for file in uploader.open_files() if "w" in file.mode and "memfd" not in file.path and file.fd > 2
        ]


@pytest.mark.slow
@pytest.mark.parametrize("operation", ["UploadPart", "Complete", "Delete"])
def test_a_dead_uploader_is_restarted_and_its_work_resent(s3, operation):
    with s3.saver() as saver:
        saver.save(state(1), f"{s3.url}/old.ckpt").wait()
        gate = s3.proxy.hold(lambda r: r.operation == operation and r.key.endswith(".ckpt"))
        saver.save(state(2, 11), f"{s3.url}/new.ckpt")
        saver.remove(f"{s3.url}/old.ckpt")
        gate.await_request()
        os.kill(saver.uploader_pids()[0], signal.SIGKILL)
        gate.open()
    assert s3.keys() == ["new.ckpt"] and s3.uploads() == []
    assert_same(s3.load("new.ckpt"), state(2, 11))


def test_an_uploader_that_cannot_run_is_an_error(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    with pytest.raises(CheckpointError, match="uploader process died"), Saver() as saver:
        saver.save(state(1), "x.ckpt")


@pytest.mark.slow
def test_once_handed_over_it_lands_even_beside_a_forked_child(s3):
    gate = s3.proxy.hold(part_of("x.ckpt"))
    with job("save_and_die.py", env=s3.env, url=f"{s3.url}/x.ckpt") as started:
        assert started.wait() == [-signal.SIGKILL]
        (pids,) = started.said("pids")
        try:
            assert arena_bytes(pids["child"]) == 0
            gate.open()
            eventually(lambda: is_gone(pids["uploader"]))
        finally:
            os.kill(pids["child"], signal.SIGKILL)
    assert_same(s3.load("x.ckpt"), state(1, 11))


@pytest.mark.slow
def test_a_failure_that_nobody_waited_for_fails_the_process():
    Path("file").touch()
    script = "from lightning_async_ckpt import Saver; saver = Saver(); saver.save({}, 'file/x.ckpt')"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 1 and "Could not save" in result.stderr


def test_saving_works_without_memfd(monkeypatch):
    monkeypatch.delattr(os, "memfd_create")
    with Saver(Settings.read()) as saver:
        saver.save(state(1), "x.ckpt")
    assert_same(torch.load("x.ckpt"), state(1))

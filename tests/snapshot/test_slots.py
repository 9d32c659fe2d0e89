"""A tier on tmpfs adopts the shared memory that a snapshot was copied to."""

import os
import signal
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
import torch.distributed as dist

from harness import LOOPBACK_ONLY, forks
from lightning_async_ckpt import Checkpointer
from lightning_async_ckpt.snapshot import slots
from lightning_async_ckpt.tiers.local import LocalTier
from tests.support import MIB

pytestmark = pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="there is no tmpfs")
SIZE = 14 * MIB
NEVER = {"overhead": 1e-9, "upload_interval": 1e6}


@pytest.fixture
def tier():
    with TemporaryDirectory(dir="/dev/shm") as folder:
        yield folder


def checkpointer(tier, **settings):
    state = {"net": torch.nn.Linear(SIZE // 4 - 1, 1), "small": [torch.zeros(3), torch.zeros(0)]}
    return Checkpointer("run", state, spill_dir=tier, **NEVER | settings)


def weights(step):
    return torch.arange(SIZE // 4 - 1.0)[None] + step


def snapshot(run, step):
    run.state["net"].weight.data.copy_(weights(step))
    run.batches = step
    run.save_step(step, for_store=False)
    run.wait()


def resumed_step(tier):
    with checkpointer(tier) as run:
        step = run.restore()
    assert not step or torch.equal(run.state["net"].weight, weights(step))
    return step


def resident(tier, run=None):
    """The bytes of the pages in the tier and in the arena, by file."""
    found = [path.stat() for path in Path(tier).rglob("*")]
    found += [os.fstat(run.saver.operations.channel.arena.descriptor)] if run else []
    return {(each.st_dev, each.st_ino): each.st_blocks * 512 for each in found if each.st_blocks * 512 > MIB}


def test_a_steady_run_holds_two_snapshots_in_the_same_pages(tier):
    seen = {}
    with checkpointer(tier, overhead=0.999) as run:
        run.restore()
        channel = run.saver.operations.channel
        for arena in (channel.arena, *channel.leases.slots.all):
            arena.await_warm()
        warm = resident(tier, run)
        while run._snapshots.count < 6:
            run.after_step()
            run.wait()
            seen |= resident(tier, run)
        assert seen == warm and sum(warm.values()) < 2.5 * SIZE and LocalTier(tier).entries()[-1].is_in_slot()
    assert os.listdir(tier) == []


def test_a_slot_is_not_written_to_while_an_entry_has_it(tier):
    with suppress(ZeroDivisionError), checkpointer(tier) as run:
        run.restore()
        for step in (1, 2, 3):  # none is retired
            snapshot(run, step)
        raise ZeroDivisionError
    entries = LocalTier(tier).entries()
    assert [entry.is_in_slot() for entry in entries] == [True, True, False]
    for entry in entries:
        entry.verify()


def killed(tier):
    run = checkpointer(tier)
    run.restore()
    snapshot(run, 1)
    for pid in (*run.saver.uploader_pids(), os.getpid()):
        os.kill(pid, signal.SIGKILL)


def test_a_snapshot_outlives_trainer_and_uploader_and_the_next_job_frees_the_rest(tier, tmp_path):
    with forks.ranks(1, tmp_path, dict(os.environ), killed, tier) as job:
        assert job.wait() == [-signal.SIGKILL], job.output()
    assert LocalTier(tier).entries()[0].is_in_slot() and LocalTier(tier).scrap()
    assert resumed_step(tier) == 1
    assert torch.equal(torch.load("run/continuous-1.ckpt")["net"]["weight"], weights(1))
    assert not LocalTier(tier).scrap() and len(resident(tier)) <= 1


@pytest.mark.parametrize(("name", "at"), [("checkpoint.slot", MIB), ("checkpoint.map", 20), ("checkpoint.slot", None)])
def test_a_damaged_slot_or_map_gives_way_to_the_snapshot_before(tier, name, at):
    with suppress(ZeroDivisionError), checkpointer(tier) as run:
        run.restore()
        snapshot(run, 1), snapshot(run, 2)
        raise ZeroDivisionError
    with open(Path(LocalTier(tier).entries()[-1].folder, "files", name), "r+b") as file:
        os.pwrite(file.fileno(), b"damage", at) if at else file.truncate(MIB)
    assert resumed_step(tier) == 1


def test_saves_go_on_if_the_slots_cannot_be_allocated_or_are_deleted(tier, monkeypatch):
    def refuse(*_):
        raise OSError("No space left on device")

    with suppress(ZeroDivisionError), checkpointer(tier) as run:
        with monkeypatch.context() as patch:
            patch.setattr(slots.os, "posix_fallocate", refuse)
            run.restore()
            snapshot(run, 1)
        for path in Path(tier).glob("slots-*/[01]"):
            path.unlink()
        snapshot(run, 2)
        raise ZeroDivisionError
    assert [entry.is_in_slot() for entry in LocalTier(tier).entries()] == [False, False]
    assert resumed_step(tier) == 2


def on_a_node(root):
    dist.init_process_group("gloo")
    with suppress(ZeroDivisionError), checkpointer(tier := f"{root}/{dist.get_rank()}", peer_copies=1) as run:
        run.restore()
        snapshot(run, 1)
        raise ZeroDivisionError
    (entry,) = LocalTier(tier).entries()
    entry.verify()
    assert entry.is_in_slot() != entry.is_copy
    if entry.is_copy:
        entry.discard()
    assert resumed_step(tier) == 1


def test_a_peer_copies_and_resumes_from_a_slot(tier, tmp_path):
    with forks.ranks(2, tmp_path, os.environ | LOOPBACK_ONLY, on_a_node, tier) as job:
        assert job.wait() == [0, 0], job.output()[-6000:]

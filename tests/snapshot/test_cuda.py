"""These run wherever there is a GPU."""

import psutil
import pytest
import torch

from lightning_async_ckpt import AsyncS3CheckpointIO, Saver, Settings
from lightning_async_ckpt.snapshot import copiers
from lightning_async_ckpt.snapshot.arena import Arena
from lightning_async_ckpt.snapshot.ownership import Ownership, Regions
from tests.models import essentials, fit
from tests.support import MIB, assert_same

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def queue_slow_work(device):
    """Keeps the current stream busy for far longer than the host needs to reach its next line."""
    matrix = torch.ones(8192, 8192, device=device)
    for _ in range(60):
        matrix = matrix @ matrix / 8192


@pytest.mark.parametrize("room", ["plenty", "none"])
@pytest.mark.parametrize("index", [0, -1], ids=["first_device", "last_device"])
def test_copies_follow_queued_work_and_precede_later_work_without_a_host_wait(monkeypatch, room, index):
    if room == "none":
        monkeypatch.setattr(copiers, "room_on_device", lambda device: 0)
    device = torch.device("cuda", index % torch.cuda.device_count())
    weights, moments = torch.zeros(2, 40 * MIB, device=device).unbind()
    weights, moments = weights.clone(), moments.clone()
    with Saver() as saver:
        saver.warm(".", 400 * MIB, device)
        for value in (1, 2):  # the first round pins the arena and fills the allocator's cache
            queue_slow_work(device)
            weights.data.fill_(value), moments.data.fill_(value)
            queued = torch.cuda.current_stream(device).record_event()
            saver.save([weights, moments], "x.ckpt", ownership=Ownership(Regions([moments])))
            weights.fill_(-1)
            saver.fence()
            host_ran_ahead = not queued.query()
            moments.fill_(-1)
            loaded = saver.load("x.ckpt")
            assert all(tensor.device == device and bool((tensor == value).all()) for tensor in loaded)
        assert host_ran_ahead
        (uploader,) = saver.uploader_pids()
        assert not [found.path for found in psutil.Process(uploader).memory_maps() if "libcuda" in found.path]


def test_the_arena_is_pinned():
    arena = Arena(100 * MIB)
    arena.pin(100 * MIB, torch.device("cuda", 0))
    assert arena.bytes.is_pinned()
    arena.close()


def test_a_state_larger_than_the_budget_streams_from_the_device():
    state = [torch.rand(10 * MIB, device="cuda"), torch.rand(3), torch.rand(5, 7, device="cuda").T]
    with Saver(Settings.read(memory_budget="16MiB")) as saver:
        saver.save(state, "x.ckpt")
    assert_same(torch.load("x.ckpt"), state)


@pytest.mark.parametrize("defer", ["none", "optimizer", "parameters"])
def test_training_on_a_gpu_gives_stock_lightnings_checkpoints(defer):
    from lightning.pytorch.callbacks import ModelCheckpoint

    for io, folder in ((None, "stock"), (AsyncS3CheckpointIO(defer=defer), "ours")):
        fit(io, ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=1), accelerator="cuda", devices=1)
    for step in range(1, 13):
        assert_same(*(essentials(torch.load(f"{folder}/step={step}.ckpt")) for folder in ("ours", "stock")))

"""The real copier, fences and pinning, on the simulated device."""

import contextlib
import gc
import pickle
import threading
from types import SimpleNamespace

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from harness.simulated_device import HOST_RATE, ORDERS, DeviceError, SimulatedDevice, Stream
from lightning_async_ckpt import AsyncS3CheckpointIO, Ownership, Regions, Saver, Settings
from lightning_async_ckpt.checkpointer.saving import fence
from lightning_async_ckpt.snapshot import copiers, devices
from lightning_async_ckpt.snapshot.device_copy import DeviceCopy
from tests.models import Hook, Model, essentials, fit
from tests.support import MIB, assert_same, eventually

pytestmark = pytest.mark.filterwarnings("ignore")

GIB = 1 << 30


@contextlib.contextmanager
def warm_saver(order="late", mib=20, memory=8 * GIB, **settings):
    with SimulatedDevice(order, memory).installed() as device, Saver(Settings.read(**settings)) as saver:
        saver.warm(".", mib * MIB, "cuda")
        saver.operations.channel.arena.await_warm()
        yield device, saver


def ones(mib=1):
    return torch.ones(mib * MIB // 4)


def deferring(*tensors):
    return {"ownership": Ownership(Regions(tensors))}


def assert_all_ones(saver):
    saver.wait()
    assert all(bool((tensor == 1).all()) for tensor in torch.load("x.ckpt"))


# Each scenario needs one wait. All must hold in both orders, and fail in one when that wait is taken away.


def queued_work_comes_first(order, **settings):
    with warm_saver(order, **settings) as (device, saver):
        weights, moments = ones() * 0, ones() * 0
        device.launch(1, lambda: (weights.data.fill_(1), moments.data.fill_(1)))
        saver.save([weights, moments], "x.ckpt", **deferring(moments))
        assert device.now == 0, "the host waited"
        eventually(lambda: device.order == "late" or not saver.operations.channel.outbox.copying)
        assert_all_ones(saver)


def later_work_comes_after(order, **settings):
    with warm_saver(order, **settings) as (device, saver):
        weights, moments = ones(), ones()
        saver.save([weights, moments], "x.ckpt", **deferring(moments))
        device.launch(1, lambda: weights.data.fill_(-1))
        saver.fence()
        device.launch(1, lambda: moments.data.fill_(-1))
        assert device.now == 0, "the host waited"
        assert_all_ones(saver)


def later_work_comes_after_without_a_clone(order):
    later_work_comes_after(order, device_clone=False)


def a_fence_on_the_host_orders_every_stream(order):
    with warm_saver(order) as (device, saver):
        moments, other = ones(), Stream(device)
        saver.save([moments], "x.ckpt", **deferring(moments))
        with device.stream(Stream(device)):
            saver.fence(on_host=True)
        with device.stream(other):
            device.launch(1, lambda: moments.data.fill_(-1))
        assert_all_ones(saver)


def the_upload_waits_for_the_copy(order):
    with warm_saver(order) as (_, saver):
        saver.save([ones()], "x.ckpt").wait(60)
        assert_all_ones(saver)


def a_freed_source_is_held(order):
    with warm_saver(order) as (device, saver):
        moments = ones()
        saver.save([moments, ones()], "x.ckpt", **deferring(moments))
        del moments
        device.order == "early" or device.await_background()
        gc.collect()
        assert_all_ones(saver)


def a_pinned_tensor_is_read_once_it_is_full(order):
    with warm_saver(order) as (device, saver):
        saver.save([device.to_host(ones(), non_blocking=True)], "x.ckpt")
        assert_all_ones(saver)


def train(order, model=Model, hooks=dict, **settings):
    def run(io, folder):
        every_step = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
        fit(io, every_step, Hook(**hooks()), model=model(), max_epochs=1)

    run(None, f"stock-{order}")
    with SimulatedDevice(order).installed():
        run(AsyncS3CheckpointIO(**settings), f"ours-{order}")
    for step in range(1, 5):
        assert_same(*(essentials(torch.load(f"{name}-{order}/step={step}.ckpt")) for name in ("ours", "stock")))


def stateless():
    return Model(optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1))


class WithoutClosure(Model):
    def __init__(self):
        super().__init__(optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1))
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.zero_grad()
        self.manual_backward(super().training_step(batch, index))
        self.optimizers().optimizer.step()
        self.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_completed()


def a_step_with_a_closure_is_fenced(order):
    train(order, stateless, defer="parameters")


def a_step_without_a_closure_is_fenced(order):
    train(order, WithoutClosure, defer="parameters")


def reaching_for_the_state_is_fenced(order):
    def reset(trainer):
        for state in trainer.optimizers[0].state.values():
            state["exp_avg"].data.zero_()

    train(order, hooks=lambda: {"on_train_batch_start": reset})


def loading_a_state_dict_is_fenced(order):
    def reload(trainer):
        module = trainer.lightning_module
        module.load_state_dict({name: value * 0.5 for name, value in module.state_dict().items()})

    train(order, stateless, lambda: {"on_train_batch_start": reload}, defer="parameters")


def nothing(*arguments, **keywords):
    return None


def without_holding(self, *arguments, stock=DeviceCopy._enqueue):
    self._held = []
    return stock(self, *arguments)


def only_on_the_stream(self, on_host, stock=DeviceCopy.fence):
    stock(self, False)


WAITS = {
    queued_work_comes_first: (DeviceCopy, "_follow", nothing),
    later_work_comes_after: (DeviceCopy, "fence", nothing),
    later_work_comes_after_without_a_clone: (DeviceCopy, "_hold_back", nothing),
    a_fence_on_the_host_orders_every_stream: (DeviceCopy, "fence", only_on_the_stream),
    the_upload_waits_for_the_copy: (DeviceCopy, "_drain", nothing),
    a_freed_source_is_held: (DeviceCopy, "_enqueue", without_holding),
    a_pinned_tensor_is_read_once_it_is_full: (copiers, "_await_pinned", nothing),
    a_step_with_a_closure_is_fenced: (fence.Guard, "_before_step", nothing),
    a_step_without_a_closure_is_fenced: (fence.Guard, "_before_step", nothing),
    reaching_for_the_state_is_fenced: (fence.Guard, "_cover", nothing),
    loading_a_state_dict_is_fenced: (fence._Call, "__call__", nothing),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("scenario", WAITS, ids=lambda scenario: scenario.__name__)
def test_a_checkpoint_is_exact_in_any_order_of_the_streams(scenario, order):
    scenario(order)


@pytest.mark.slow
@pytest.mark.parametrize("scenario", WAITS, ids=lambda scenario: scenario.__name__)
def test_each_wait_is_missed_when_it_is_taken_away(scenario, monkeypatch):
    monkeypatch.setattr(*WAITS[scenario])
    # An arena that was never filled holds no archive at all.
    with pytest.raises((AssertionError, RuntimeError, pickle.UnpicklingError, ValueError)):
        for order in ORDERS:
            scenario(order)


@pytest.mark.parametrize("defer", ["none", "optimizer", "parameters"])
@pytest.mark.parametrize("order", ORDERS)
def test_training_gives_stock_lightnings_checkpoints(order, defer):
    train(order, defer=defer)


@pytest.mark.parametrize("order", ORDERS)
def test_a_clone_is_exact_in_deterministic_mode(order):
    torch.use_deterministic_algorithms(True)
    try:
        with warm_saver(order) as (device, saver):
            saver.save([ones()], "x.ckpt")
            assert device.cloned_bytes
            assert_all_ones(saver)
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_value_read_after_a_save_waits_for_little_of_the_snapshot():
    with warm_saver(mib=200) as (device, saver):
        moments = ones(192)
        saver.save([moments], "x.ckpt", **deferring(moments))
        assert device.await_background()
        device.item()
        assert 0 < device.drained[0] <= 48 * MIB
        assert_all_ones(saver)


def test_warming_and_copying_break_no_graph_capture():
    with SimulatedDevice("early").installed() as device, Saver() as saver:
        with device.capturing():
            saver.warm(".", 40 * MIB, "cuda")
            saver.operations.channel.arena.await_warm()
            saver.save([ones()], "x.ckpt").wait(60)
        assert sum(device.registered.values()) >= 40 * MIB
        with pytest.raises(DeviceError), device.capturing():  # which shows that the device would notice
            (thread := threading.Thread(target=device.record(device.side).synchronize)).start()
            thread.join()


@pytest.mark.parametrize("disturbance", ["none", "cache emptied", "no statistics", "turned off"])
def test_the_clone_never_takes_what_training_needs(disturbance):
    needed = GIB - 20 * MIB if disturbance in ("none", "cache emptied") else 0
    with warm_saver(mib=40, memory=GIB, device_clone=disturbance != "turned off") as (device, saver):
        device.use_memory(needed)
        device.has_statistics = disturbance != "no statistics"
        if disturbance == "cache emptied":
            device.empty_cache()
        saver.save([ones(32)], "x.ckpt")
        device.use_memory(needed)
        assert device.cloned_bytes == 0
        assert_all_ones(saver)


@pytest.mark.slow
def test_a_clone_that_is_still_in_use_counts_against_the_next():
    with warm_saver(mib=70, memory=440 * MIB) as (device, saver):
        for _ in range(2):
            saver.save([ones(64)], "x.ckpt")
        assert 64 * MIB <= device.cloned_bytes < 65 * MIB
        assert_all_ones(saver)
        saver.save([ones(64)], "x.ckpt")
        assert device.cloned_bytes >= 128 * MIB


def test_nothing_is_cloned_before_training_has_shown_its_peak():
    cloned = []
    with SimulatedDevice().installed() as device:
        hook = Hook(on_train_batch_start=lambda trainer: cloned.append(device.cloned_bytes > 0))
        fit(AsyncS3CheckpointIO(), hook, ModelCheckpoint("run", every_n_train_steps=1), max_epochs=1)
    assert cloned == [False, False, True, True]


@pytest.mark.parametrize(
    ("statistics", "expected"),
    [
        ({"allocated": 9, "freed": 4, "current": 5}, 9),
        ({"allocated": 0, "freed": 0, "current": 5}, None),  # reset, or from cudaMallocAsync
        (RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats"), None),
    ],
)
def test_cudas_statistics_are_trusted_only_when_whole(monkeypatch, statistics, expected):
    def read(index):
        if isinstance(statistics, Exception):
            raise statistics
        return {"reserved_bytes": {"all": statistics}}

    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", read)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: (90, 100))
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda index: 0.5)
    device = object.__new__(devices._CudaDevice)
    device._index = 0
    assert device.ever_reserved() == expected and (expected is None or device.capacity() == 50)


def test_cuda_without_an_index_is_the_current_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(devices, "_cuda_device", lambda index: SimpleNamespace(index=index))
    assert [devices.platform.device_at(torch.device(name)).index for name in ("cuda", "cuda:1")] == [3, 1]


def test_one_failed_register_does_not_end_pinning(caplog):
    with SimulatedDevice("early").installed() as device, Saver() as saver:
        device.refusals, pageable = 1, []
        saver.warm(".", 2 * MIB, "cuda")
        for _ in range(2):
            saver.operations.channel.arena.await_warm()
            saver.save([ones()], "x.ckpt")
            assert_all_ones(saver)
            pageable.append(device.blocking_bytes)
    assert pageable == [MIB, MIB] and "could not pin" in caplog.text and not device.registered


def test_a_second_save_during_an_upload_finds_pinned_memory():
    with warm_saver(mib=40) as (device, saver):
        for name in ("first.ckpt", "x.ckpt"):
            saver.save([ones(39)], name)
        assert_all_ones(saver)
        assert device.blocking_bytes == device.registered_by_trainer == 0


def test_fabrics_first_save_finds_pinned_memory():
    with SimulatedDevice().installed() as device:
        io, model = AsyncS3CheckpointIO(), torch.nn.Linear(1024, 1024)
        fabric = L.Fabric(accelerator="cpu", plugins=[io])
        model, _ = fabric.setup(model, torch.optim.AdamW(model.parameters()))
        eventually(lambda: sum(device.registered.values()) >= 24 * MIB)
        fabric.save("x.ckpt", {"model": model})
        io.saver.finish()
    assert device.blocking_bytes == 0 and torch.load("x.ckpt")["model"]["weight"].equal(model.weight)


@pytest.mark.parametrize("loads_late", [False, True])
def test_the_arena_is_warmed_as_soon_as_the_load_is_over(loads_late):
    class Strategy(L.pytorch.strategies.SingleDeviceStrategy):
        restore_checkpoint_after_setup = loads_late  # as under DeepSpeed and FSDP

    io, is_warming = AsyncS3CheckpointIO(), []
    look = dict.fromkeys(
        ("on_fit_start", "on_train_start"), lambda _: is_warming.append(bool(io.saver.uploader_pids()))
    )
    fit(io, Hook(**look), strategy=Strategy(), max_epochs=1)
    assert is_warming == [not loads_late, True]


def test_saves_after_fit_keep_its_pinned_memory_and_its_uploader():
    with SimulatedDevice().installed() as device:
        io, uploaders = AsyncS3CheckpointIO(), set()
        made = fit(io, Hook(on_train_end=lambda trainer: uploaders.update(io.saver.uploader_pids())), max_epochs=1)
        before, pinned = device.blocking_bytes, dict(device.registered)
        for name in ("a.ckpt", "b.ckpt"):
            made.save_checkpoint(name)
        assert device.blocking_bytes == before and device.registered == pinned != {}
        assert set(io.saver.operations.open().pids()) == uploaders
        io.saver.close()


@pytest.mark.parametrize("clone", [True, False])
def test_the_pause_counts_how_long_trainings_stream_stood_still(monkeypatch, clone):
    monkeypatch.setattr("harness.simulated_device.HOST_RATE", HOST_RATE / 1e8)  # so that the host's share is nothing
    with warm_saver(device_clone=clone) as (_, saver):
        weights, moments = ones(2), ones(4)
        ticket = saver.save([weights, moments], "x.ckpt", **deferring(moments))
        saver.fence()
        saver.wait()
    assert ticket.pause == pytest.approx((4 if clone else 6) * MIB / (HOST_RATE / 1e8), rel=0.01)


def test_a_state_larger_than_the_budget_streams_from_the_device():
    with SimulatedDevice().installed(), Saver(Settings.read(memory_budget="16MiB")) as saver:
        saver.save([ones(40), torch.ones(3)], "x.ckpt")
        assert_all_ones(saver)

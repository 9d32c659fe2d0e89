"""A loop of the script's own that is left early, or whose data runs out."""

import shutil
import sys
from contextlib import ExitStack, suppress
from itertools import count, islice
from pathlib import Path

import lightning as L
import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader
from tqdm import tqdm

from harness import LOOPBACK_ONLY, cpu_deepspeed, forks
from lightning_async_ckpt import AsyncS3CheckpointIO, CheckpointError
from lightning_async_ckpt.checkpointer.base import BaseCheckpointer
from tests.noisy import WIDTH, Samples, loss_of, network, seed, shuffled
from tests.support import assert_same, eventually, new_process

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def stateful():
    return StatefulDataLoader(Samples(noisy=True), 4, shuffle=True)


class Script:
    """Two epochs of seven batches. Without a `folder` it is stock Fabric."""

    def __init__(self, folder=None, loader=shuffled, number=0, per_step=1, norm=False, devices=1, epochs=2):
        seed(number), new_process()
        io = AsyncS3CheckpointIO() if folder else None
        self.fabric = L.Fabric(accelerator="cpu", devices=devices, plugins=io and [io])
        if devices > 1:
            self.fabric.launch()
        net = torch.nn.Sequential(network(), *[torch.nn.BatchNorm1d(WIDTH)] * norm)
        optimizer = torch.optim.AdamW(net.parameters())
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        self.net, self.optimizer = self.fabric.setup(net, optimizer)
        self.state = {"net": self.net, "optimizer": self.optimizer, "scheduler": self.scheduler, "seen": 0}
        self.per_step, data = per_step, loader()
        if io:
            self.batches = io.continuous(
                self.fabric, self.state, data, folder, epochs=epochs, batches_per_step=per_step
            )
        else:
            self.batches = (batch for _ in range(epochs) for batch in data)

    @property
    def done(self):
        return self.scheduler.last_epoch

    def train(self, batch):
        self.fabric.backward(loss_of(self.net, batch))
        if (self.batches.batches + 1 if hasattr(self.batches, "batches") else next(self.calls)) % self.per_step == 0:
            self.optimizer.step(), self.optimizer.zero_grad(), self.scheduler.step()

    def to_the_end(self):
        self.calls = count(1)
        for batch in self.batches:
            self.train(batch)
        return self.net.state_dict()


def stored(folder="run"):
    return [torch.load(path, weights_only=True)["global_step"] for path in Path(folder).glob("continuous-*.ckpt")]


def at_the_bottom(script, steps, wrap=iter):
    for item in wrap(script.batches):
        script.train(item[1] if isinstance(item, tuple) else item)
        if script.done == steps:
            break


def at_the_top(script, steps):
    for batch in script.batches:
        if script.done == steps:
            torch.rand(1)
            break
        script.train(batch)


def by_return(script, steps):
    for _, batch in enumerate(tqdm(script.batches)):
        script.train(batch)
        if script.done == steps:
            return batch.sum()


def by_islice(script, steps):
    for batch in islice(script.batches, steps):
        script.train(batch)


def between_two_batches_of_a_step(script, steps):
    for index, batch in enumerate(script.batches):
        script.train(batch)
        if index == 2 * steps:
            break


WAYS_OUT = {
    "bottom": (at_the_bottom, 9, {"norm": True}),
    "first_step": (at_the_bottom, 1, {}),
    "tqdm": (lambda *given: at_the_bottom(*given, lambda batches: tqdm(enumerate(batches))), 7, {}),
    "return": (by_return, 9, {"loader": stateful}),
    "islice": (by_islice, 9, {}),
    "top": (at_the_top, 9, {"norm": True}),
    "top_of_an_epoch": (at_the_top, 7, {}),
    "top_with_a_stateful_loader": (at_the_top, 9, {"loader": stateful}),
    "top_of_an_epoch_with_a_stateful_loader": (at_the_top, 7, {"loader": stateful}),
    "accumulating": (between_two_batches_of_a_step, 3, {"per_step": 2}),
}


@pytest.mark.parametrize("way", WAYS_OUT)
def test_leaving_the_loop_stores_the_last_step_and_a_restart_goes_on_exactly(way):
    leave, steps, options = WAYS_OUT[way]
    leave(Script("run", **options), steps)
    assert stored() == [steps]
    assert_same(Script("run", number=1, **options).to_the_end(), Script(**options).to_the_end())


def by_an_exception(script):
    for batch in tqdm(script.batches):
        script.train(batch)
        assert script.done < 3


def by_a_caught_exception(script):
    for batch in script.batches:
        try:
            script.train(batch)
            assert script.done < 3
        except AssertionError as error:
            print(error)
            break


def by_an_exception_whose_frame_holds_the_iterator(script):
    bar = tqdm(enumerate(script.batches))
    for _, batch in bar:
        script.train(batch)
        assert script.done < 3


def ahead_of_the_scheduler(script):
    for batch in script.batches:
        script.fabric.backward(loss_of(script.net, batch))
        script.optimizer.step()
        if script.done == 3:
            break
        script.scheduler.step()


def ahead_of_a_counter(script):
    for batch in script.batches:
        script.train(batch)
        if script.done == 3:
            break
        script.state["seen"] += len(batch)


def after_a_forward_pass_that_has_moved_the_buffers(script):
    for batch in script.batches:
        if script.done == 3 and script.net(batch) is not None:
            break
        script.train(batch)


@pytest.mark.parametrize(
    "leave",
    [
        by_an_exception,
        by_a_caught_exception,
        by_an_exception_whose_frame_holds_the_iterator,
        ahead_of_the_scheduler,
        ahead_of_a_counter,
        after_a_forward_pass_that_has_moved_the_buffers,
    ],
)
def test_a_step_that_may_be_half_done_is_never_stored(leave, monkeypatch):
    abandoned, abandon = [], BaseCheckpointer.abandon
    monkeypatch.setattr(BaseCheckpointer, "abandon", lambda self: (abandoned.append(self), abandon(self)))
    with suppress(AssertionError):
        leave(Script("run", norm=True))
    assert stored() == [] and len(abandoned) == 1


def replace_with_a_file(folder):
    """Returns whether that has worked. The run's heartbeat may make the folder again at any moment."""
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(IsADirectoryError):
        folder.write_text("")
    return folder.is_file()


@pytest.fixture
def _tracer_is_kept():
    tracer = sys.gettrace()
    yield
    sys.settrace(tracer)


@pytest.mark.usefixtures("_tracer_is_kept")
def test_a_save_that_fails_at_a_break_raises_once_the_scripts_own_clean_up_has_run():
    script, events = Script("run"), []

    def main():
        try:
            with ExitStack() as stack:
                stack.callback(events.append, "with")
                for batch in tqdm(script.batches):
                    script.train(batch)
                    eventually(lambda: replace_with_a_file(Path("run")))
                    break
        finally:
            events.append("finally")
        events.append("went on")

    with pytest.raises(CheckpointError, match="continuous-1"):
        main()
    assert events == ["with", "finally"]


@pytest.mark.usefixtures("_tracer_is_kept")
def test_a_notice_in_the_step_of_a_break_still_ends_the_job():
    script = Script("run")
    script.batches.save_and_stop()
    with pytest.raises(SystemExit, match="143"):
        at_the_bottom(script, 1)
    assert stored() == [1]


def test_the_steps_go_on_counting_when_the_accumulation_changes():
    at_the_bottom(Script("run"), 6)
    script = Script("run", per_step=4)
    script.to_the_end()
    assert script.batches.step == 8 and max(stored()) == 8


@pytest.mark.timeout(60)
@pytest.mark.parametrize("epochs", [None, 2])
def test_a_generator_that_has_run_out_is_an_error_and_its_steps_are_stored(epochs):
    with pytest.raises(CheckpointError, match="no batch in epoch 1.*only once.*epochs=1"):
        Script("run", lambda: (batch for batch in shuffled()), epochs=epochs).to_the_end()
    assert stored() == [7]
    assert_same(Script("run", number=1).to_the_end(), Script().to_the_end())


def _engine(folder):
    import deepspeed

    from lightning_async_ckpt.deepspeed import attach

    seed(0)
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2}
    config["zero_optimization"], net = {"stage": 2, "reduce_bucket_size": 1e5}, network()
    engine = deepspeed.initialize(model=net, optimizer=torch.optim.AdamW(net.parameters()), config=config)[0]
    data = shuffled(32)
    return engine, attach(engine).continuous(data, folder, epochs=1) if folder else data


def _two_ranks():
    def train(folder, steps=None):
        engine, batches = _engine(folder)
        for batch in batches:
            engine.backward(loss_of(engine, batch))
            engine.step()
            if engine.global_steps == steps:
                break
        return engine.module.state_dict()

    at_the_top(Script("run", devices=2), 9)
    assert_same(Script("run", devices=2, number=1).to_the_end(), Script(devices=2).to_the_end())
    cpu_deepspeed.prepare()
    train("engine", 3)
    assert [path.name for path in Path("engine").glob("continuous-*")] == ["continuous-3.ckpt"]
    assert_same(train("engine"), train(None))
    forks.note(is_exact=True)
    script = Script("failing", devices=2)
    for batch in script.batches:
        script.train(batch)
        if script.done == 3 and script.fabric.global_rank == 1:
            raise ValueError("on one rank alone")


def test_two_ranks_store_a_break_and_an_exception_on_one_waits_for_nobody(tmp_path):
    with forks.ranks(2, tmp_path, LOOPBACK_ONLY, _two_ranks) as job:
        assert job.wait() == [1, 1]
        assert len(job.notes("is_exact")) == 2 and "on one rank alone" in job.output(), job.output()
    assert stored("failing") == []

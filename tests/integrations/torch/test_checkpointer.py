"""Plain PyTorch. The oracle is the same loop without this package."""

import math
import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from harness import LOOPBACK_ONLY, forks
from lightning_async_ckpt import Checkpointer, CheckpointError
from lightning_async_ckpt.errors import OvertakenError
from tests.noisy import Samples, loss_of, network, seed, shuffled
from tests.support import assert_same, new_process

pytestmark = pytest.mark.slow


class Job:
    def __init__(self, number=0, lr=0.01, wrap=lambda net: net):
        seed(number), new_process()
        self.net = wrap(network())
        self.optimizer = torch.optim.AdamW(self.net.parameters(), lr)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.state = {"net": self.net, "optimizer": self.optimizer, "scheduler": self.scheduler}
        self.state |= {"seen": 0, "losses": (losses := torch.zeros(()))}
        self._losses, self.steps = losses, 0

    def train(self, batch):
        (loss := loss_of(self.net, batch)).backward()
        self.optimizer.step(), self.optimizer.zero_grad(), self.scheduler.step()
        self._losses += loss.detach()
        self.state["seen"] += len(batch)
        self.steps += 1

    def result(self):
        weights = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in self.net.parameters()]
        return [weight.detach() for weight in weights], self.state["seen"], self._losses


def unbroken(steps):
    job, loader = Job(), shuffled()
    for batch in islice((batch for _ in range(99) for batch in loader), steps):
        job.train(batch)
    return job.result()


def over_batches(stop_after=None, job=None, epochs=None, steps=None, **keywords):
    job = job or Job()
    with suppress(SystemExit), Checkpointer("run", job.state, **keywords) as run:
        for batch in run.continuous(shuffled(), epochs=epochs, steps=steps):
            job.train(batch)
            if job.steps == stop_after:
                run.save_and_stop()
    return job


def stored():
    return sorted(torch.load(path, weights_only=True)["global_step"] for path in Path("run").glob("continuous-*"))


@pytest.mark.parametrize(("limit", "steps"), [({"epochs": 2}, 14), ({"steps": 10}, 10)], ids=["epochs", "steps"])
def test_an_interrupted_loop_ends_as_an_unbroken_one_and_then_trains_nothing(limit, steps):
    jobs = [over_batches(count, Job(min(number, 2)), **limit) for number, count in enumerate((3, 4, None, None))]
    assert [job.steps for job in jobs] == [3, 4, steps - 7, 0] and stored() == [7, steps]
    assert_same(jobs[-1].result(), unbroken(steps))
    assert_same(over_batches(steps=16).result(), unbroken(16))


def test_a_loop_of_another_shape_resumes_its_random_numbers():
    def over_steps(number, stop_at=None):
        job = Job(number)
        with Checkpointer("run", job.state) as run:
            for step in range(run.restore(), 6):
                job.train(torch.randn(4, 96))
                if step == stop_at:
                    os.kill(os.getpid(), signal.SIGTERM)
                run.after_step()
        return job

    with pytest.raises(SystemExit, match="143"):
        over_steps(0, stop_at=2)
    resumed, plain = over_steps(1), Job()
    for _ in range(6):
        plain.train(torch.randn(4, 96))
    assert resumed.steps == 3 and stored() == [3, 6] and over_steps(1).steps == 0
    assert_same(resumed.result(), plain.result())


@pytest.mark.parametrize("raises", [False, True])
def test_a_step_that_was_not_ended_is_not_stored(caplog, raises):
    over_batches(2, epochs=1)
    job = Job()
    with suppress(ZeroDivisionError), Checkpointer("run", job.state) as run:
        run.restore()
        job.train(torch.randn(4, 96)), run.after_step(), job.train(torch.randn(4, 96))
        if raises:
            raise ZeroDivisionError
    assert stored() == [2] and "A restart goes on from step 2" in caplog.text


def test_it_keeps_the_last_good_state_and_resumes_only_itself():
    over_batches(2, epochs=1)
    job = Job()
    job.optimizer.register_step_post_hook(lambda *_: job.net[0].bias.data.fill_(math.nan))
    assert over_batches(job=job, epochs=1).steps == 5 and stored() == [2]
    with pytest.raises(CheckpointError, match="lr was 0.01, and is now 0.5"):
        over_batches(job=Job(lr=0.5), epochs=1)
    with pytest.raises(OvertakenError), Checkpointer("run", Job().state) as zombie:
        zombie.restore(), zombie.after_step()
        over_batches(3, epochs=1)
    assert stored() == [2, 5]


def test_a_named_save_is_a_stock_file_at_which_another_run_can_begin():
    job = Job()
    with Checkpointer("first", job.state) as run:
        job.train(torch.randn(4, 96))
        run.save("best.ckpt")
        expected = torch.load(run.wait() or "first/best.ckpt", weights_only=True)
    assert_same(expected["net"], job.net.state_dict())
    assert over_batches(2, epochs=1, start="first/best.ckpt").state["seen"] == 12
    assert over_batches(2, epochs=1, start="first/best.ckpt").state["seen"] == 20


def test_a_loop_that_ends_in_mid_epoch_ends_its_loaders_workers():
    job, others = Job(), set(multiprocessing.active_children())
    with Checkpointer("run", job.state) as run:
        for batch in run.continuous(shuffled(num_workers=1), steps=2):
            job.train(batch)
    assert set(multiprocessing.active_children()) <= others


def test_misuse_is_named():
    with pytest.raises(CheckpointError, match="state must be a dictionary"):
        Checkpointer("run", network())
    with pytest.raises(CheckpointError, match="has no directory"):
        Checkpointer(None, Job().state)
    with pytest.raises(CheckpointError, match=r"Call `restore\(\)` before"), Checkpointer("run", Job().state) as run:
        run.after_step()
    over_batches(1, epochs=1)
    with (
        pytest.raises(CheckpointError, match="has no 'scaler'"),
        Checkpointer("run", Job().state | {"scaler": 1}) as run,
    ):
        run.restore()


def on_a_rank(url):
    dist.init_process_group("gloo")
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
    for kind, wrap in {"ddp": DistributedDataParallel, "fsdp": lambda net: fully_shard(net, mesh=mesh)}.items():
        loader = DataLoader(samples := Samples(noisy=True), 2, sampler=DistributedSampler(samples))
        plain = Job(rank, wrap=wrap)
        for epoch in range(2):
            loader.sampler.set_epoch(epoch)
            for batch in loader:
                plain.train(batch)
        counts = []
        for number in (rank, 7):
            job = Job(number, wrap=wrap)
            with suppress(SystemExit), Checkpointer(f"{url}/{kind}", job.state, spill_dir="tier") as run:
                if not counts:
                    run.save("initial.ckpt")
                for batch in run.continuous(loader, epochs=2):
                    job.train(batch)
                    if rank == 1 and run.step == 3 and not counts:
                        os.kill(os.getpid(), signal.SIGTERM)
            counts.append(job.steps)
        assert_same(job.result()[:2], plain.result()[:2])
        forks.note(kind=kind, counts=counts)


def test_ddp_and_fsdp_stop_together_and_resume_exactly(s3, tmp_path):
    with forks.ranks(2, tmp_path, LOOPBACK_ONLY | s3.env, on_a_rank, s3.url) as ranks:
        assert ranks.wait() == [0, 0], ranks.output()[-6000:]
    assert [(note["kind"], note["counts"]) for note in ranks.notes("kind", 0)] == [("ddp", [5, 9]), ("fsdp", [5, 9])]
    assert list(s3.load("ddp/continuous-14.ckpt")["net"]) == list(network().state_dict())
    assert "fsdp/continuous-14.ckpt/.metadata" in s3.keys()


def test_it_imports_no_lightning():
    script = "import sys; from lightning_async_ckpt import Checkpointer; sys.exit('lightning' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0

"""DDP on three ranks adds a resumed job's gradients in the order in which the unbroken one does."""

import io
from contextlib import suppress
from functools import partial

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from harness import LOOPBACK_ONLY, forks
from lightning_async_ckpt import AsyncS3CheckpointIO, Checkpointer, ContinuousCheckpoint
from lightning_async_ckpt.checkpointer.position.buckets import GradientBuckets
from tests.models import Hook, trainer
from tests.noisy import WIDTH, Noisy, loss_of, network, seed, shuffled
from tests.support import new_process, stock_bytes

pytestmark = pytest.mark.slow


def weights(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])


class Sparse(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.net = torch.nn.Embedding(4, WIDTH, sparse=True), network()

    def forward(self, batch):
        return self.net(batch + self.table(torch.arange(4)))


def wrapped(net, is_hooked=False, **keywords):
    ddp, ddp.calls = (ddp := DistributedDataParallel(net, **keywords)), []
    if is_hooked:
        ddp.register_comm_hook(None, lambda state, bucket: ddp.calls.append(1) or allreduce_hook(state, bucket))
    return ddp


def train(ddp, steps):
    for step in steps:
        seed(10 * step + dist.get_rank())
        loss_of(ddp, torch.randn(4, WIDTH)).backward()
        with torch.no_grad():
            for parameter in ddp.parameters():
                parameter -= parameter.grad
        ddp.zero_grad()


def resumes_exactly(stop, restores=True, make=network, **keywords):
    seed(0), train(unbroken := wrapped(make(), **keywords), range(5))
    seed(0), train(first := wrapped(make(), **keywords), range(stop))
    (buckets := GradientBuckets()).find([first.module])
    stored = stock_bytes(buckets.capture())
    (net := make()).load_state_dict(first.module.state_dict())
    second = wrapped(net, **keywords)
    (buckets := GradientBuckets()).find([net])
    if restores:
        buckets.restore(torch.load(io.BytesIO(stored), weights_only=True))
    train(second, range(stop, 5))
    return weights(second).equal(weights(unbroken)) and len(first.calls + second.calls) == len(unbroken.calls)


def _wrappers():
    dist.init_process_group("gloo")
    cases = {
        "without_the_grouping": partial(resumes_exactly, 2, restores=False),
        "before_any_step": partial(resumes_exactly, 0),
        "after_the_first_step": partial(resumes_exactly, 1),
        "several_buckets": partial(resumes_exactly, 2, bucket_cap_mb=0.03, gradient_as_bucket_view=True),
        "communication_hook": partial(resumes_exactly, 2, is_hooked=True),
        "static_graph": partial(resumes_exactly, 3, static_graph=True),
        "unused_parameters": partial(resumes_exactly, 2, find_unused_parameters=True),
        "sparse": partial(resumes_exactly, 2, make=Sparse),
    }
    if "lazy_bucket_allocation" in DistributedDataParallel.__init__.__code__.co_varnames:
        cases["lazy"] = partial(resumes_exactly, 2, lazy_bucket_allocation=True, gradient_as_bucket_view=True)
    forks.note(inexact=[name for name, case in cases.items() if not case()])


def test_the_grouping_is_restored_whatever_ddps_options(tmp_path):
    """It fails if DDP's internals move, or if it no longer regroups."""
    with forks.ranks(3, tmp_path, LOOPBACK_ONLY, _wrappers) as job:
        assert job.wait() == [0] * 3, job.output()
        assert [note["inexact"] for note in job.notes("inexact")] == [["without_the_grouping"]] * 3


def plain(folder=None, steps=7):
    seed(dist.get_rank()), new_process()
    ddp, loader = DistributedDataParallel(net := network()), shuffled()
    optimizer = torch.optim.AdamW(net.parameters())

    def train(batches):
        for batch in batches:
            loss_of(ddp, batch).backward(), optimizer.step(), optimizer.zero_grad()

    if folder:
        with Checkpointer(folder, {"net": net, "optimizer": optimizer}) as run:
            train(run.continuous(loader, steps=steps))
    else:
        train(loader)
    return net


def by_fabric(folder=None, steps=7):
    seed(dist.get_rank()), new_process()
    io = folder and AsyncS3CheckpointIO()
    (fabric := L.Fabric(accelerator="cpu", devices=3, plugins=io and [io])).launch()
    net, optimizer = fabric.setup(net := network(), torch.optim.AdamW(net.parameters()))
    loader, state = shuffled(), {"net": net, "optimizer": optimizer}
    for batch in io.continuous(fabric, state, loader, folder, steps=steps) if io else loader:
        fabric.backward(loss_of(net, batch)), optimizer.step(), optimizer.zero_grad()
    return net


def by_trainer(folder=None, steps=None):
    seed(dist.get_rank()), new_process()
    model, saver = Noisy(), ContinuousCheckpoint(folder)
    stopper = Hook(on_train_batch_end=lambda trainer: trainer.global_step == steps and saver.save_and_stop())
    keywords = {"devices": 3, "strategy": "ddp", "max_epochs": 1, "enable_checkpointing": False}
    with suppress(SystemExit):
        trainer(None, *[saver, stopper] * bool(folder), **keywords).fit(model, shuffled(84))
    return model


def _adapter(fit):
    dist.init_process_group("gloo")
    fit("run", 2)
    forks.note(is_exact=weights(fit("run")).equal(weights(fit())))


@pytest.mark.parametrize("fit", [plain, by_fabric, by_trainer])
def test_an_adapter_finds_the_wrapper_and_resumes_bit_for_bit(tmp_path, fit):
    with forks.ranks(3, tmp_path, LOOPBACK_ONLY, _adapter, fit) as job:
        assert job.wait() == [0] * 3, job.output()
        assert [note["is_exact"] for note in job.notes("is_exact")] == [True] * 3
        assert "Resuming from" in job.output()

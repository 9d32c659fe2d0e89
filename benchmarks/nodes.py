"""A DDP job on two nodes, each a process with a tier of its own on tmpfs, that can be killed and started again."""

import os
import shutil
import signal
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch
from lightning.pytorch import Trainer

from harness import forks
from lightning_async_ckpt.cli.bench.model import Model

from .common import QUIET, SERVER_HOME

NODES = 2


class Replica(Model):
    """Bound by the device from its first step. The host reduces only the small layer's gradients."""

    def __init__(self, size):
        super().__init__(size, device_bound=True)
        self._ddp_params_and_buffers_to_ignore = [name for name, _ in self.layers.named_parameters("layers")]

    def on_train_start(self):
        for parameter in self.layers.parameters():
            parameter.grad = torch.full_like(parameter, 0.01)

    def training_step(self, batch, index):
        return super().training_step(batch, 1)


def fit(size, callbacks, plugins=(), ckpt_path=None, **options):
    """On every node."""
    torch.manual_seed(0)
    model, loader = Replica(size), torch.utils.data.DataLoader(range(10**6))
    options = QUIET | {"strategy": "ddp", "num_nodes": NODES, "devices": 1, "max_epochs": 1} | options
    trainer = Trainer(callbacks=callbacks, plugins=list(plugins), **options)
    forks.note(fit=True)
    trainer.fit(model, loader, ckpt_path=ckpt_path)


def _node(tiers, target, *arguments):
    rank = os.environ["RANK"]
    os.environ.update(LOCAL_RANK="0", GROUP_RANK=rank, NODE_RANK=rank)
    target(tiers[int(rank)], *arguments)


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


class Cluster:
    def __init__(self, stack):
        self._stack, self.folder = stack, Path(stack.enter_context(TemporaryDirectory(dir=SERVER_HOME)))
        self.tiers = [self._new_tier() for _ in range(NODES)]
        self.helpers = [set() for _ in range(NODES)]  # the processes that outlive a rank, by node
        stack.callback(lambda: kill(set().union(*self.helpers)))

    def _new_tier(self):
        name = f"node-{uuid.uuid4().hex[:8]}"
        self._stack.callback(Path(f"/dev/shm/{name}_ckpt_shm_0").unlink, missing_ok=True)  # DLRover leaves it
        return str(self.folder / name)

    def start(self, target, *arguments):
        """`target` gets its node's tier, and the arguments."""
        self.job = self._stack.enter_context(
            forks.ranks(NODES, self.folder, dict(os.environ), _node, self.tiers, target, *arguments)
        )

    def await_note(self, key, rank=0, seconds=600):
        deadline = time.monotonic() + seconds
        while not (notes := self.job.notes(key, rank)):
            assert self.job.is_running() and time.monotonic() < deadline, self.job.output()[-4000:]
            time.sleep(0.2)
        return notes[0]

    def stop(self, how, node=0):
        """As a launcher does, it kills the other rank after a failure."""
        for helpers, process in zip(self.helpers, self.job.processes, strict=True):
            helpers.update(psutil.Process(process.pid).children(recursive=True))
        self.job.signal(signal.SIGTERM if how == "notice" else signal.SIGKILL)
        if how == "node lost":
            kill(self.helpers[node])
            shutil.rmtree(self.tiers[node], ignore_errors=True)
            self.tiers[node] = self._new_tier()
        self.job.wait(600)


@contextmanager
def cluster():
    with ExitStack() as stack:
        yield Cluster(stack)

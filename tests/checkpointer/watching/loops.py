"""A plain loop in this process, whose steps a test gives one by one."""

import time
from contextlib import contextmanager, suppress

import torch

from lightning_async_ckpt import Checkpointer
from lightning_async_ckpt.cli.status import describe
from lightning_async_ckpt.lineage import status
from lightning_async_ckpt.storage.access import Access
from tests.support import new_process


def status_of(url, options=None):
    store = (access := Access(options)).store(url := access.locate(url))
    return next(map(describe, status.find(store, url, store.now(url))), {})


def checkpointer(url="run", **keywords):
    new_process()
    net = torch.nn.Linear(32, 32)
    state = {"net": net, "optimizer": torch.optim.SGD(net.parameters(), 0.01)}
    return Checkpointer(url, state, **{"upload_interval": 3600} | keywords)


@contextmanager
def training(url="run", **keywords):
    with suppress(SystemExit), checkpointer(url, **keywords) as run:
        run.restore()
        yield run


def train(run, until, saves=()):
    while run.step < until:
        time.sleep(0.005)  # a heartbeat counts in milliseconds
        run.intervals.is_due = run.step + 1 in saves
        run.after_step()
    run.wait()

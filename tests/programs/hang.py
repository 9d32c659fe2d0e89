"""A plain loop, of which one rank hangs or validates in step 3. Step 2 is saved at once."""

import ctypes
import threading
import time

import torch
from common import config

from lightning_async_ckpt import Checkpointer


def stand_still():
    if config["how"] != "wait":  # for longer than the timeout
        for _ in torch.utils.data.DataLoader(range(15 * config["timeout"])):
            time.sleep(0.1)
    while config["how"] == "gil":
        ctypes.PyDLL(None).sleep(600)
    if config["how"] == "wait":
        threading.Event().wait()


def train():
    net, rank = torch.nn.Linear(32, 32), 0
    if config.get("is_distributed"):
        torch.distributed.init_process_group("gloo")
        net, rank = torch.nn.parallel.DistributedDataParallel(net), torch.distributed.get_rank()
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    with Checkpointer(config["url"], {"net": net, "optimizer": optimizer}, hang_timeout=config["timeout"]) as run:
        for step in range(run.restore() + 1, 10):
            if step == 3 and rank == config.get("rank", 0):
                stand_still()
            net(torch.ones(32)).sum().backward()
            optimizer.step()
            run.intervals.is_due = step == 2
            run.after_step()


train()

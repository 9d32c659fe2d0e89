"""A DDP loop whose ranks each have a tier, and keep copies for each other. A file named `crash` ends it."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from common import config, digest, say

from lightning_async_ckpt import Checkpointer

dist.init_process_group("gloo")
torch.manual_seed(0)
net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.AdamW(net.parameters())
settings = {"spill_dir": f"tier{dist.get_rank()}", "peer_copies": 1, "upload_interval": "1h", "overhead": 0.999}
with Checkpointer("run", {"net": net, "optimizer": optimizer}, **settings, **config.get("policy", {})) as run:
    say("start", run.restore())
    while run.step < config["steps"]:
        net(torch.ones(4)).sum().backward()
        optimizer.step(), optimizer.zero_grad()
        run.after_step()
        time.sleep(0.01)
        if Path("crash").exists():
            os._exit(1)
say("weights", digest(net.parameters()))

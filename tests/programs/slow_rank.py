"""Rank 0's saves take far longer than the process group's timeout."""

import time
from datetime import timedelta

import lightning as L
import torch
import torch.distributed as dist
from common import say
from torch.distributed.distributed_c10d import _set_pg_timeout

from harness import cpu_deepspeed
from lightning_async_ckpt import AsyncS3CheckpointIO
from lightning_async_ckpt._util.patching import wrap
from lightning_async_ckpt.core.saver import Saver
from lightning_async_ckpt.deepspeed import attach
from lightning_async_ckpt.distributed.ranks import Ranks
from tests.models import Model, data, trainer

TIMEOUT = 6


def dawdle():
    time.sleep((TIMEOUT + 2) * (dist.get_rank() == 0))


def within_the_timeout(name, action):
    dist.barrier()
    _set_pg_timeout(timedelta(seconds=TIMEOUT))
    action()
    dist.barrier()
    _set_pg_timeout(timedelta(seconds=300))
    say("done", name)


wrap(Saver, "submit", lambda submit, *arguments: dawdle() or submit(*arguments))
fabric = L.Fabric(accelerator="cpu", strategy="ddp", devices=2, plugins=[AsyncS3CheckpointIO()])
fabric.launch()
within_the_timeout("fabric", lambda: fabric.save("fabric.ckpt", {}))
within_the_timeout("load", lambda: Ranks.current().together(dawdle))

import deepspeed  # noqa: E402

cpu_deepspeed.prepare()
model = torch.nn.Linear(8, 8)
config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2, "reduce_bucket_size": 1e5}}
engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
checkpoints = attach(engine)
within_the_timeout("attach", lambda: engine.save_checkpoint("engine"))
checkpoints.close()

made = trainer(AsyncS3CheckpointIO(), strategy="ddp", devices=2, max_steps=1, enable_checkpointing=False)
made.fit(Model(), data())
within_the_timeout("trainer", lambda: made.save_checkpoint("trainer.ckpt"))

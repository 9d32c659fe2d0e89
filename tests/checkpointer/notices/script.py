"""A job that trains for ever into `run/`. It holds in one step until the file `go` exists."""

import ctypes
import faulthandler
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import lightning as L
import torch
from lightning.fabric.plugins.environments import SLURMEnvironment
from torch.utils.data import DataLoader

from lightning_async_ckpt import AsyncS3CheckpointIO, ContinuousCheckpoint

HELD_STEP = 3
CASE = json.loads(os.environ.get("CASE", "{}"))
RANKS = CASE.get("ranks", 1)


def note(**fields):
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    with open("journal", "a") as file:
        file.write(json.dumps({"rank": rank, "pid": os.getpid()} | fields) + "\n")


def hold():
    note(held=True)
    if CASE.get("stuck") == "gil":
        while True:
            ctypes.PyDLL(None).system(b"while [ ! -e go ] && kill -0 $PPID 2>&-; do sleep 0.1; done")
    if CASE.get("stuck") == "collective" and torch.distributed.get_rank() == 0:
        torch.distributed.barrier()
    while not Path("go").exists():
        time.sleep(0.01)


def begin(step):
    note(step=step)
    if step == HELD_STEP:
        hold()
    print("step", step, flush=True)
    time.sleep(0.02)


def loader():
    keywords = {"num_workers": 1, "persistent_workers": False} | CASE.get("loader", {})
    return DataLoader(torch.ones(64, 4), 2, **keywords)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 4)

    def on_fit_start(self):
        if CASE.get("stuck") == "set-up":
            hold()

    def training_step(self, batch):
        begin(self.global_step + 1)
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def trainer():
    requeue, data = CASE.get("slurm"), loader()
    if data.persistent_workers and CASE.get("strategy") != "ddp_spawn":
        next(iter(data))  # as a script that looks at a batch does
    L.Trainer(
        accelerator="cpu",
        strategy=CASE.get("strategy", "auto"),
        devices=RANKS,
        callbacks=[] if "LIGHTNING_ASYNC_CKPT" in os.environ else [ContinuousCheckpoint("run")],
        plugins=[SLURMEnvironment(**requeue)] if requeue else None,
        max_epochs=-1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Model(), data)


def fabric():
    made = L.Fabric(
        accelerator="cpu", strategy=CASE.get("strategy", "auto"), devices=RANKS, plugins=[AsyncS3CheckpointIO()]
    )
    if "LT_CLI_USED" in os.environ:  # `fabric run` has launched it
        fabric_loop(made)
    else:
        made.launch(fabric_loop)


def fabric_loop(fabric):
    net, data = torch.nn.Linear(4, 4), loader()
    net, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), 0.01))
    if data.persistent_workers:
        next(iter(data))
    batches = fabric.strategy.checkpoint_io.continuous(fabric, {"net": net, "optimizer": optimizer}, data, "run")
    for batch in batches:
        begin(batches.step + 1)
        fabric.backward(net(batch).square().mean())
        optimizer.step(), optimizer.zero_grad()


def engine():
    from harness import cpu_deepspeed  # noqa: I001

    import deepspeed

    from lightning_async_ckpt.deepspeed import attach

    cpu_deepspeed.prepare()
    deepspeed.init_distributed("gloo")
    net, config = torch.nn.Linear(4, 4), {"train_micro_batch_size_per_gpu": 2}
    made = deepspeed.initialize(model=net, optimizer=torch.optim.AdamW(net.parameters()), config=config)[0]
    batches = attach(made, "run").continuous(loader())
    for batch in batches:
        begin(batches.step + 1)
        made.backward(made(batch).square().mean())
        made.step()


def main():
    if CASE.get("nohup"):
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    if CASE.get("own_handlers"):
        signal.signal(signal.SIGTERM, lambda *_: note(own_handler=True))
        faulthandler.register(signal.SIGUSR1)
    if CASE.get("output") == "tee":
        os.dup2(subprocess.Popen(["tee"], stdin=subprocess.PIPE).stdin.fileno(), 1)
    train = {"trainer": trainer, "fabric": fabric, "engine": engine}[CASE.get("framework", "trainer")]
    if not CASE.get("notebook"):
        return train()
    sys.ps1 = ">>> "
    try:
        train()
    except (KeyboardInterrupt, SystemExit):  # as IPython does
        note(survived=signal.getsignal(signal.SIGINT) is signal.default_int_handler)


if __name__ == "__main__":
    main()

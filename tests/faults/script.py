"""The training script that the launchers start. Its command is the same at each start; `FAULTS` has what differs."""

import json
import math
import os
import pkgutil
import signal
import sys
import time
from pathlib import Path

import lightning.pytorch as pl
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, DistributedSampler

from lightning_async_ckpt._util.patching import wrap
from tests import noisy
from tests.faults import jobs


def rank():
    return int(os.environ.get("LOCAL_RANK", 0))


def note(**fields):
    with open(Path(os.environ["FAULTS"], "journal"), "a") as file:
        file.write(json.dumps({"rank": rank(), "pid": os.getpid()} | fields) + "\n")


def note_worker(_):
    note(worker=True)


def set_trap(owner, name, calls):
    """The rank is killed when that function returns for the nth time."""
    left = iter(range(calls - 1))

    def trapped(original, *arguments):
        result = original(*arguments)
        if next(left, None) is None:
            note(trapped=True)
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    wrap(pkgutil.resolve_name(owner), name, trapped)


class Faults(pl.Callback):
    """A rank's part in them. It waits at each of `pauses`, counted in batches from this start's first."""

    def __init__(self, pauses=(), crawl_from=None, poison=None, trap=None):
        self.pauses, self.crawl_from, self.poison, self.trap = pauses, crawl_from, poison, trap
        self.count, self.batch = 0, None

    def prepare(self):
        noisy.seed(rank())
        note(started=True)
        if self.trap and self.trap[0] == rank():
            set_trap(*self.trap[1:])
        if self.poison and self.poison["rank"] in (None, rank()):
            register_optimizer_step_post_hook(self.diverge)

    def begin(self, batch):
        self.batch, self.count = batch, self.count + 1
        note(batch=batch)
        while self.count in self.pauses and not Path(os.environ["FAULTS"], f"go-{self.count}").exists():
            time.sleep(0.01)
        if self.crawl_from:  # the job must not end before its fault has struck
            time.sleep(1 if self.count >= self.crawl_from else 0.03)

    def diverge(self, optimizer, *_):
        """One number, within the optimizer's step, which is where a real run's state goes bad."""
        if self.poison and self.count >= self.poison["at"]:
            weight = max((p for group in optimizer.param_groups for p in group["params"]), key=lambda p: p.numel())
            tensor = weight if self.poison["what"] == "weights" else optimizer.state[weight]["exp_avg_sq"]
            tensor.detach().view(-1)[tensor.numel() // 2] = math.nan
            note(poisoned=self.batch)
            self.poison = None

    def setup(self, trainer, module, stage):
        self.prepare()

    def on_train_batch_start(self, trainer, *_):
        self.begin(trainer.fit_loop.total_batch_idx)

    def on_train_end(self, trainer, module):
        note(weights=jobs.weights_of(module))


def train(name, url, ranks, workers, epochs, upload_interval):
    asked = json.loads(Path(os.environ["FAULTS"], "faults.json").read_text())
    if tiers := asked.pop("tiers", None):  # each rank stands for a node
        os.environ["LIGHTNING_ASYNC_CKPT_SPILL_DIR"] = tiers[rank()]
    faults = Faults(**asked)
    often, samples = {"upload_interval": upload_interval, "overhead": 0.9}, noisy.Samples(4 * jobs.BATCHES * ranks)
    if loop := {"fabric": jobs.fit_fabric, "engine": jobs.fit_engine}.get(name):
        faults.prepare()
        sampler = DistributedSampler(samples, ranks, rank())
        loader = DataLoader(samples, 4, sampler=sampler, worker_init_fn=note_worker, **workers)
        note(weights=jobs.weights_of(loop(name, url, loader, faults.begin, epochs, often)))
    else:
        loader = DataLoader(samples, 4, shuffle=True, worker_init_fn=note_worker, **workers)
        jobs.fit_trainer(name, url, loader, faults, epochs, often, ranks)


if __name__ == "__main__":
    train(*json.loads(sys.argv[-1]))  # `deepspeed` puts --local_rank first

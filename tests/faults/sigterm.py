"""Trials that send SIGTERM to a real job of two ranks, at any moment of a step, while saves are pending."""

import random
import signal
import tempfile
import time

import lightning.pytorch as pl
import torch

from harness import forks
from harness.proxy import Proxy
from lightning_async_ckpt import AsyncS3CheckpointIO
from tests.models import QUIET, Hook
from tests.programs.sharded import Model, make_strategy
from tests.support import Bucket, eventually, part_of


def _fit(case, url):
    hook = Hook(on_train_batch_start=lambda trainer: forks.note(handed=trainer.global_step // 5 * 5))
    checkpoint = pl.callbacks.ModelCheckpoint(filename="{step}", every_n_train_steps=5, save_top_k=-1)
    options = {"strategy": make_strategy(case, 2), "devices": 2, "logger": False, "max_epochs": -1} | QUIET
    trainer = pl.Trainer(plugins=[AsyncS3CheckpointIO(url)], callbacks=[hook, checkpoint], **options)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(64, 128), batch_size=8))


def run_trial(plan, server):
    case = {"kind": "ddp"} if "DDP" in plan.fault else {"stage": 3}
    with tempfile.TemporaryDirectory() as folder, Proxy(server) as proxy, Bucket(server, proxy) as s3:
        gate = proxy.hold(part_of("step="))
        with forks.ranks(2, folder, s3.env, _fit, case, s3.url) as job:
            eventually(lambda: any(note["handed"] >= 10 for note in job.notes("handed")) or not job.is_running(), 200)
            time.sleep(random.Random(plan.seed).uniform(0, 0.1))
            job.signal(signal.SIGTERM, [plan.victim] if "one rank" in plan.fault else None)
            eventually(lambda: "Waiting up to" in job.output() or not job.is_running())
            gate.open()
            statuses = job.wait()
            assert statuses == [0, 0], f"{statuses}\n{job.output()[-4000:]}"  # as Lightning exits on SIGTERM
            last = [job.notes("handed", rank)[-1]["handed"] for rank in (0, 1)]
        steps = {int(key[5:].partition(".")[0]) for key in s3.keys() if key.endswith((".ckpt", "/latest"))}
        assert last[0] == last[1] and set(range(5, last[0] + 1, 5)) <= steps, (
            f"a pending save was lost: {last}, {steps}"
        )
        for key in s3.keys():
            if key.endswith((".ckpt", "_model_states.pt")):
                assert key.startswith(f"step={s3.load(key)['global_step']}.ckpt")
        assert not s3.uploads() and not [key for key in s3.keys() if ".async_ckpt" in key]
    return "completed"

"""The processes that a trial hurts. Each writes what it saved, and what it was told, to a journal."""

import json
import logging
import os
import signal
import threading
import time
from contextlib import suppress

import lightning.pytorch as pl
import torch

from lightning_async_ckpt import AsyncS3CheckpointIO, CheckpointError, Saver, Settings, Shard
from lightning_async_ckpt.snapshot.capture import Capture
from lightning_async_ckpt.uploader import client
from tests.faults.plan import FAULT_STEP, KILLS, STEPS
from tests.models import QUIET, Hook
from tests.programs.common import digest


def fingerprint(checkpoint):
    """Of a Lightning checkpoint or a shard."""
    optimizers = [
        state for optimizer in checkpoint.get("optimizer_states", ()) for state in optimizer["state"].values()
    ]
    return digest([*checkpoint["state_dict"].values(), *(value for state in optimizers for value in state.values())])


class Journal(logging.Handler):
    def __init__(self, path, job, rank):
        super().__init__()
        self._descriptor, self._who = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT), {"job": job, "rank": rank}

    def write(self, **fields):
        os.write(self._descriptor, json.dumps(self._who | fields).encode() + b"\n")

    def emit(self, record):
        if (text := record.getMessage()).startswith("Committed "):
            self.write(committed=text.split(": ")[0].rpartition("/")[2])


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1000, 1000)

    def training_step(self, batch, index):
        return self.layer(torch.randn(2, 1000)).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def _reach_fault_step(plan, rank, saver, journal, ready):
    """The earlier checkpoints are committed. Let the trial arm its fault, or strike here if it is due in capture."""
    saver.wait()
    ready.wait(300)
    ready.wait(300)
    if plan.fault in KILLS and plan.stage == "capture" and (rank == plan.victim or plan.fault == "kill all"):
        uploaders = [] if plan.fault == "kill trainer" else saver.uploader_pids()
        trainers = [] if plan.fault == "kill uploader" else [os.getpid()]

        def strike():
            time.sleep(plan.delay)
            journal.write(struck=True)
            for pid in uploaders + trainers:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

        threading.Thread(target=strike).start()


def _fit(plan, url, options, journal, ready):
    io = AsyncS3CheckpointIO(url, storage_options=options, **plan.settings)

    def before_save(trainer):
        state = {"state_dict": trainer.model.state_dict(), "optimizer_states": [trainer.optimizers[0].state_dict()]}
        journal.write(step=trainer.global_step, fingerprint=fingerprint(state))
        if trainer.global_step == FAULT_STEP:
            _reach_fault_step(plan, 0, io.saver, journal, ready)

    checkpoint = pl.callbacks.ModelCheckpoint(
        filename="{step}", every_n_train_steps=1, save_last=True, enable_version_counter=False
    )
    hook = Hook(
        on_train_batch_end=before_save, on_train_batch_start=lambda trainer: journal.write(handed=trainer.global_step)
    )
    pl.Trainer(plugins=[io], callbacks=[hook, checkpoint], max_steps=STEPS, logger=False, **QUIET).fit(
        Model(), range(99)
    )


def _save_shards(plan, url, options, journal, ready, run_id, rank):
    weights, shard = torch.empty(3 << 19), Shard(rank, plan.ranks, "deepspeed", "checkpoint")
    with Saver(Settings.read(storage_options=options, **plan.settings)) as saver:
        saver.save({}, f"{url}/started/{run_id}-{rank}").wait()
        ready.wait(300)
        saver.join_run(run_id)
        for step in range(1, FAULT_STEP + 1):
            state = {"global_step": step, "state_dict": {"weights": weights.uniform_()}}
            journal.write(step=step, fingerprint=fingerprint(state))
            if step == FAULT_STEP:
                _reach_fault_step(plan, rank, saver, journal, ready)
            for name in (f"step={step}.ckpt", "last.ckpt"):
                ticket = saver.save_shard({f"rank{rank}.pt": [Capture.of(state)]}, f"{url}/{name}", shard, step=step)
                ticket.callbacks.append(
                    lambda ended: (
                        ended.state == "committed" and journal.write(heard=ended.url.rpartition("/")[2], at=ended.step)
                    )
                )
                if rank == 0 and step > 1 and name != "last.ckpt" and plan.fault != "two jobs":
                    saver.remove(f"{url}/step={step - 1}.ckpt")
            weights.zero_()


def main(plan, url, options, folder, ready, run_id, rank):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ["FAULT_TRIAL"] = folder  # by which the trial knows its uploaders
    if plan.fault == "stop uploader":
        client.TICK /= 4  # the watchdog replaces it after 40 ticks
    os.chdir(folder)
    output = os.open("output", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(output, 1), os.dup2(output, 2)
    torch.manual_seed(int(run_id, 16) + rank)
    journal = Journal("journal", run_id, rank)
    logging.getLogger("lightning_async_ckpt").addHandler(journal)
    try:
        if plan.ranks == 1:
            ready.wait(300)
            _fit(plan, url, options, journal, ready)
        else:
            _save_shards(plan, url, options, journal, ready, run_id, rank)
    except CheckpointError as error:
        journal.write(raised=str(error))
        raise
    journal.write(finished=True)

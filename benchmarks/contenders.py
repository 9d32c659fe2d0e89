"""The ways to survive a failure that `benchmarks.failures` compares. Each function is one attempt, on one node."""

import os
import pickle
import re
import signal
import time
from pathlib import Path

import fsspec
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from lightning.pytorch import Callback
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from harness import forks
from lightning_async_ckpt import AsyncS3CheckpointIO, ContinuousCheckpoint
from lightning_async_ckpt.checkpointer.policies.budget import Budget
from lightning_async_ckpt.checkpointer.policies.policy import Policy
from lightning_async_ckpt.cli.bench.peers import MAKERS
from lightning_async_ckpt.distributed.ranks import Ranks

from .nodes import NODES, fit


class Journal(Callback):
    """It goes by the optimizer's count of steps, so a restore that gives back nothing cannot pass for one."""

    def on_train_batch_start(self, trainer, *rest):
        forks.note(step=steps_of(trainer))


def steps_of(trainer):
    state = trainer.optimizers[0].state
    return min(int(state.get(parameter, {}).get("step", 0)) for parameter in trainer.lightning_module.parameters())


class Budgeted(Callback):
    """A peer saves by the rule that `ContinuousCheckpoint` follows, and on a notice. Its clock outlasts an attempt."""

    def __init__(self, budget, save, is_busy=lambda: False):
        self._budget, self._save, self._is_busy = budget, save, is_busy
        self._has_notice, self._pause = False, None

    def on_train_start(self, trainer, module):
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_has_notice", True))
        fresh = Budget(Policy(self._budget, upload_interval=0), 0.0), 0.0
        self._schedule, self._clock = pickle.loads(Path("clock").read_bytes()) if Path("clock").exists() else fresh
        self._mark = time.monotonic()

    def on_train_batch_end(self, trainer, *rest):
        schedule, seconds = self._schedule, time.monotonic() - self._mark
        self._clock += seconds
        schedule.note_step(seconds, is_uploading=self._pause is not None)
        is_due = trainer.is_global_zero and schedule.is_due(self._clock)
        dist.all_reduce(votes := torch.tensor([self._has_notice, self._is_busy(), is_due], dtype=torch.int))
        has_notice, is_busy, is_due = votes.tolist()
        if has_notice:
            self._save_and_exit(trainer)
        if self._pause is not None and not is_busy:
            schedule.note_commit(self._pause)
            self._pause = None
        elif is_due and not is_busy:
            started = time.monotonic()
            self._save(trainer)
            schedule.note_save(self._clock)
            self._pause = time.monotonic() - started
            self._clock += self._pause
        if trainer.is_global_zero:
            Path("clock.new").write_bytes(pickle.dumps((schedule, self._clock)))
            os.replace("clock.new", "clock")
        self._mark = time.monotonic()

    def _save_and_exit(self, trainer):
        self._save(trainer)
        while Ranks.current().any(self._is_busy()):
            time.sleep(0.05)
        os._exit(143)


def _newest(url, pattern):
    paths = fsspec.filesystem("s3", use_listings_cache=False).glob(f"{url}/{pattern}")
    return max((int(re.search(r"step=(\d+)", path)[1]) for path in paths), default=None)


def control(tier, url, size, budget):
    fit(size, [Journal()])


def ours(tier, url, size, budget):
    io = AsyncS3CheckpointIO(spill_dir=tier, peer_copies=1)
    fit(size, [Journal(), ContinuousCheckpoint(url, overhead=budget)], [io])


def _lightning(name, url, size, budget):
    peer, step = MAKERS[name](url), _newest(url, "step=*.ckpt")
    saving = Budgeted(budget, lambda t: t.save_checkpoint(f"{url}/step={t.global_step}.ckpt"), peer.is_busy)
    fit(size, [Journal(), saving], [peer.io], step and f"{url}/step={step}.ckpt")


def stock(tier, *arguments):
    _lightning("stock", *arguments)


def async_checkpoint_io(tier, *arguments):
    _lightning("AsyncCheckpointIO", *arguments)


class _AsyncSave(Callback):
    def __init__(self, url):
        self._url, self._future = url, None

    def on_train_start(self, trainer, module):
        if step := _newest(self._url, "step=*/.metadata"):
            model, optimizer = get_state_dict(module, trainer.optimizers)
            dcp.load(state := {"model": model, "optimizer": optimizer}, checkpoint_id=f"{self._url}/step={step}")
            set_state_dict(module, trainer.optimizers, model_state_dict=model, optim_state_dict=state["optimizer"])
        started, staging = time.time(), StagingOptions(False, True, False, False)
        self._options = {"async_checkpointer_type": AsyncCheckpointerType.PROCESS}
        self._options["process_group"] = dist.new_group(backend="gloo")
        dcp.async_save({"x": torch.ones(1)}, checkpoint_id=f"{self._url}/warm", **self._options).result()
        self._options["async_stager"] = DefaultStager(staging)
        forks.note(excused=time.time() - started)  # the start of its process, which a long job would not notice

    def save(self, trainer):
        if self._future:
            self._future.result()
        model, optimizer = get_state_dict(trainer.lightning_module, trainer.optimizers)
        state, place = {"model": model, "optimizer": optimizer}, f"{self._url}/step={steps_of(trainer)}"
        started = dcp.async_save(state, checkpoint_id=place, **self._options)
        self._future = getattr(started, "upload_completion", started)

    def is_busy(self):
        return bool(self._future and not self._future.done())


def async_save(tier, url, size, budget):
    saver = _AsyncSave(url)
    fit(size, [Journal(), saver, Budgeted(budget, saver.save, saver.is_busy)])


def _dlrover_agent():
    """The part of `dlrover-run` that keeps a node's shared memory."""
    from dlrover.python.elastic_agent.torch.ckpt_saver import AsyncCheckpointSaver

    AsyncCheckpointSaver.start_async_saving_ckpt()
    time.sleep(3600)


class _Flash(Callback):
    """It has no S3, so once a minute it writes to a folder that both nodes share, over no link."""

    def on_train_start(self, trainer, module):
        from dlrover.trainer.torch.flash_checkpoint.ddp import DdpCheckpointer

        started, self._persisted_at = time.time(), 0.0
        self._checkpointer = DdpCheckpointer(os.path.abspath("dlrover"), global_shard_num=1)
        dist.barrier()
        forks.note(excused=time.time() - started)
        if state := self._checkpointer.load_checkpoint():
            module.load_state_dict(state["model"])
            trainer.optimizers[0].load_state_dict(pickle.loads(pickle.dumps(state["optimizer"])))

    def save(self, trainer):
        from dlrover.trainer.torch.flash_checkpoint.ddp import StorageType

        state = {"model": trainer.lightning_module.state_dict(), "optimizer": trainer.optimizers[0].state_dict()}
        persists = trainer.strategy.broadcast(time.time() - self._persisted_at > Policy().upload_interval)
        self._persisted_at = time.time() if persists else self._persisted_at
        kind = StorageType.DISK if persists else StorageType.MEMORY
        self._checkpointer.save_checkpoint(steps_of(trainer), state, storage_type=kind)


def dlrover(tier, url, size, budget):
    os.environ.update(TORCHELASTIC_RUN_ID=Path(tier).name, ROLE_NAME="dlrover-trainer", GROUP_WORLD_SIZE=str(NODES))
    if not os.path.exists(tier):
        os.mkdir(tier)
        if not os.fork():
            _dlrover_agent()
    flash = _Flash()
    fit(size, [Journal(), flash, Budgeted(budget, flash.save)])


CONTENDERS = {
    "stock": stock,
    "AsyncCheckpointIO": async_checkpoint_io,
    "async_save": async_save,
    "DLRover": dlrover,
    "ours": ours,
}

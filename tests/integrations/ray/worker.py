"""The training function that Ray's workers run. With `callback` "stock" or "own", it knows nothing of the package."""

import json
import multiprocessing
import os
import signal
import tempfile
import time
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import ray.train
import torch
from ray.train import lightning as ray_lightning

from tests import models, noisy
from tests.programs.common import digest
from tests.programs.sharded import Model


def note(case, **fields):
    context = ray.train.get_context()
    with open(Path(case["notes"]), "a") as file:
        origin = {"rank": context.get_world_rank(), "pid": os.getpid(), "time": time.monotonic()}
        file.write(json.dumps(origin | fields) + "\n")


class Observer(pl.Callback):
    def __init__(self, case):
        self.case = case

    def on_train_start(self, trainer, module):
        saver = getattr(trainer.strategy.checkpoint_io, "saver", None)
        uploaders = saver.uploader_pids() if saver else []
        note(self.case, start=trainer.global_step, uploaders=uploaders, tmp=tempfile.gettempdir())

    def on_train_batch_start(self, trainer, module, batch, index):
        note(self.case, step=trainer.global_step)
        time.sleep(self.case.get("step_seconds", 0))
        if trainer.global_step + 1 in self.case.get("slow_steps", ()):
            time.sleep(self.case["options"]["seconds"])

    def on_train_batch_end(self, trainer, module, *arguments):
        note(self.case, done=trainer.global_step)
        if trainer.global_step == self.case.get("drain_at") and trainer.is_global_zero:
            drain_this_node()
        if trainer.global_rank == 1 and self.case.get("sigterm_after") == module.seen.item():
            self.send_sigterm()
        module.log("score", float((trainer.global_step - 4) ** 2))
        if self.case.get("own_metrics"):
            ray.train.report({"own": trainer.global_step})

    def send_sigterm(self):
        """To the worker and its loader's workers, as a scheduler does."""
        loaders = [child.pid for child in multiprocessing.active_children()]
        note(self.case, signalled=len(loaders))
        for pid in (*loaders, os.getpid()):
            os.kill(pid, signal.SIGTERM)
        time.sleep(1)  # Ray's own handler would end the worker in this time

    def on_save_checkpoint(self, trainer, module, checkpoint):
        if "accumulate" in self.case:
            note(self.case, saved_after=module.seen.item())

    def on_train_epoch_end(self, trainer, module):
        if "own_path" in self.case:
            trainer.save_checkpoint(self.case["own_path"])
        if self.case.get("callback") == "own":
            with tempfile.TemporaryDirectory() as folder:
                trainer.save_checkpoint(os.path.join(folder, "checkpoint.ckpt"))
                checkpoint = ray.train.Checkpoint.from_directory(folder)
                ray.train.report({"step": trainer.global_step}, checkpoint=checkpoint)


def drain_this_node():
    """As a cloud's notice does, with a deadline that this test never reaches."""
    from ray._raylet import GcsClient

    context = ray.get_runtime_context()
    node, deadline = context.get_node_id().encode(), int(time.time() + 3600) * 1000
    assert GcsClient(context.gcs_address).drain_node(node, 2, b"a test", deadline)[0]


def die_instead_of_reporting(case):
    """In the first attempt, once the checkpoint of that step is committed."""
    report = ray.train.report

    def report_or_die(metrics, checkpoint, checkpoint_upload_fn, **keywords):
        if metrics["step"] == case["unreported"] and not Path(f"{case['notes']}.died").exists():
            checkpoint_upload_fn(checkpoint, "")
            ray.train.get_all_reported_checkpoints(consistency_mode=ray.train.CheckpointConsistencyMode.COMMITTED)
            Path(f"{case['notes']}.died").touch()
            os._exit(1)
        report(metrics, checkpoint=checkpoint, checkpoint_upload_fn=checkpoint_upload_fn, **keywords)

    return mock.patch.object(ray.train, "report", report_or_die)


def train_noisily(case):
    def fit(*callbacks):
        noisy.seed(0)
        options = {"max_epochs": 3, "enable_checkpointing": False, "limit_val_batches": 0}
        models.trainer(None, *callbacks, **options).fit(model := noisy.Noisy(), noisy.shuffled())
        return digest(model.parameters())

    with die_instead_of_reporting(case):
        note(case, weights=[fit(Observer(case), *make_callbacks(case)), fit()])


def make_strategy(case):
    if "stage" not in case:
        return ray_lightning.RayDDPStrategy()
    from harness import cpu_deepspeed

    cpu_deepspeed.allow()
    zero = {"stage": case["stage"], "reduce_bucket_size": 1e5, "allgather_bucket_size": 1e5}
    config = {"zero_optimization": zero, "zero_allow_untested_optimizer": True}
    return ray_lightning.RayDeepSpeedStrategy(config=config, process_group_backend="gloo")


def make_callbacks(case):
    if case.get("callback") == "own":
        return []
    if case.get("callback") == "stock":
        return [ray_lightning.RayTrainReportCallback()]
    from lightning_async_ckpt import ContinuousCheckpoint
    from lightning_async_ckpt.ray import RayAsyncReportCallback

    options = dict(case.get("options", {}))
    if "tiers" in case:  # each attempt finds the tiers in other places, as on other nodes
        rank, is_retry = ray.train.get_context().get_world_rank(), Path(case["tiers"], "lost").exists()
        options |= {"spill_dir": f"{case['tiers']}/{rank + is_retry}", "peer_copies": 1}
    if "seconds" in options:
        options["train_time_interval"] = timedelta(seconds=options.pop("seconds"))
    return [RayAsyncReportCallback(**options), *map(ContinuousCheckpoint, case.get("continuous", ()))]


def train_without_lightning(case):
    """Two folds in Ray's storage, and then a run in a folder of its own."""
    from lightning_async_ckpt import Checkpointer

    for url in (None, None, case["own_url"]):
        net = torch.nn.parallel.DistributedDataParallel(noisy.network())
        state = {"net": net, "optimizer": torch.optim.AdamW(net.parameters()), "score": 0.5}
        with Checkpointer(url, state) as run:
            for batch in run.continuous(noisy.shuffled(), steps=3):
                noisy.loss_of(net, batch).backward()
                state["optimizer"].step()
                note(case, step=run.step)


def train(case):
    if "own_url" in case:
        return train_without_lightning(case)
    if "unreported" in case:
        return train_noisily(case)
    trainer = pl.Trainer(
        accelerator="cpu",
        devices="auto",
        strategy=make_strategy(case),
        plugins=[ray_lightning.RayLightningEnvironment()],
        callbacks=[Observer(case), *make_callbacks(case)],
        enable_checkpointing=case.get("default_checkpointing", False),
        max_epochs=case.get("epochs", 3),
        accumulate_grad_batches=case.get("accumulate", 1),
        use_distributed_sampler=False,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    values = torch.randn(8 * case.get("batches", 2), 128, generator=torch.Generator().manual_seed(0))
    model, loader = Model(case), torch.utils.data.DataLoader(values, 8, num_workers=case.get("loader_workers", 0))
    is_mute = case.get("mute_at_first") and not Path(f"{case['notes']}.died").exists()
    with mock.patch.object(ray.train, "report", lambda *_, **__: None) if is_mute else nullcontext():
        ray_lightning.prepare_trainer(trainer).fit(model, loader)
    mode = ray.train.CheckpointConsistencyMode.COMMITTED
    registered = [found.metrics.get("step") for found in ray.train.get_all_reported_checkpoints(consistency_mode=mode)]
    note(case, losses=model.losses, registered=registered)


def validate(checkpoint):
    with checkpoint.as_directory() as folder:
        return {"validated": torch.load(os.path.join(folder, "checkpoint.ckpt"))["global_step"]}

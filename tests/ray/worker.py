"""The training function that Ray's workers run. With `callback` "stock" or "own", it knows nothing of the package."""

import json
import os
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import lightning.pytorch as pl
import ray.train
import torch
from ray.train import lightning as ray_lightning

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
        if trainer.global_step + 1 in self.case.get("slow_steps", ()):
            time.sleep(self.case["options"]["seconds"])

    def on_train_batch_end(self, trainer, module, *arguments):
        note(self.case, done=trainer.global_step)
        module.log("score", float((trainer.global_step - 4) ** 2))
        if self.case.get("own_metrics"):
            ray.train.report({"own": trainer.global_step})

    def on_train_epoch_end(self, trainer, module):
        if "own_path" in self.case:
            trainer.save_checkpoint(self.case["own_path"])
        if self.case.get("callback") == "own":
            with tempfile.TemporaryDirectory() as folder:
                trainer.save_checkpoint(os.path.join(folder, "checkpoint.ckpt"))
                checkpoint = ray.train.Checkpoint.from_directory(folder)
                ray.train.report({"step": trainer.global_step}, checkpoint=checkpoint)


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
    from lightning_async_ckpt.ray import RayAsyncReportCallback

    options = dict(case.get("options", {}))
    if "seconds" in options:
        options["train_time_interval"] = timedelta(seconds=options.pop("seconds"))
    return [RayAsyncReportCallback(**options)]


def train(case):
    trainer = pl.Trainer(
        accelerator="cpu",
        devices="auto",
        strategy=make_strategy(case),
        plugins=[ray_lightning.RayLightningEnvironment()],
        callbacks=[Observer(case), *make_callbacks(case)],
        enable_checkpointing=case.get("default_checkpointing", False),
        max_epochs=case.get("epochs", 3),
        use_distributed_sampler=False,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model, values = Model(case), torch.randn(16, 128, generator=torch.Generator().manual_seed(0))
    ray_lightning.prepare_trainer(trainer).fit(model, torch.utils.data.DataLoader(values, batch_size=8))
    mode = ray.train.CheckpointConsistencyMode.COMMITTED
    registered = [found.metrics.get("step") for found in ray.train.get_all_reported_checkpoints(consistency_mode=mode)]
    note(case, losses=model.losses, registered=registered)


def validate(checkpoint):
    with checkpoint.as_directory() as folder:
        return {"validated": torch.load(os.path.join(folder, "checkpoint.ckpt"))["global_step"]}

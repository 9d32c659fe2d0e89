"""What `ray_train` runs on Ray's workers."""

import json
import time
from pathlib import Path

import ray.train
import torch
from lightning.pytorch import Trainer
from ray.train.lightning import RayDeepSpeedStrategy, RayLightningEnvironment, RayTrainReportCallback

from harness.servers import Server
from lightning_async_ckpt import Saver, Settings
from lightning_async_ckpt.cli.bench.meter import Meter
from lightning_async_ckpt.cli.bench.model import Model, copy_seconds
from lightning_async_ckpt.cli.bench.peers import MAKERS
from lightning_async_ckpt.integrations.ray.internals import has_unregistered_reports
from lightning_async_ckpt.ray import RayAsyncReportCallback

from . import bare_upload
from .common import QUIET
from .zero import zero3_config


def _meet(config, number):
    """Parallel trials save at the same moment, which is the worst case."""
    folder = Path(config["result"]).parent
    Path(f"{config['result']}.at{number}").touch()
    while len(list(folder.glob(f"*.at{number}"))) < config.get("trials", 1):
        time.sleep(0.001)


def _checkpointer(mode):
    """Its callbacks, a function that saves now and returns our ticket, and one that says whether it is at work."""
    if mode == "control":
        control = MAKERS[mode]("")
        return [], lambda trainer: control.io.save_checkpoint({}, ""), control.is_busy
    is_ours = mode == "ours"
    callback = RayAsyncReportCallback() if is_ours else RayTrainReportCallback(ray.train.CheckpointUploadMode[mode])
    at_epoch_end, callback.on_train_epoch_end = callback.on_train_epoch_end, lambda *arguments: None

    def save(trainer):
        if not is_ours:
            return at_epoch_end(trainer, trainer.lightning_module)
        callback.checkpointer.save_step(trainer.global_step)
        return trainer.strategy.checkpoint_io.last_ticket

    return [callback], save, has_unregistered_reports


def train(config):
    (callbacks, save_now, is_busy), tickets, step = _checkpointer(config["mode"]), [], config["step"]

    def save(trainer, number):
        _meet(config, number)
        started = time.perf_counter()
        ticket = save_now(trainer)
        tickets.append((ticket, time.perf_counter() - started - (ticket.pause if ticket else 0)))

    meter, strategy = Meter(config["saves"], save, is_busy, warm_up=6), "auto"
    if is_zero := config.get("zero"):
        strategy = RayDeepSpeedStrategy(config=zero3_config(step == "waits"), process_group_backend="gloo")
    model = Model(config["size"], device_bound=step != "cpu", only_waits=step == "waits" and not is_zero)
    options = {"strategy": strategy, "plugins": [RayLightningEnvironment()], "max_epochs": 1}
    Trainer(callbacks=[*callbacks, meter], **options, **QUIET).fit(model, range(10**9))
    pauses = [rest + (ticket.pause if ticket else 0) for ticket, rest in tickets]
    weights, copies = [parameter.detach() for parameter in model.parameters()], []
    for number in range(5):
        _meet(config, f"copy{number}")
        copies.append(copy_seconds(weights))
    if ray.train.get_context().get_world_rank() == 0:
        Path(config["result"]).write_text(json.dumps(meter.figures() | {"pauses": pauses, "copies": copies}))


def ingest(config):
    """Reads batches as fast as Ray Data gives them, in turns with and without an upload."""
    batches, state = (
        iter(ray.train.get_dataset_shard("train").iter_batches(batch_size=256)),
        torch.rand(config["size"] // 4),
    )
    turns = {"nothing": [], "bare sockets": [], "ours": []}

    def read(goes_on):
        started, count = time.perf_counter(), 0
        while goes_on(time.perf_counter() - started):
            count += len(next(batches)["data"])
        return count, time.perf_counter() - started

    read(lambda seconds: seconds < 10)
    urls = bare_upload.signed_urls(Server(config["options"]["endpoint_url"]), f"{config['url']}/bare", config["size"])
    with Saver(Settings.read(storage_options=config["options"])) as saver:
        saver.save(state, f"{config['url']}/ingest.ckpt").wait()
        for _ in range(config["saves"]):
            ticket = saver.save(state.add_(1), f"{config['url']}/ingest.ckpt")
            turns["ours"].append(read(lambda seconds: not ticket.ended.is_set()))  # noqa: B023
            turns["nothing"].append(read(lambda seconds: seconds < 8))
            process = bare_upload.start(urls)
            turns["bare sockets"].append(read(lambda seconds: process.poll() is None))  # noqa: B023
            assert process.returncode == 0
    Path(config["result"]).write_text(json.dumps(turns))

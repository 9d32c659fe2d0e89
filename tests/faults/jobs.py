"""One noisy job under each framework. Without a `url`, it runs without the package."""

import itertools
import os
import time

import lightning as L
import torch
from torch.utils.data import DataLoader, DistributedSampler

from harness import cpu_deepspeed, forks
from lightning_async_ckpt import AsyncS3CheckpointIO, ContinuousCheckpoint
from tests import noisy
from tests.models import QUIET, Hook
from tests.programs.common import digest
from tests.programs.sharded import make_strategy

JOBS = {"single": 1, "ddp": 2, "ddp3": 3, "zero3": 2, "fsdp": 2, "fabric": 2, "engine": 2}  # and their ranks
BATCHES, EPOCHS = 12, 5
_NAMED = {"single": "auto", "ddp": "ddp", "ddp_spawn": "ddp_spawn", "ddp3": "ddp_find_unused_parameters_true"}
_STRATEGIES = {"zero3": {"stage": 3}, "fsdp": {"kind": "fsdp", "sharded": True}}


def train(name, url, dawdles, epochs=EPOCHS, upload_interval=0):
    """A job that `dawdles` leaves a signal the time to arrive, and never gets to its end."""
    rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

    def begin(batch):
        forks.note(batch=batch)
        time.sleep(0.04 * dawdles + dawdles * (batch > BATCHES * (epochs - 1)))

    noisy.seed(rank)
    often = {"upload_interval": upload_interval, "overhead": 0.5}
    samples = noisy.Samples(4 * BATCHES * count, noisy=True)
    loader = (
        DataLoader(samples, 4, sampler=DistributedSampler(samples, count, rank))
        if count > 1
        else noisy.shuffled(len(samples))
    )
    net = {"fabric": fit_fabric, "engine": fit_engine}.get(name, _trainer)(name, url, loader, begin, epochs, often)
    forks.note(weights=weights_of(net))


def weights_of(net):
    return digest(getattr(parameter, "ds_tensor", parameter) for parameter in net.parameters())


def _trainer(name, url, loader, begin, epochs, often):
    hook = Hook(on_train_batch_start=lambda trainer: begin(trainer.fit_loop.total_batch_idx))
    return fit_trainer(name, url, loader, hook, epochs, often, int(os.environ["WORLD_SIZE"]))


def fit_trainer(name, url, loader, hook, epochs, often, count):
    model = noisy.Noisy()
    L.Trainer(
        strategy=_NAMED.get(name) or make_strategy(_STRATEGIES[name], count),
        devices=count,
        callbacks=[hook, *([ContinuousCheckpoint(url, **often)] if url else [])],
        accumulate_grad_batches=1 if name == "single" else 2,
        val_check_interval=5,
        max_epochs=epochs,
        logger=False,
        enable_checkpointing=False,
        **QUIET,
    ).fit(model, loader, noisy.shuffled(8))
    return model


def _unbroken(loader, epochs):
    for epoch in range(epochs):
        loader.sampler.set_epoch(epoch)
        yield from loader


def _numbered(batches):
    counter = itertools.count()
    return ((getattr(batches, "batches", None) or next(counter), batch) for batch in batches)


def fit_fabric(name, url, loader, begin, epochs, often):
    io, net = AsyncS3CheckpointIO(), noisy.network()
    fabric = L.Fabric(accelerator="cpu", strategy="ddp", devices=JOBS[name], plugins=[io] if url else None)
    if "LT_CLI_USED" not in os.environ:  # `fabric run` has launched it, and forbids the call
        fabric.launch()
    net, optimizer = fabric.setup(net, torch.optim.AdamW(net.parameters()))
    state, wrapped = {"net": net, "optimizer": optimizer}, fabric.setup_dataloaders(loader)
    batches = io.continuous(fabric, state, wrapped, url, epochs=epochs, **often) if url else _unbroken(loader, epochs)
    for number, batch in _numbered(batches):
        begin(number)
        fabric.backward(noisy.loss_of(net, batch))
        optimizer.step(), optimizer.zero_grad()
    return net


def fit_engine(name, url, loader, begin, epochs, often):
    import deepspeed

    from lightning_async_ckpt.deepspeed import attach

    cpu_deepspeed.prepare()
    deepspeed.init_distributed("gloo")
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2}
    config["zero_optimization"], net = {"stage": 2, "reduce_bucket_size": 1e5}, noisy.network()
    engine = deepspeed.initialize(model=net, optimizer=torch.optim.AdamW(net.parameters()), config=config)[0]
    for number, batch in _numbered(
        attach(engine, url).continuous(loader, epochs=epochs, **often) if url else _unbroken(loader, epochs)
    ):
        begin(number)
        engine.backward(noisy.loss_of(engine, batch))
        engine.step()
    return net

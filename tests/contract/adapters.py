"""One small job, written for each adapter as its users would. Without a `url`, it does not use this package."""

import json
import math
import os
import signal
import threading
import time
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import lightning.pytorch as pl
import torch

from tests import models
from tests.noisy import Noisy, loss_of, network, seed, shuffled
from tests.programs.common import digest

STEPS = 10  # of which an epoch has seven


@dataclass
class Plan:
    notes: str  # a file
    url: str | None = None
    start: str | None = None
    policy: dict = field(default_factory=dict)
    event: str | None = None  # a method of this class, which happens in the step `at`
    at: int = 0

    def note(self, **fields):
        with open(self.notes, "a") as file:
            file.write(json.dumps(fields) + "\n")

    def after_update(self, step, net):
        """In each step, once the optimizer has stepped."""
        self.note(step=step)
        if step == self.at:
            getattr(self, self.event)(net)

    def notice(self, net):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.3)  # Ray's handler runs on another thread

    def diverge(self, net):
        next(net.parameters()).data.fill_(math.nan)

    def hang(self, net):
        threading.Event().wait()

    def stand_still(self, net):
        self.note(pid=os.getpid())
        while not Path(f"{self.notes}.go").exists():
            time.sleep(0.02)


def _loop(plan, net, batches, update):
    """`batches` is a loader, or the package's wrapper of one."""
    items = batches if plan.url else islice((batch for _ in range(STEPS) for batch in batches), STEPS)
    for count, batch in enumerate(items):
        update(loss_of(net, batch))
        plan.after_update(1 + (batches.step if plan.url else count), net)
    return net


def _by_hand(optimizer, backward=torch.Tensor.backward):
    return lambda loss: (backward(loss), optimizer.step(), optimizer.zero_grad())


def plain(plan, in_rays_storage=False):
    from lightning_async_ckpt import Checkpointer

    state = {"net": (net := network()), "optimizer": (optimizer := torch.optim.AdamW(net.parameters()))}
    if not plan.url:
        return _loop(plan, net, shuffled(), _by_hand(optimizer))
    with Checkpointer(None if in_rays_storage else plan.url, state, start=plan.start, **plan.policy) as run:
        return _loop(plan, net, run.continuous(shuffled(), steps=STEPS), _by_hand(optimizer))


def fabric(plan):
    from lightning import Fabric

    from lightning_async_ckpt import AsyncS3CheckpointIO

    io = AsyncS3CheckpointIO(plan.url) if plan.url else None
    made, net, batches = Fabric(accelerator="cpu", plugins=io and [io]), network(), shuffled()
    net, optimizer = made.setup(net, torch.optim.AdamW(net.parameters()))
    if io:
        state = {"net": net, "optimizer": optimizer}
        batches = io.continuous(made, state, batches, steps=STEPS, start=plan.start, **plan.policy)
    return _loop(plan, net, batches, _by_hand(optimizer, made.backward))


def engine(plan):
    import deepspeed

    from harness import cpu_deepspeed
    from lightning_async_ckpt.deepspeed import attach

    cpu_deepspeed.prepare()
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 2, "reduce_bucket_size": 1e5}}
    net, batches = network(), shuffled()
    made = deepspeed.initialize(model=net, optimizer=torch.optim.AdamW(net.parameters()), config=config)[0]
    if plan.url:
        batches = attach(made, plan.url).continuous(batches, steps=STEPS, start=plan.start, **plan.policy)
    return _loop(plan, made, batches, lambda loss: (made.backward(loss), made.step()))


def trainer(plan, make_callback=None):
    from lightning_async_ckpt import ContinuousCheckpoint

    model = Noisy()
    report = pl.callbacks.LambdaCallback(on_train_batch_end=lambda made, *_: plan.after_update(made.global_step, model))
    make_callback = make_callback or (lambda: ContinuousCheckpoint(plan.url, **plan.policy))
    callbacks = [report, make_callback()] if plan.url else [report]
    made = models.trainer(None, *callbacks, max_steps=STEPS, enable_checkpointing=False, limit_val_batches=0)
    made.fit(model, shuffled(), ckpt_path=plan.start)
    return model


def hugging_face(plan):
    import transformers

    from lightning_async_ckpt.huggingface import attach
    from tests.integrations.huggingface.jobs import make_trainer, samples

    class Report(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            plan.after_update(state.global_step, model)

    made = make_trainer(Report(), data=samples(14), max_steps=STEPS)
    if plan.url:
        attach(made, plan.url, continuous=True, **plan.policy)
    made.train(plan.start)
    return made.model


def accelerate(plan):
    from accelerate import Accelerator

    from lightning_async_ckpt.huggingface import attach

    made, net = Accelerator(cpu=True), network()
    net, optimizer, batches = made.prepare(net, torch.optim.AdamW(net.parameters()), shuffled())
    if plan.url:
        batches = attach(made, plan.url, **plan.policy).continuous(batches, steps=STEPS, start=plan.start)
    return _loop(plan, net, batches, _by_hand(optimizer, made.backward))


def ray_plain(plan):
    return plain(plan, in_rays_storage=True)


def ray_lightning(plan):
    from lightning_async_ckpt.ray import RayAsyncReportCallback

    return trainer(plan, lambda: RayAsyncReportCallback(**plan.policy))


ADAPTERS = {
    adapter.__name__: adapter
    for adapter in (plain, fabric, engine, trainer, hugging_face, accelerate, ray_plain, ray_lightning)
}


def train(adapter, fields):
    plan = Plan(**fields)
    seed(0)
    trained = list(ADAPTERS[adapter](plan).parameters())
    plan.note(weights=digest(trained), each_weight=[digest([each]) for each in trained])

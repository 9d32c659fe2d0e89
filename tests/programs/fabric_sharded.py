"""Runs a list of Fabric loops under DeepSpeed, FSDP or model parallelism in one process."""

import os
from pathlib import Path

import torch
from lightning.fabric import Fabric, strategies

from harness import cpu_deepspeed
from lightning_async_ckpt import AsyncS3CheckpointIO
from tests.programs.common import config, say
from tests.programs.sharded import CpuFSDP, Model


class FabricCpuFSDP(strategies.FSDPStrategy):
    def setup_module(self, module):
        return CpuFSDP._setup_model(self, module)


def parallelize(model, mesh):
    from torch.distributed.fsdp import fully_shard

    for layer in model.children():
        fully_shard(layer, mesh=mesh["data_parallel"])
    return model


def make_strategy(case, ranks):
    if case["kind"] == "parallel":
        return strategies.ModelParallelStrategy(parallelize, ranks, 1, save_distributed_checkpoint=case["sharded"])
    if case["kind"] == "fsdp":
        return FabricCpuFSDP(state_dict_type="sharded" if case["sharded"] else "full")
    cpu_deepspeed.allow("lightning.fabric")
    zero = {"stage": case["stage"], "reduce_bucket_size": 1e5, "allgather_bucket_size": 1e5}
    options = {"zero_optimization": zero, "zero_allow_untested_optimizer": True, "train_micro_batch_size_per_gpu": 8}
    return strategies.DeepSpeedStrategy(config=options, process_group_backend="gloo")


class Layers(torch.nn.Sequential):
    skips_middle = False

    def forward(self, values):
        return self[2](self[0](values)) if self.skips_middle else super().forward(values)


class Listener:
    def on_checkpoint_committed(self, fabric, ticket):
        say("committed", [ticket.url, ticket.size, ticket.total_size])


def run(case, ranks):
    os.environ["LIGHTNING_ASYNC_CKPT"] = case.get("variable", "0")
    io = AsyncS3CheckpointIO(consolidate=case.get("consolidate")) if case.get("plugin") else None
    options = {"strategy": make_strategy(case, ranks), "plugins": io, "callbacks": Listener()}
    fabric = Fabric(accelerator="cpu", devices=ranks, **options)
    fabric.launch()
    model = layers = Layers(*list(Model().children())[:3])
    if case["kind"] == "deepspeed":
        model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    else:
        model = fabric.setup_module(model)
        optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), lr=0.01))
    state, losses = {"model": model, "optimizer": optimizer, "done": 0}, {}
    if "load" in case:
        fabric.load(case["load"], state)
    batches = range(state["done"], 4)
    if "continuous" in case:
        batches = io.continuous(fabric, state, range(4), case["continuous"], epochs=1)
    for step in batches:
        layers.skips_middle = step < case.get("middle_from", 0)
        loss = model(torch.ones(8, 128) * (step + 1)).square().mean()
        fabric.backward(loss)
        optimizer.step(), optimizer.zero_grad()
        losses[step], state["done"] = loss.item(), step + 1
        if step == 1 and "save" in case:
            fabric.save(case["save"], state)
        if step == 0 and case.get("stops"):
            batches.save_and_stop()
    if "held_until" in case:
        Path(case["held_until"]).touch()
    if io:
        io.wait()
    elif "variable" in case:
        fabric.load(case.get("save") or case["load"], state)
    return losses


for name, case in config["cases"].items():
    try:
        say(name, run(case, int(os.environ["WORLD_SIZE"])))
    except SystemExit as stop:
        say(name, stop.code)

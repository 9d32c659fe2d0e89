from harness import cpu_deepspeed  # noqa: I001

from contextlib import closing

import deepspeed
import torch
from common import config, say

from lightning_async_ckpt.deepspeed import attach
from lightning_async_ckpt.sharded.deepspeed import internals

cpu_deepspeed.prepare()
deepspeed.init_distributed("gloo")
batch = torch.ones(4, 128)


def make(stage, **more):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.Linear(128, 128))
    options = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": stage, "reduce_bucket_size": 1e5}}
    options |= more
    return deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=options)[0]


def train(engine, steps):
    losses = []
    for _ in range(steps):
        loss = engine(batch).square().mean()
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


for stage in (2, 3):
    url, engine = f"{config['url']}/{stage}", make(stage)
    assert internals.master_weights(engine) and len(internals.own_files(engine, True)) == 3
    assert {"step", "load_state_dict", "set_full_hp_param"} <= {name for _, name in internals.writers(engine)}
    attach(engine, url)  # as a notebook's cell that is run twice
    checkpoints = attach(engine, url)
    assert engine.load_checkpoint(url) == (None, None)
    losses = []
    for _ in range(3):
        losses += train(engine, 2)
        engine.save_checkpoint(url, client_state={"steps": len(losses)})
        engine.save_checkpoint(url, tag="best", client_state={"steps": len(losses)}, save_latest=False)
    losses += train(engine, 2)
    with cpu_deepspeed.gathers(are_late=lambda: True):
        checkpoints.save_consolidated(f"{config['url']}/full{stage}.pt")
    checkpoints.close()
    say("detached", not {"save_checkpoint", "load_checkpoint", "step"} & vars(engine).keys())
    fresh = make(stage)
    with closing(attach(fresh)):
        fresh.load_checkpoint(url, load_optimizer_states=False)
    say("weights only", abs(fresh(batch).square().mean().item() / losses[6] - 1) < 1e-5)
    with closing(attach(engine, consolidate=True)):
        engine.save_checkpoint(f"{config['url']}/whole{stage}", client_state={"steps": 8})
    fresh = make(stage)
    with closing(attach(fresh)):
        client_state = fresh.load_checkpoint(f"{config['url']}/whole{stage}")[1]
    (expected,), (first, second) = train(engine, 1), train(fresh, 2)
    say("consolidated", [client_state["steps"], fresh.global_steps, first == expected, second < losses[0] / 2])
    for tag in (None, "global_step2", "best"):
        engine = make(stage)
        checkpoints = attach(engine)
        steps = engine.load_checkpoint(url, tag)[1]["steps"]
        say(f"resumed{stage}", [steps, train(engine, 2) == losses[steps : steps + 2]])
        checkpoints.close()

engine = make(2, csv_monitor={"enabled": True, "output_path": "monitor"})
with closing(attach(engine, f"{config['url']}/monitored")) as checkpoints:
    for _ in checkpoints.continuous([0], steps=10, upload_interval=3600):
        train(engine, 1)

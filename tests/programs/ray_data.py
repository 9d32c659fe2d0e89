"""Two workers train on Ray Data, fail in the second epoch, and are restarted. They note the rows of each step."""

import json
import os
from pathlib import Path

import ray
import ray.train
import torch
from common import config
from ray.train.torch import TorchTrainer


def train(case):
    from lightning_async_ckpt import Checkpointer

    rank, folder = ray.train.get_context().get_world_rank(), Path(case["folder"])
    loader = ray.train.get_dataset_shard("train").iter_torch_batches(
        batch_size=4, local_shuffle_buffer_size=8, local_shuffle_seed=1
    )
    net, is_first = torch.nn.Linear(1, 1), not (folder / f"rows{rank}").exists()
    state = {"net": net, "optimizer": torch.optim.SGD(net.parameters())}
    with Checkpointer(str(folder / "run"), state) as run:
        for batch in run.continuous(loader, epochs=2, steps=11 if is_first else None):
            state["optimizer"].step()
            with open(folder / f"rows{rank}", "a") as file:
                file.write(json.dumps([is_first, batch["id"].tolist()]) + "\n")  # Ray 2.55 garbles `print` to a file
    if is_first:
        raise RuntimeError("a failure")


ray.init(os.environ["RAY_ADDRESS"])
ray.data.DataContext.get_current().execution_options.preserve_order = True
TorchTrainer(
    train,
    train_loop_config=config,
    datasets={"train": ray.data.range(64, override_num_blocks=8).randomize_block_order(seed=1)},
    dataset_config=ray.train.DataConfig(enable_shard_locality=False),
    scaling_config=ray.train.ScalingConfig(num_workers=2),
    run_config=ray.train.RunConfig(storage_path=config["folder"], failure_config=ray.train.FailureConfig(1)),
).fit()

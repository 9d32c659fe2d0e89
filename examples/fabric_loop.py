"""A Fabric loop that saves in the background, and continues where it was stopped.

python examples/fabric_loop.py s3://my-bucket/fabric --strategy deepspeed_stage_2
"""

import argparse

import lightning as L
import torch
from model import Model, data

from lightning_async_ckpt import AsyncS3CheckpointIO

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("url")
parser.add_argument("--strategy", default="auto")
parser.add_argument("--epochs", type=int, default=3)
arguments = parser.parse_args()

io = AsyncS3CheckpointIO(arguments.url)
fabric = L.Fabric(strategy=arguments.strategy, plugins=[io])
fabric.launch()
fabric.seed_everything(0)
net = Model().net
net, optimizer = fabric.setup(net, torch.optim.AdamW(net.parameters()))
state = {"model": net, "optimizer": optimizer}

for batch in io.continuous(fabric, state, fabric.setup_dataloaders(data()), epochs=arguments.epochs):
    fabric.backward(torch.nn.functional.mse_loss(net(batch), batch))
    optimizer.step()
    optimizer.zero_grad()

fabric.save(f"{arguments.url}/final.ckpt", state)  # returns at once; the process waits for it at its exit

import torch
from common import config, digest, say
from lightning import Fabric

from lightning_async_ckpt import AsyncS3CheckpointIO


def train(fabric):
    model = torch.nn.Linear(96, 96)
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
    for name in ("first", "second"):
        fabric.backward(model(torch.ones(96)).sum())
        optimizer.step()
        saved = digest(model.parameters())
        fabric.save(f"{config['url']}/{name}.ckpt", {"model": model, "optimizer": optimizer})
        say("returned", name)
        model.weight.data.zero_()
        if name == "first":
            fabric.load(f"{config['url']}/first.ckpt", {"model": model, "optimizer": optimizer})
            assert digest(model.parameters()) == saved


if __name__ == "__main__":
    Fabric(
        accelerator="cpu", strategy=config["strategy"], devices=config["devices"], plugins=[AsyncS3CheckpointIO()]
    ).launch(train)

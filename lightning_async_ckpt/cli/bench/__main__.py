"""`python -m lightning_async_ckpt.cli.bench NAME URL SIZE SAVES STEP RESULT`: one checkpointer, alone."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_async_ckpt._util.units import GIB
from lightning_async_ckpt.storage import urls

from .meter import Meter
from .model import Model, copy_seconds, pickle_seconds, tensors_in
from .peers import MAKERS


def measure(name: str, url: str, size: int, saves: int, step: str) -> dict[str, Any]:
    try:
        peer = MAKERS[name](url)
    except ImportError as error:
        return {"skipped": str(error)}

    def save(trainer: Trainer, number: int) -> None:
        trainer.save_checkpoint(urls.join(url, f"{number}.ckpt"))

    meter = Meter(saves, save, peer.is_busy, peer.pause_after_call, 8 * size / GIB, peer.first_at_step)
    model = Model(size, device_bound=step != "cpu", only_waits=step == "waits")
    if peer.first_at_step and not torch.cuda.is_available():
        model.prime()
    trainer = Trainer(
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        devices=1,
        plugins=[peer.io],
        callbacks=[meter],
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, range(10**9))
    model.to(trainer.strategy.root_device)
    optimizer = trainer.optimizers[0]
    optimizer.load_state_dict(optimizer.state_dict())  # which moves its state to the parameters' device
    state = [model.state_dict(), optimizer.state_dict()]
    tensors = tensors_in(state)
    reference = {"size": sum(t.nbytes for t in tensors), "copy": copy_seconds(tensors), "pickle": pickle_seconds(state)}
    return meter.figures() | reference | {"device": model.device.type}


if __name__ == "__main__":
    name, url, size, saves, step, result = sys.argv[1:]
    Path(result).write_text(json.dumps(measure(name, url, int(size), int(saves), step)))

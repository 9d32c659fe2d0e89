"""A Lightning script. With `plugin` unset, it knows nothing of the package."""

import importlib
import os
import signal
import sys
import time

import torch
from common import config, digest, say

pl = importlib.import_module(config.get("package", "lightning.pytorch"))


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(96, 96)

    def training_step(self, batch, index):
        say("step", self.global_step)
        if self.global_step >= config.get("dawdle_from", 1e9):
            time.sleep(0.2)
        if self.global_step == config.get("requeue_at"):
            os.kill(os.getpid(), signal.SIGUSR1)
        return self.layer(batch).square().mean()

    def on_train_epoch_end(self):
        if config.get("own_save"):
            self.trainer.save_checkpoint("own.ckpt")
            say("own", torch.load("own.ckpt")["global_step"])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Custom(pl.plugins.TorchCheckpointIO):
    pass


def main():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell passes it on as ignored
    if endpoint := config.get("endpoints", {}).get(os.environ.get("RANK")):
        os.environ["AWS_ENDPOINT_URL"] = endpoint
    plugins = [Custom()] if config.get("custom_io") else []
    if "plugin" in config:
        from lightning_async_ckpt import AsyncS3CheckpointIO

        plugins = [AsyncS3CheckpointIO(**config["plugin"])]
    checkpoint = pl.callbacks.ModelCheckpoint(config.get("dirpath"), save_last=True)
    callbacks = [checkpoint]
    if "continuous" in config:
        from lightning_async_ckpt import ContinuousCheckpoint

        callbacks.append(ContinuousCheckpoint(config["continuous"]))
    arguments = {"max_epochs": 2, "logger": False, "enable_progress_bar": False} | config.get("trainer", {})
    trainer, model = pl.Trainer(accelerator="cpu", plugins=plugins, callbacks=callbacks, **arguments), Model()
    values = torch.randn(16, 96, generator=torch.Generator().manual_seed(0))
    trainer.fit(model, torch.utils.data.DataLoader(values, batch_size=4), ckpt_path=config.get("ckpt_path"))
    say("weights", digest(model.state_dict().values()))
    say("from", trainer.ckpt_path)
    say("imported", sorted(name for name in sys.modules if name.startswith("lightning_async_ckpt")))
    if config.get("reload"):  # on every rank, straight after `fit`, without the plugin
        say("reloaded", digest(Model.load_from_checkpoint(checkpoint.best_model_path).state_dict().values()))


if __name__ == "__main__":
    main()

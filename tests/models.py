"""A small model whose training is the same on every run."""

import copy

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, TensorDataset

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}


def data(batches=4, width=96, **keywords):
    values = torch.randn(batches * 4, width, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(values), batch_size=4, **keywords)


class Model(pl.LightningModule):
    SCORES = (5.0, 3.0, 4.0, 1.0, 6.0, 2.0)

    def __init__(self, width=96, optimizer=torch.optim.AdamW):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(
            torch.nn.Linear(width, width), torch.nn.BatchNorm1d(width), torch.nn.Linear(width, width)
        )
        self.make_optimizer = optimizer

    def training_step(self, batch, index):
        return self.net(batch[0]).square().mean()

    def validation_step(self, batch, index):
        self.log("score", self.SCORES[self.current_epoch % 6])

    def test_step(self, batch, index):
        self.log("output", self.net(batch[0]).mean())

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def trainer(io=None, *callbacks, **keywords):
    keywords = QUIET | {"logger": False, "max_epochs": 3, "limit_val_batches": 1} | keywords
    return pl.Trainer(plugins=[io] if io else None, callbacks=list(callbacks), **keywords)


def fit(io=None, *callbacks, model=None, ckpt_path=None, **keywords):
    made = trainer(io, *callbacks, **keywords)
    made.fit(model or Model(), data(), data(), ckpt_path=ckpt_path)
    return made


def essentials(checkpoint):
    return copy.deepcopy({key: checkpoint[key] for key in ("global_step", "state_dict", "optimizer_states")})


class Hook(pl.Callback):
    """`Hook(on_train_batch_end=lambda trainer: ...)`"""

    def __init__(self, **hooks):
        for name, hook in hooks.items():
            setattr(self, name, lambda trainer, *arguments, hook=hook, **keywords: hook(trainer))

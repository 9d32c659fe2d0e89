"""A job whose weights depend on every random generator, on the order of its data, and on when it validates."""

import random

import lightning.pytorch as pl
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

WIDTH = 96


class Samples(Dataset):
    def __init__(self, count=28, noisy=False):
        self.count, self.noisy, self.loaded = count, noisy, 0

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.loaded += 1
        sample = torch.randn(WIDTH, generator=torch.Generator().manual_seed(index))
        return sample + torch.randn(WIDTH) if self.noisy else sample


def shuffled(count=28, **keywords):
    return DataLoader(Samples(count, noisy=not keywords.get("num_workers")), 4, shuffle=True, **keywords)


def network():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Dropout(0.3), torch.nn.Linear(WIDTH, WIDTH))


def loss_of(net, batch):
    batch = sum(batch) if isinstance(batch, list) else batch
    return (net(batch) - random.random() - np.random.rand()).square().mean()


def seed(number):
    random.seed(number), np.random.seed(number), torch.manual_seed(number)


class Noisy(pl.LightningModule):
    def __init__(self, plateau=False):
        super().__init__()
        self.net, self.plateau, self.steps, self.validations = network(), plateau, [], []

    def training_step(self, batch, index):
        self.steps.append((self.current_epoch, index))
        return loss_of(self.net, batch)

    def validation_step(self, batch, index):
        self.validations += [self.global_step] * (index == 0 and not self.trainer.sanity_checking)
        self.log("score", self.current_epoch + random.random())

    def on_train_epoch_start(self):
        torch.rand(1)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.trainer.model.parameters(), lr=0.01)
        if self.plateau:
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return [optimizer], [{"scheduler": plateau, "monitor": "score"}]
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97), "interval": "step"}]

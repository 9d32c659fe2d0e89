"""A stand-in for your model and data."""

import lightning as L
import torch

WIDTH = 256


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh(), torch.nn.Linear(WIDTH, WIDTH))

    def training_step(self, batch, index):
        loss = torch.nn.functional.mse_loss(self.net(batch), batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def data():
    return torch.utils.data.DataLoader(torch.randn(64, WIDTH), batch_size=8)

"""LightningCLI, with all that concerns checkpoints in its config.

python examples/cli.py fit --config examples/cli.yaml --trainer.plugins.url s3://my-bucket/cli
"""

import lightning as L
from lightning.pytorch.cli import LightningCLI
from model import Model, data


class Data(L.LightningDataModule):
    def train_dataloader(self):
        return data()


LightningCLI(Model, Data, save_config_callback=None)

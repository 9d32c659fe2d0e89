"""ZeRO-3 with sharded checkpoints in S3, and one file of full weights at the end.

    python examples/zero3.py s3://my-bucket/zero3

Run it again, on any number of GPUs, and it resumes.
"""

import argparse

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint
from model import Model, data

from lightning_async_ckpt import AsyncS3CheckpointIO

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("url")
parser.add_argument("--devices", default="auto")
parser.add_argument("--epochs", type=int, default=3)
arguments = parser.parse_args()

io = AsyncS3CheckpointIO(arguments.url)
trainer = L.Trainer(
    strategy="deepspeed_stage_3",
    devices=arguments.devices,
    plugins=[io],
    callbacks=[ModelCheckpoint(save_last=True)],
    max_epochs=arguments.epochs,
    logger=False,
)
trainer.fit(Model(), data(), ckpt_path="last")
io.save_consolidated(trainer, f"{arguments.url}/weights/full.ckpt")

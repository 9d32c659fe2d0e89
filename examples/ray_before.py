"""Lightning and DeepSpeed under Ray Train, with checkpoints in an S3-compatible store.

Give it `my-bucket/runs`, with the store in AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
ray_before.py waits for every upload, unless LIGHTNING_ASYNC_CKPT=1 is set. ray_after.py swaps the callback.
"""

import argparse
import os

import lightning as L
import model
import ray.cloudpickle
import ray.train.lightning
import s3fs
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray.train import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer


def train():
    trainer = L.Trainer(
        strategy=ray.train.lightning.RayDeepSpeedStrategy(stage=3),
        plugins=[ray.train.lightning.RayLightningEnvironment()],
        callbacks=[ray.train.lightning.RayTrainReportCallback()],
        max_epochs=3,
        logger=False,
        enable_checkpointing=False,
    )
    ray.train.lightning.prepare_trainer(trainer).fit(model.Model(), model.data())


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path")
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("--cpu", action="store_true")
arguments = parser.parse_args()

ray.cloudpickle.register_pickle_by_value(model)  # the workers have no copy of that file
store = s3fs.S3FileSystem(
    key=os.environ["AWS_ACCESS_KEY_ID"],
    secret=os.environ["AWS_SECRET_ACCESS_KEY"],
    endpoint_url=os.environ["AWS_ENDPOINT_URL"],
)
result = TorchTrainer(
    train,
    scaling_config=ScalingConfig(num_workers=arguments.workers, use_gpu=not arguments.cpu),
    run_config=RunConfig(
        storage_path=arguments.path,
        storage_filesystem=PyFileSystem(FSSpecHandler(store)),
        checkpoint_config=CheckpointConfig(num_to_keep=2),
        failure_config=FailureConfig(max_failures=1),
    ),
).fit()
print("The last checkpoint is", result.checkpoint.path)

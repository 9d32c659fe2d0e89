"""One start of a job of tests/contract. Ray's adapters run in a TorchTrainer, but not their oracles."""

import os

from common import config, say


def train(given):
    from tests.contract import adapters

    adapters.train(given["adapter"], given["plan"])


if config["adapter"].startswith("ray") and config["plan"].get("url"):
    import ray
    import s3fs
    from pyarrow.fs import FSSpecHandler, PyFileSystem
    from ray.train import RunConfig
    from ray.train.torch import TorchTrainer

    ray.init(os.environ["RAY_ADDRESS"])
    bucket, name = config["plan"]["url"].removeprefix("s3://").split("/")
    storage = PyFileSystem(FSSpecHandler(s3fs.S3FileSystem(**config["s3"])))
    run = RunConfig(name=name, storage_path=bucket, storage_filesystem=storage)
    result = TorchTrainer(train, train_loop_config=config, run_config=run).fit()
    say("registered", [metrics["step"] for _, metrics in result.best_checkpoints])
else:
    train(config)

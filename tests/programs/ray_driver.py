"""Runs one TorchTrainer, or one in each of several Tune trials, on the cluster at RAY_ADDRESS."""

import os
import time
from pathlib import Path

import pyarrow.fs
import ray
import ray.train
import ray.tune
import s3fs
from common import config, say
from ray.train.torch import TorchTrainer


def train(case):
    from tests.integrations.ray import worker  # here, so that Ray's controller need not import Lightning

    worker.train(case)


def storage(config):
    kind, options = config.get("filesystem", "fsspec"), config.get("s3")
    if kind == "fsspec":
        filesystem = pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(s3fs.S3FileSystem(**options)))
    elif kind == "pyarrow":
        filesystem = pyarrow.fs.S3FileSystem(
            access_key=options["key"],
            secret_key=options["secret"],
            endpoint_override=options["endpoint_url"],
            region="us-east-1",
        )
    else:
        filesystem = None
    return {"storage_path": config["path"], "storage_filesystem": filesystem}


class Recorder(ray.train.UserCallback):
    def __init__(self, path):
        self.path = path

    def after_report(self, run_context, metrics, checkpoint):
        with open(self.path, "a") as file:
            file.write(
                f"{'own' if 'own' in metrics[0] else 'checkpoint'} {metrics[0].get('own') or metrics[0]['step']}\n"
            )


def fit(config, name="run"):
    case, workers = config["case"] | {"name": name}, config.get("workers", 2)
    validation = None
    if case.get("options", {}).get("validation"):
        from tests.integrations.ray.worker import validate

        validation = ray.train.ValidationConfig(fn=validate)
    return TorchTrainer(
        train,
        train_loop_config=case,
        scaling_config=ray.train.ScalingConfig(num_workers=workers, placement_strategy="SPREAD"),
        validation_config=validation,
        run_config=ray.train.RunConfig(
            name=name,
            failure_config=ray.train.FailureConfig(config.get("failures", 0)),
            checkpoint_config=ray.train.CheckpointConfig(**config.get("keep", {})),
            callbacks=[Recorder(config["reports"])],
            **storage(config),
        ),
    ).fit()


def trial(parameters):
    """With `stop_on`, it asks Tune to stop it once that file exists."""
    import threading

    config, name = parameters["config"], f"trial{parameters['number']}"
    if parameters["number"] != config["stopped"]:
        fit(config, name)
        return
    threading.Thread(target=fit, args=(config, name), daemon=True).start()
    while not Path(config["stop_on"]).exists():
        time.sleep(0.1)
    ray.tune.report({"stop": 1})


ray.init(os.environ["RAY_ADDRESS"], runtime_env={"env_vars": config["worker_env"]} if "worker_env" in config else None)
if "trials" in config:
    space = {"config": config, "number": ray.tune.grid_search(list(range(config["trials"])))}
    options = ray.tune.RunConfig(storage_path=str(Path("tune").absolute()), stop={"stop": 1}, verbose=0)
    assert (
        not ray.tune.Tuner(ray.tune.with_resources(trial, {"cpu": 0.1}), param_space=space, run_config=options)
        .fit()
        .errors
    )
    say("tuned", True)
    time.sleep(config.get("linger", 0))
else:
    result = fit(config)
    if config.get("load_module"):
        from lightning_async_ckpt.ray import load_module
        from tests.programs.sharded import Model

        say("shape", list(load_module(Model, result).first.weight.shape))
    say("kept", [[checkpoint.path, metrics] for checkpoint, metrics in result.best_checkpoints])

"""Ray Train beside Ray's own upload modes: alone, with Lightning and ZeRO-3, with Ray Data, and under Tune."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path
from statistics import median

from harness import ROOT
from harness.ray_cluster import ray_cluster
from lightning_async_ckpt._util.units import parse_size
from lightning_async_ckpt.cli.bench.runner import summarise

from .common import MB, milliseconds, print_table, store
from .training import LOSS_HEADER, loss_cells

PARTS = {"modes": 11 * MB, "zero": 0, "ingest": 11 * MB, "tune": 11 * MB}  # each with its cap on a connection
MODES = ("control", "SYNC", "ASYNC", "ours")


def fit(function, config, **keywords):
    import pyarrow.fs
    import ray.train
    import s3fs
    from ray.train.torch import TorchTrainer

    from . import ray_workers

    filesystem = pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(s3fs.S3FileSystem(**config["options"])))
    storage = {"storage_path": config["url"].removeprefix("s3://"), "storage_filesystem": filesystem}
    run = ray.train.RunConfig(uuid.uuid4().hex, **storage)
    TorchTrainer(getattr(ray_workers, function), train_loop_config=config, run_config=run, **keywords).fit()
    return json.loads(Path(config["result"]).read_text())


def modes(config, **keywords):
    rows = []
    for mode in config["modes"]:
        with tempfile.TemporaryDirectory() as scratch:
            run = summarise(fit("train", config | {"mode": mode, "result": f"{scratch}/result"}, **keywords))
        rows.append([mode, *loss_cells(run)])
    print_table(["Mode", *LOSS_HEADER], rows)


def zero(config):
    import ray.train

    modes(config | {"zero": True}, scaling_config=ray.train.ScalingConfig(num_workers=2))


def ingest(config):
    import ray.data

    data = ray.data.range_tensor(20_000_000, shape=(64, 64), override_num_blocks=20_000)
    with tempfile.TemporaryDirectory() as scratch:
        turns = fit("ingest", config | {"result": f"{scratch}/result"}, datasets={"train": data})
    rows, totals = [], {name: [*map(sum, zip(*each, strict=True))] for name, each in turns.items()}
    quiet, sent = totals["nothing"][0] / totals["nothing"][1], config["saves"] * config["size"] / MB
    for name, (count, seconds) in totals.items():
        speed = 0 if name == "nothing" else sent / seconds
        rows.append([name, f"{speed:.0f} MB/s", f"{count / seconds:,.0f}", f"{count / seconds / quiet:.0%}"])
    print_table(["Uploading", "Speed", "Rows/s", "Share"], rows)


def tune(config):
    import ray.tune

    def trial(parameters):
        fit("train", parameters | {"result": f"{parameters['scratch']}/{parameters['number']}.json"})

    rows = []
    for trials in (1, 2):
        with tempfile.TemporaryDirectory() as scratch:
            space = config | {"mode": "ours", "scratch": scratch, "trials": trials, "saves": 2 * config["saves"]}
            space["number"] = ray.tune.grid_search(list(range(trials)))
            options = ray.tune.RunConfig(storage_path=scratch, verbose=0)
            without_cpu = ray.tune.with_resources(trial, {"memory": MB})  # each worker needs a whole core
            assert not ray.tune.Tuner(without_cpu, param_space=space, run_config=options).fit().errors
            runs = [json.loads(path.read_text()) for path in Path(scratch).glob("*.json")]
        medians = (median(seconds for run in runs for seconds in run[key]) for key in ("pauses", "copies"))
        rows.append([trials, *map(milliseconds, medians)])
    print_table(["Trials at once", "Median pause", "Bare copy of the weights"], rows)


def drive(part, config):
    import ray

    ray.init(os.environ["RAY_ADDRESS"], log_to_driver=False)
    globals()[part](config)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=parse_size, default="512MiB")
    parser.add_argument("--saves", type=int, default=3)
    parser.add_argument("--step", choices=("waits", "device", "cpu"), default="waits")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    arguments = parser.parse_args()
    call = [
        sys.executable,
        "-c",
        "import json, sys; from benchmarks.ray_train import drive; drive(*json.load(sys.stdin))",
    ]
    with ray_cluster(cpus=2, env={"DS_ACCELERATOR": "cpu"}) as cluster:
        for part in arguments.only:
            with store(per_connection=PARTS[part]) as (url, link):
                given = json.dumps([part, vars(arguments) | {"only": None, "url": url, "options": link.options}])
                subprocess.run(call, input=given, text=True, env=os.environ | cluster, cwd=ROOT, check=True)


if __name__ == "__main__":
    main()

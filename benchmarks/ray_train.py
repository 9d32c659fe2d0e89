"""Ray Train beside Ray's own upload modes, on a link capped at 11 MB/s a connection."""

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
from .training import lost

PARTS = ("modes", "ingest", "tune")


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


def modes(config):
    rows = []
    for mode in config["modes"]:
        with tempfile.TemporaryDirectory() as scratch:
            run = summarise(fit("train", config | {"mode": mode, "result": f"{scratch}/result"}))
        pauses = (milliseconds(run[key]) for key in ("first_pause", "later_pause"))
        rows.append([mode, *pauses, lost(run), f"{run['stored_after']:.1f} s", milliseconds(run["step"])])
    print_table(["Mode", "First pause", "Later pause", "Time lost", "Registered after", "Step"], rows)


def ingest(config):
    import ray.data

    data = ray.data.range_tensor(20_000_000, shape=(64, 64), override_num_blocks=20_000)
    with tempfile.TemporaryDirectory() as scratch:
        rates = fit("ingest", config | {"caps": [None], "result": f"{scratch}/result"}, datasets={"train": data})
    rows = [
        [
            cap,
            f"{r['speed'] / MB:.0f} MB/s",
            f"{r['quiet']:,.0f}",
            f"{r['uploading']:,.0f}",
            f"{r['uploading'] / r['quiet']:.0%}",
        ]
        for cap, r in rates.items()
    ]
    print_table(["`bandwidth`", "Upload", "Rows/s without", "Rows/s during", "Share"], rows)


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


def drive(parts, config):
    import ray

    ray.init(os.environ["RAY_ADDRESS"], log_to_driver=False)
    for part in parts:
        globals()[part](config)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=parse_size, default="512MiB")
    parser.add_argument("--saves", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--modes", nargs="+", choices=("SYNC", "ASYNC", "ours"), default=("SYNC", "ASYNC", "ours"))
    arguments = parser.parse_args()
    with store(per_connection=11 * MB) as (url, link), ray_cluster(cpus=2) as cluster:
        config = {
            "url": url,
            "options": link.options,
            "size": arguments.size,
            "saves": arguments.saves,
            "modes": arguments.modes,
        }
        call = "import json, sys; from benchmarks.ray_train import drive; drive(*json.load(sys.stdin))"
        given = json.dumps([arguments.only, config])
        subprocess.run(
            [sys.executable, "-c", call], input=given, text=True, env=os.environ | cluster, cwd=ROOT, check=True
        )


if __name__ == "__main__":
    main()

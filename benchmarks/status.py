"""How long `status` takes, from the start of its process, for a run with many milestones on a real server."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch

from harness.proxy import Proxy
from lightning_async_ckpt import Checkpointer

from .common import milliseconds, print_table, store


def make_run(url, server, files, attempts):
    """Real attempts, of which the last fails so that `status` must also look for saves that it never told of."""
    for attempt in range(1, attempts + 1):
        state = {"net": torch.nn.Linear(8, 8)}
        with suppress(InterruptedError), Checkpointer(f"{url}/run", state, upload_interval=3600) as run:
            for _ in range(run.restore(), files + attempt):
                run.after_step()
            if attempt == attempts:
                raise InterruptedError
    bucket = url.removeprefix("s3://")
    last = next(
        item["Key"] for item in server.client.list_objects_v2(Bucket=bucket, Prefix="run/continuous-")["Contents"]
    )
    body = server.client.get_object(Bucket=bucket, Key=last)["Body"].read()
    keys = (f"run/continuous-{step}.ckpt" for step in range(1, files + 1))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda key: server.client.put_object(Bucket=bucket, Key=key, Body=body), keys))


def status(url, *options):
    started = time.perf_counter()
    command = [sys.executable, "-m", "lightning_async_ckpt.cli", "status", f"{url}/run", "--json", *options]
    found = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    return time.perf_counter() - started, found


def measure(files, attempts, repeats):
    with store() as (url, server):
        make_run(url, server, files, attempts)
        with Proxy(server) as proxy:
            _, found = status(url, "--endpoint-url", proxy.server.endpoint)
        assert (found["step"], len(found["attempts"])) == (files + attempts, attempts), found
        seconds = [status(url)[0] for _ in range(repeats)]
    return [f"{files:,}", len(proxy.requests), *map(milliseconds, (statistics.median(seconds), max(seconds)))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, nargs="+", default=[10, 10_000])
    parser.add_argument("--attempts", type=int, choices=range(2, 1001), metavar="N", default=5)
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    rows = [measure(files, arguments.attempts, arguments.repeats) for files in arguments.files]
    print_table(["Files", "Requests", "Median", "Slowest"], rows)


if __name__ == "__main__":
    main()

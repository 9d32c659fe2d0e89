"""Fine-tune distilgpt2 with stock Lightning, then with the plugin. Kill that run, resume it, and compare.

Run it from the project's root: `python -m examples.demo [URL]`. Without a URL it starts an S3 server of its own.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import mean, median

import psutil

from harness import LOOPBACK_ONLY
from harness.servers import find_program, s3_server
from lightning_async_ckpt import AsyncS3CheckpointIO

EPOCHS = 4


@contextmanager
def place_for_checkpoints(url):
    if url:
        yield f"{url.rstrip('/')}/demo-{uuid.uuid4().hex[:8]}"
        return
    try:
        find_program("minio")
    except RuntimeError as error:
        print(f"{error} Checkpoints go to a local folder instead, which is much quicker for stock Lightning than S3.")
        with tempfile.TemporaryDirectory() as folder:
            yield folder
        return
    with s3_server() as server:
        os.setpriority(os.PRIO_PROCESS, server.pid, 10)  # a real store would not share the trainer's cores
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(LOOPBACK_ONLY | server.env)
        yield f"s3://{server.make_bucket()}"


def train(url, steps, *flags, kill_at=None):
    """Returns the loss and the time of each step, by number."""
    script = Path(__file__).with_name("finetune.py")
    command = [sys.executable, script, url, f"--epochs={EPOCHS}", f"--steps={steps}", *flags]
    threads = {"OMP_NUM_THREADS": str(max(1, (psutil.cpu_count(logical=False) or 1) - 1))}
    records, output = {}, []
    with subprocess.Popen(
        command, env=threads | os.environ, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout:  # it ends when the uploader, too, has exited
            output.append(line)
            if line.startswith(("Committed", "Restored all")):
                print("  " + line, end="", flush=True)
            with suppress(ValueError, TypeError, KeyError):
                record = json.loads(line)
                records[record["step"]] = record
                if record["step"] % steps == 0:
                    print(f"  step {record['step']}, loss {record['loss']:.3f}", flush=True)
                if record["step"] == kill_at:
                    print(f"  SIGKILL, one step after the checkpoint of step {kill_at - 1} was taken", flush=True)
                    process.kill()
    if process.returncode and kill_at not in records:
        sys.exit("".join(output[-30:]))
    return records


def lost_per_checkpoint(records, steps, usual):
    """How much longer an epoch takes when it starts with a checkpoint. Slowed steps count."""
    epochs = [records[(epoch + 1) * steps]["time"] - records[epoch * steps]["time"] for epoch in range(1, EPOCHS - 1)]
    return mean(epochs) - steps * usual


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", help="a folder in your own store; credentials come from the AWS_* variables")
    parser.add_argument("--steps", type=int, choices=range(2, 1001), metavar="N", default=12, help="in an epoch")
    arguments = parser.parse_args()
    steps = arguments.steps
    with place_for_checkpoints(arguments.url) as url:
        io = AsyncS3CheckpointIO()
        io.saver.check(url)
        try:
            print("Stock Lightning", flush=True)
            stock = train(f"{url}/stock", steps, "--stock")
            print("With AsyncS3CheckpointIO", flush=True)
            killed = train(f"{url}/async", steps, kill_at=(EPOCHS - 1) * steps + 1)
            print("Resumed", flush=True)
            resumed = train(f"{url}/async", steps)
        finally:
            for run in ("stock", "async"):
                io.remove_checkpoint(f"{url}/{run}/last.ckpt")
    is_exact = all(record["loss"] == stock[step]["loss"] for step, record in resumed.items())
    print(f"\nThe run resumed after step {min(resumed) - 1}.")
    print(f"Its losses {'equal' if is_exact else 'differ from'} those of the unbroken run, bit for bit.")
    usual = median(stock[step]["time"] - stock[step - 1]["time"] for step in stock if step > 1 and step % steps != 1)
    print(f"Training time lost per checkpoint, where a step takes {usual:.2f} s:")
    for name, records in (("stock Lightning", stock), ("AsyncS3CheckpointIO", killed)):
        print(f"  {name:20}{lost_per_checkpoint(records, steps, usual):6.1f} s")


if __name__ == "__main__":
    main()

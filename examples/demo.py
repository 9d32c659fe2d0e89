"""Fine-tune distilgpt2 with dropout and shuffling: once unbroken, and once with a SIGTERM in mid-epoch. Then compare.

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

import psutil

from harness import LOOPBACK_ONLY
from harness.servers import find_program, s3_server
from lightning_async_ckpt import Saver

EPOCHS = 3


@contextmanager
def place_for_checkpoints(url):
    if url:
        yield f"{url.rstrip('/')}/demo-{uuid.uuid4().hex[:8]}"
        return
    try:
        find_program("minio")
    except RuntimeError as error:
        print(f"{error} Checkpoints go to a local folder instead.")
        with tempfile.TemporaryDirectory() as folder:
            yield folder
        return
    with s3_server() as server:
        os.setpriority(os.PRIO_PROCESS, server.pid, 10)  # a real store would not share the trainer's cores
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(LOOPBACK_ONLY | server.env)
        yield f"s3://{server.make_bucket()}"


def train(url, steps, *flags, notice_after=None):
    """Returns the loss of each step, by number."""
    script = Path(__file__).with_name("finetune.py")
    command = [sys.executable, script, url, f"--epochs={EPOCHS}", f"--steps={steps}", *flags]
    threads = {"OMP_NUM_THREADS": str(max(1, (psutil.cpu_count(logical=False) or 1) - 1))}
    losses, output = {}, []
    with subprocess.Popen(
        command, env=threads | os.environ, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout:
            output.append(line)
            if line.startswith(("Committed", "Resuming from", "Stopping on")):
                print("  " + line, end="", flush=True)
            with suppress(ValueError, TypeError, KeyError):
                record = json.loads(line)
                losses[record["step"]] = record["loss"]
                if record["step"] % steps == 0:
                    print(f"  step {record['step']}, loss {record['loss']:.3f}", flush=True)
                if record["step"] == notice_after:
                    print(f"  SIGTERM, after step {notice_after}", flush=True)
                    process.terminate()
    if process.returncode != (143 if notice_after else 0):
        sys.exit("".join(output[-30:]))
    return losses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", help="a folder in your own store; credentials come from the AWS_* variables")
    parser.add_argument("--steps", type=int, choices=range(2, 1001), metavar="N", default=12, help="in an epoch")
    arguments = parser.parse_args()
    steps = arguments.steps
    with place_for_checkpoints(arguments.url) as place, Saver() as saver:
        saver.check(url := f"{place}/run")
        try:
            print("Unbroken, with stock Lightning", flush=True)
            unbroken = train(url, steps, "--stock")
            print("With ContinuousCheckpoint", flush=True)
            stopped = train(url, steps, notice_after=steps + steps // 2)
            print("The same command again", flush=True)
            resumed = train(url, steps)
        finally:
            saver.remove(url)
    once = [*stopped, *resumed] == list(unbroken)
    print(f"\nThe run resumed after step {max(stopped)}. {'Every' if once else 'Not every'} step ran exactly once.")
    verdict = "equal" if stopped | resumed == unbroken else "differ from"
    print(f"Its losses {verdict} those of the unbroken run, bit for bit.")


if __name__ == "__main__":
    main()

"""Fine-tune distilgpt2 under torchrun, once unbroken and once with a SIGTERM in mid-epoch. Then compare the weights.

The job has two ranks, loader workers, dropout and shuffling. It uses the GPU if there is one.
Run it from the project's root: `python -m examples.demo [URL]`. Without a URL it starts an S3 server of its own.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import psutil

from harness import LOOPBACK_ONLY, free_port
from harness.servers import find_program, s3_server
from lightning_async_ckpt import Saver

EPOCHS, RANKS = 3, 2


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


def train(command, steps, notice_after=None):
    """Returns the loss of each step, by number, and the digest of the weights at the end."""
    defaults = {
        "OMP_NUM_THREADS": str(max(1, ((psutil.cpu_count(logical=False) or 1) - 1) // RANKS)),
        "TOKENIZERS_PARALLELISM": "false",  # or it warns in each loader worker
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "600",  # torchrun would kill the ranks after 30 s, too soon for a slow link
    }
    losses, weights, output = {}, None, []
    with subprocess.Popen(
        command, env=defaults | os.environ, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as torchrun:
        for line in torchrun.stdout:
            output.append(line)
            if line.startswith(("Committed", "Resuming from", "Stopping on")):
                print("  " + line, end="", flush=True)
            elif line.startswith('{"weights"'):
                weights, device = json.loads(line).values()
                print(f"  weights {weights[:16]}, trained on {device}", flush=True)
            elif line.startswith('{"step"'):
                step, losses[step] = json.loads(line).values()
                if step % steps == 0:
                    print(f"  step {step}, loss {losses[step]:.3f}", flush=True)
                if step == notice_after:
                    print(f"  SIGTERM to torchrun, after step {step}", flush=True)
                    torchrun.terminate()
    # After a signal, torchrun's status says nothing about its ranks.
    if not ("Stopping on a notice" in "".join(output) if notice_after else torchrun.returncode == 0):
        sys.exit("".join(output[-80:]))
    return losses, weights


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", help="a folder in your own store; credentials come from the AWS_* variables")
    parser.add_argument("--steps", type=int, choices=range(2, 1001), metavar="N", default=12, help="in an epoch")
    arguments = parser.parse_args()
    steps = arguments.steps
    with place_for_checkpoints(arguments.url) as place, Saver() as saver:
        saver.check(url := f"{place}/run")
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
        script = [Path(__file__).with_name("finetune.py"), url, f"--epochs={EPOCHS}", f"--steps={steps}"]
        command = [*torchrun, f"--master-port={free_port()}", *script]
        try:
            print(f"Unbroken, with stock Lightning, under torchrun on {RANKS} ranks", flush=True)
            unbroken, expected = train([*command, "--stock"], steps)
            print("With ContinuousCheckpoint", flush=True)
            stopped, _ = train(command, steps, notice_after=steps + steps // 2 - 1)
            print("The same command again", flush=True)
            resumed, weights = train(command, steps)
            asked = [sys.executable, "-m", "lightning_async_ckpt.cli", "status", url]
            status = subprocess.run(asked, stdout=subprocess.PIPE, text=True)
        finally:
            saver.remove(url)
    once, is_same = [*stopped, *resumed] == list(unbroken), (stopped | resumed, weights) == (unbroken, expected)
    print(f"\nThe run resumed after step {max(stopped)}. {'Every' if once else 'Not every'} step ran exactly once.")
    print(f"Its weights and losses {'equal' if is_same else 'differ from'} those of the unbroken run, bit for bit.")
    print(f"\n$ lightning-async-ckpt status {url}\n{status.stdout}", end="")
    return int(not (once and is_same and status.returncode == 0))


if __name__ == "__main__":
    sys.exit(main())

"""Checks the CUDA path, each part in a process of its own, and prints one table."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch

from harness import LOOPBACK_ONLY, ROOT, warm
from lightning_async_ckpt.cli.output import table

# The seconds that each may take on a GPU, under eight minutes in all.
PARTS = {"tests": 80, "lightning": 50, "deepspeed": 80, "capture": 25, "item": 25, "memory": 30, "benchmark": 170}
_SLOWER_WHEN_SIMULATED = 5


def run(name, seconds):
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder, open(Path(folder, "log"), "w+") as log:
        command = [sys.executable, "-m", f"{__package__}.parts", name, folder]
        options = {"cwd": ROOT, "env": os.environ | LOOPBACK_ONLY, "start_new_session": True}
        process = subprocess.Popen(command, stdout=log, stderr=log, **options)
        with suppress(subprocess.TimeoutExpired):
            process.wait(seconds)
        has_ended = process.poll() is not None
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        result = Path(folder, "result")
        if process.wait() == 0 and result.exists():
            return result.read_text().split(":", 1)
        log.seek(0)
        output = log.read().strip()
        print(f"--- {name}\n{output[-4000:]}", file=sys.stderr)
        return "FAILED", output.rpartition("\n")[2][:200] if has_ended else f"not done within {seconds} s"


def main():
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    names, is_real, rows = parser.parse_args().only, torch.cuda.is_available(), []
    if is_real:
        print(f"{torch.cuda.get_device_name(0)}, torch {torch.__version__}", flush=True)
    else:
        print("There is no GPU, so this runs on the simulated device. It says nothing about a GPU's speed.", flush=True)
    for name in names:
        started = time.monotonic()
        with warm.python(None if is_real else warm.TRAINING):  # a fork may not use CUDA
            verdict, detail = run(name, PARTS[name] * (1 if is_real else _SLOWER_WHEN_SIMULATED))
        first, *more = detail.splitlines() or [""]
        rows += [(name, verdict, f"{time.monotonic() - started:.0f} s", first), *(("", "", "", line) for line in more)]
    print(table([("PART", "RESULT", "TOOK", "DETAIL"), *rows]))
    return int(any(row[1] == "FAILED" for row in rows))


if __name__ == "__main__":
    sys.exit(main())

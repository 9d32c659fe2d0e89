"""One start of `script.py` by a real launcher."""

import json
import re
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from threading import Lock

from harness import free_port, scheduler
from tests.faults.jobs import EPOCHS
from tests.support import eventually

PATIENCE = 180  # seconds: cold starts on a busy machine
_SCRIPT, _BIN = Path(__file__).with_name("script.py"), Path(sys.executable).parent
_STORED = re.compile(r"run/continuous-(\d+)(-v\d+)?\.ckpt(/latest|/\.metadata)?")
_computing = Lock()


@dataclass(frozen=True)
class Setup:
    launcher: str
    job: str  # one of `jobs.JOBS`
    workers: int = 1
    persistent: bool = False
    start_method: str = "fork"  # of the workers
    cold: bool = False
    ranks: int = 2
    epochs: int = EPOCHS
    upload_interval: float = 0

    def __str__(self):
        workers = f"{self.workers} {'persistent ' * self.persistent}{self.start_method} workers"
        return f"{self.launcher}, {self.job}, {workers}{', cold' * self.cold}"

    @property
    def batches_per_step(self):
        return 1 if self.job == "fabric" else 2

    def command(self, url):
        port = free_port()
        launcher = {
            "torchrun": [_BIN / "torchrun", f"--nproc-per-node={self.ranks}", f"--master-port={port}"],
            "deepspeed": [_BIN / "deepspeed", f"--num_gpus={self.ranks}", f"--master_port={port}"],
            "fabric run": [
                *(_BIN / "fabric", "run", "--accelerator=cpu", "--strategy=ddp"),
                *(f"--devices={self.ranks}", f"--main-port={port}"),
            ],
        }.get(self.launcher, [])
        workers = {
            "num_workers": self.workers,
            "persistent_workers": self.persistent,
            "multiprocessing_context": self.start_method,
        }
        name = "ddp_spawn" if self.launcher == "ddp_spawn" else self.job
        return [*launcher, _SCRIPT, json.dumps([name, url, self.ranks, workers, self.epochs, self.upload_interval])]


class Attempt(scheduler.Job):
    """`faults` are the arguments of `script.Faults`."""

    def __init__(self, setup, url, folder, env, **faults):
        self.setup, self.folder = setup, folder
        folder.mkdir()
        (folder / "journal").touch()
        (folder / "faults.json").write_text(json.dumps(faults))
        env = env | {"FAULTS": str(folder), "DS_ACCELERATOR": "cpu", "TMPDIR": str(folder)}
        super().__init__(setup.command(url), folder.parent, env, folder / "output", cold=setup.cold)

    def notes(self, key, rank=0):
        found = map(json.loads, (self.folder / "journal").read_text().split("\n")[:-1])
        return [entry for entry in found if key in entry and rank in (None, entry["rank"])]

    def batches(self, rank=0):
        return [entry["batch"] for entry in self.notes("batch", rank)]

    def weights(self):
        return [entry["weights"] for rank in range(self.setup.ranks) for entry in self.notes("weights", rank)]

    def rank_pid(self, rank):
        return self.notes("started", rank)[0]["pid"]

    def committed(self):
        """The steps that its log has called committed."""
        return [int(step) for step in re.findall(r"Committed \S+/continuous-(\d+)", self.output())]

    def until(self, condition, what):
        with suppress(AssertionError):
            eventually(lambda: condition() or self.status is not None, PATIENCE)
        assert condition(), f"the job {'hangs' if self.status is None else f'ended with {self.status}'} before {what}"

    def await_pause(self, count):
        self.until(lambda: all(len(self.batches(rank)) >= count for rank in range(self.setup.ranks)), f"batch {count}")

    def release(self, count):
        (self.folder / f"go-{count}").touch()

    def wait(self):
        """Until the command and its ranks have ended. Uploaders and loader workers may still be there."""
        self.until(lambda: self.status is not None, "its end")
        ranks = {entry["pid"] for entry in self.notes("started", None)}
        eventually(lambda: self.is_over() or not ranks & {process.pid for process in self.processes()}, PATIENCE)
        return self.status

    def last_words(self, count=3000):
        return re.sub(r"(?m)^(nanobind| - leaked| - \.\.\. skipped).*\n", "", self.output())[
            -count:
        ]  # triton's, at exit


def stored_steps(s3):
    """Of the committed checkpoints in the bucket's folder `run`."""
    return [int(match[1]) for key in s3.keys() if (match := _STORED.fullmatch(key))]


def unbroken_weights(setup):
    """Of the same job without the package. Persistent workers change the draws from the global generator."""
    with _computing:
        return _unbroken_weights(
            Setup("torchrun", setup.job, 1, setup.persistent, ranks=setup.ranks, epochs=setup.epochs)
        )


@cache
def _unbroken_weights(setup):
    with tempfile.TemporaryDirectory() as folder, Attempt(setup, None, Path(folder, "unbroken"), {}) as job:
        assert job.wait() == 0 and len(job.weights()) == setup.ranks, job.output()[-4000:]
        return job.weights()

"""Start `script.py` by a real launcher, and see what a notice has left."""

import json
import re
import sys
from pathlib import Path

from harness import free_port, scheduler
from lightning_async_ckpt.cli.main import main
from tests.support import eventually

SCRIPT, BIN = Path(__file__).with_name("script.py"), Path(sys.executable).parent
PATIENCE = 240  # seconds, for a busy machine


def _launcher(name):
    port = free_port()
    return {
        "python": [],
        "torchrun": [BIN / "torchrun", "--nproc-per-node=2", f"--master-port={port}"],
        "deepspeed": [BIN / "deepspeed", "--num_gpus=2", f"--master_port={port}"],
        "fabric run": [BIN / "fabric", "run", "--accelerator=cpu", "--devices=2", f"--main-port={port}"],
    }[name]


class Training(scheduler.Job):
    """It returns from `with` once every rank is held in a step."""

    def __init__(self, launcher="python", env=None, cold=False, **case):
        self.folder, self.ranks = Path.cwd(), case.get("ranks", 1)
        (self.folder / "journal").write_text("")
        env = {"CASE": json.dumps(case), "DS_ACCELERATOR": "cpu"} | (env or {})
        command = [*_launcher(launcher), SCRIPT]
        super().__init__(command, self.folder, env, self.folder / "output", cold=cold)

    def __enter__(self):
        try:
            self.until(lambda: len(self.notes("held")) == self.ranks)
        except BaseException:
            self.__exit__()
            raise
        return self

    def notes(self, key, rank=None):
        return notes(self.folder, key, rank)

    def rank_pid(self, rank):
        return self.notes("held", rank)[0]["pid"]

    def until(self, condition):
        eventually(lambda: condition() or self.is_over(), PATIENCE)
        assert condition(), self.output()[-4000:]

    def until_logged(self, text):
        self.until(lambda: text in self.output())

    def finish(self, seconds=PATIENCE):
        """Let the held step go on, and wait until no process of the job is left."""
        (self.folder / "go").touch()
        return self.wait(seconds)

    def wait(self, seconds=PATIENCE):
        eventually(self.is_over, seconds)
        return self.status


def notes(folder, key, rank=None):
    found = map(json.loads, (folder / "journal").read_text().split("\n")[:-1])
    return [entry for entry in found if key in entry and rank in (None, entry["rank"])]


def assert_last_step_is_committed(folder):
    last, output = notes(folder, "step")[-1]["step"], (folder / "output").read_text()
    stored = [path for path in (folder / "run").iterdir() if re.search(rf"-{last}\b.*\.ckpt$", path.name)]
    assert stored and re.search(rf"Stopping on a notice\..*\b{last}\b", output), output[-4000:]
    assert main(["verify", str(stored[0])]) == 0

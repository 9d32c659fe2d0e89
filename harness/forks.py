"""Real ranks that start in a moment, as forks of a process that has made the slow imports (see `warm`)."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from . import free_port, warm

processes = multiprocessing.get_context("spawn")


class Fork(processes.Process):
    """Safe among threads. `start` polls every fork, and of two threads that poll one at once, one reads no status."""

    _polling = threading.Lock()

    def start(self):
        with self._polling, warm.python(warm.chosen()):
            super().start()

    @property
    def exitcode(self):
        with self._polling:
            return super().exitcode

    def is_alive(self):
        return self.exitcode is None

    def join(self, timeout=600):
        deadline = time.monotonic() + timeout
        while self.is_alive() and time.monotonic() < deadline:
            time.sleep(0.01)


def note(**fields):
    """From a rank, for `Ranks.notes`."""
    with open("journal", "a") as file:
        file.write(json.dumps({"rank": int(os.environ["RANK"]), "time": time.time()} | fields) + "\n")


def _main(target, arguments, folder, env):
    os.chdir(folder)
    os.environ.update(env)
    output = os.open("output", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(output, 1), os.dup2(output, 2)
    target(*arguments)


class Script(subprocess.Popen):
    """`python <argv>` in a session of its own."""

    def __init__(self, argv, folder, env, log):
        with open(Path(folder, log), "a") as output, warm.python(warm.chosen()):
            command = [sys.executable, "-u", *argv]
            super().__init__(command, cwd=folder, env=env, stdout=output, stderr=output, start_new_session=True)


class Ranks:
    def __init__(self, count, folder, env, target, *arguments):
        self.folder, shared = (
            Path(folder),
            {"WORLD_SIZE": str(count), "MASTER_PORT": str(free_port()), "GROUP_RANK": "0"},
        )
        self._journal = self.folder / "journal"
        self._journal.write_text("")
        places = (env | shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(count))
        self.processes = [Fork(target=_main, args=(target, arguments, folder, place)) for place in places]
        for process in self.processes:
            process.start()

    def notes(self, key, rank=None):
        found = map(json.loads, self._journal.read_text().split("\n")[:-1])
        return [entry for entry in found if key in entry and rank in (None, entry["rank"])]

    def output(self):
        return (self.folder / "output").read_text()

    def is_running(self):
        return all(process.is_alive() for process in self.processes)

    def signal(self, number, ranks=None):
        for rank, process in enumerate(self.processes):
            if process.is_alive() and (ranks is None or rank in ranks):
                with suppress(ProcessLookupError):
                    os.kill(process.pid, number)

    def wait(self, seconds=180):
        deadline = time.monotonic() + seconds
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        assert not any(process.is_alive() for process in self.processes), f"a rank hangs\n{self.output()[-4000:]}"
        return [process.exitcode for process in self.processes]


@contextmanager
def ranks(*arguments):
    started = Ranks(*arguments)
    try:
        yield started
    finally:
        started.signal(signal.SIGKILL)
        started.wait()

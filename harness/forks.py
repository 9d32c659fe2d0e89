"""Real ranks that start in a moment, as forks of a process that has made the slow imports."""

import atexit
import json
import multiprocessing.connection
import os
import runpy
import signal
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from . import free_port

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["harness.preload"])


class Fork(processes.Process):
    """Safe among threads. `start` polls every fork, and of two threads that poll one at once, one reads status 255."""

    _polling = threading.Lock()

    def start(self):
        with self._polling:
            super().start()

    @property
    def exitcode(self):
        with self._polling:
            return super().exitcode

    def is_alive(self):
        return self.exitcode is None

    def join(self, timeout=None):
        multiprocessing.connection.wait([self.sentinel], timeout)


def note(**fields):
    """From a rank, for `Ranks.notes`."""
    with open("journal", "a") as file:
        file.write(json.dumps({"rank": int(os.environ["RANK"]), "time": time.time()} | fields) + "\n")


def _main(target, arguments, folder, env, log="output"):
    os.setsid()
    os.chdir(folder)
    os.environ.update(env)
    output = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(output, 1), os.dup2(output, 2)
    target(*arguments)


def _run_script(*argv):
    sys.argv[:], sys.path[:0] = argv, [os.path.dirname(argv[0])]
    sys.stdout.reconfigure(line_buffering=True)
    runpy.run_path(argv[0], run_name="__main__")
    atexit._run_exitfuncs()  # a fork leaves without them


class Script(Fork):
    """A Python script in a fork, with the methods of `Popen` that wait for it."""

    def __init__(self, argv, folder, env, log):
        super().__init__(target=_main, args=(_run_script, argv, folder, env, log))
        self.start()

    def poll(self):
        return self.exitcode

    def wait(self, seconds=None):
        self.join(seconds)
        assert self.exitcode is not None, "a rank hangs"
        return self.exitcode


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

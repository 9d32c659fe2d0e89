"""Runs a command as a cluster's scheduler does: it knows every process of the job, orphans too. Linux only."""

import ctypes
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil

from harness import ROOT, warm

_PR_SET_CHILD_SUBREAPER = 36


class Job:
    """`python <arguments>` in a session of its own. Its Pythons are `warm`, unless it is `cold`."""

    def __init__(self, arguments, folder, env, log, *, cold=False):
        self.log, self.status, self.cpu_seconds = log, None, None
        ours, theirs = socket.socketpair()
        command = [sys.executable, "-m", __name__, str(theirs.fileno()), *map(str, arguments)]
        options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(ROOT)} | env, "pass_fds": [theirs.fileno()]}
        with theirs, open(log, "a") as output, warm.python(None if cold else warm.chosen()):
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self._supervisor = psutil.Popen(command, start_new_session=True, **streams, **options)
        with ours:
            reports = ours.makefile()
        self.pid = json.loads(reports.readline())
        threading.Thread(target=self._listen, args=(reports,), daemon=True).start()

    def _listen(self, reports):
        with reports:
            self.status = json.loads(reports.readline())
            self.cpu_seconds = json.loads(reports.readline())
        self._supervisor.wait()

    def __enter__(self):
        return self

    def __exit__(self, *details):
        deadline = time.monotonic() + 30
        while not self.is_over() and time.monotonic() < deadline:
            self.signal(signal.SIGKILL)
            time.sleep(0.02)

    def is_over(self):
        """Whether no process is left. `status` is set earlier, when the command itself ends."""
        return self.cpu_seconds is not None

    def output(self):
        return self.log.read_text(errors="replace")

    def processes(self):
        with suppress(psutil.NoSuchProcess):
            return self._supervisor.children(recursive=True)
        return []

    def signal(self, number, pids=None):
        """To those of the job's processes, or to all."""
        for process in self.processes():
            if pids is None or process.pid in pids:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)

    def signal_group(self, number):
        """To the command's process group, as a terminal does."""
        assert self.status is None, "the job has ended already"
        os.killpg(self.pid, number)


def _end_job_with_its_owner(reports):
    """A test that is killed must leave nothing running."""
    with suppress(OSError):
        os.read(reports, 1)
    while True:
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(0.1)


def _supervise(reports, arguments):
    def report(value):
        with suppress(OSError):
            os.write(reports, json.dumps(value).encode() + b"\n")

    assert ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    first = subprocess.Popen([sys.executable, *arguments], start_new_session=True)
    warm.dismiss_spare()
    report(first.pid)
    threading.Thread(target=_end_job_with_its_owner, args=(reports,), daemon=True).start()
    with suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            if pid == first.pid:
                report(os.waitstatus_to_exitcode(status))
    report(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]))
    os._exit(0)


if __name__ == "__main__":
    _supervise(int(sys.argv[1]), sys.argv[2:])

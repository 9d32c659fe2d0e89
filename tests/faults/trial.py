"""Run one job, hurt it, and check what is left."""

import json
import os
import signal
import tempfile
import threading
import time
import zlib
from contextlib import suppress
from pathlib import Path

import psutil

from harness.forks import Fork, processes
from harness.proxy import CORRUPT_BODY, LOSE_REPLY, RESET, Proxy, Reply
from lightning_async_ckpt import new_run_id
from lightning_async_ckpt.commit import garbage
from tests.faults import helpers, sigterm, trainers
from tests.faults.plan import FAULT_STEP, HELPERS, KILLS, LASTING, REAL_JOBS, SIGNALS, STEPS, STOPS
from tests.support import Bucket, eventually, uploaders_of

_READ_TIMEOUT = 3
_REPLIES = {
    "500": Reply(500, "InternalError"),
    "503": Reply(503, "SlowDown"),
    "reset": RESET,
    "stall": RESET,
    "lost reply": LOSE_REPLY,
    "error in 200": Reply(200, "InternalError"),
    "corrupt part": CORRUPT_BODY,
    "expired credentials": Reply(400, "ExpiredToken"),
    "access denied": Reply(403, "AccessDenied"),
    "store full": Reply(507, "XMinioStorageFull"),
    "endless 500": Reply(500, "InternalError"),
}


def _signal(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


class Trial:
    def __init__(self, plan, s3, folder):
        self.plan, self.s3, self.folder = plan, s3, folder
        self.processes, self.hits, self._lock, self._outage_ends = [], 0, threading.Lock(), 0.0

    def run(self):
        plan, jobs = self.plan, 2 if self.plan.fault == "two jobs" else 1
        ready = processes.Barrier(jobs * plan.ranks + 1)
        options = self.s3.options | (
            {"config_kwargs": {"read_timeout": _READ_TIMEOUT}} if plan.fault == "stall" else {}
        )
        if plan.stage == "check":
            self.s3.proxy.rule = self._rule
        for run_id in [new_run_id() for _ in range(jobs)]:
            for rank in range(plan.ranks):
                arguments = (plan, self.s3.url, options, self.folder, ready, run_id, rank)
                self.processes.append(Fork(target=trainers.main, args=arguments))
                self.processes[-1].start()
        ready.wait(120), ready.wait(120)
        self.s3.proxy.rule = self._rule
        ready.wait(120)
        for process in self.processes:
            process.join(400)
            assert process.exitcode is not None, "a trainer hangs"
        # The arena has no name, so it is gone with the last of these processes.
        eventually(lambda: not self.uploaders(), 120)
        # A dead process's last request may still be on its way to the store.
        eventually(lambda: not self.s3.proxy.open_connections, 120)
        self.s3.proxy.rule = lambda request: None

    def uploaders(self):
        found = []
        for process in psutil.process_iter(["cmdline"]):
            with suppress(psutil.Error):
                is_uploader = "lightning_async_ckpt.uploader" in (process.info["cmdline"] or ())
                if is_uploader and process.environ().get("FAULT_TRIAL") == self.folder:
                    found.append(process.pid)
        return found

    def _rule(self, request):
        plan = self.plan
        with self._lock:
            if time.monotonic() < self._outage_ends:
                return RESET
            limit = float("inf") if plan.fault in LASTING else plan.times if plan.fault in _REPLIES else 1
            if plan.fault == "two jobs" or self.hits >= limit or not plan.is_stage(request):
                return None
            self.hits += 1
            if plan.fault == "outage":
                self._outage_ends = time.monotonic() + plan.outage
                return RESET
        if plan.fault in STOPS:
            self._stop()
            return None
        if plan.fault in KILLS + SIGNALS:
            self._strike()
            return None if plan.served else RESET
        if plan.fault == "stall":
            time.sleep(2 * _READ_TIMEOUT)
        return _REPLIES[plan.fault]

    def _stop(self):
        """An uploader alone stays stopped. A whole job goes on after a while, as one that a scheduler has suspended."""
        if self.plan.fault == "stop uploader":
            _signal(uploaders_of(self.processes[self.plan.victim].pid), signal.SIGSTOP)
            return
        pids = [process.pid for process in self.processes] + self.uploaders()
        _signal(pids, signal.SIGSTOP)
        time.sleep(min(self.plan.outage, 45))
        _signal(pids, signal.SIGCONT)

    def _strike(self):
        fault = self.plan.fault
        for process in self.processes if fault == "kill all" else [self.processes[self.plan.victim]]:
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                uploaders = [] if fault == "kill trainer" else uploaders_of(process.pid)
                number = getattr(signal, fault, signal.SIGKILL)
                if fault != "kill uploader":
                    os.killpg(process.pid, number)
                for pid in uploaders:
                    os.kill(pid, number)

    def journal(self, key):
        lines = Path(self.folder, "journal").read_text().splitlines()
        return [entry for entry in map(json.loads, lines) if key in entry]

    def stored(self):
        """The step at every path, read with stock tools. Fails unless each is one whole save, bit for bit."""
        saved = {entry["fingerprint"]: (entry["job"], entry["step"], entry["rank"]) for entry in self.journal("step")}
        steps = {}
        for key in self.s3.keys():
            name = key.partition("/")[0]
            if key == f"{name}/latest":
                folder = f"{name}/{self.s3.read(key).decode()}"
                listed = json.loads(self.s3.read(f"{folder}/async_ckpt_manifest.json"))["files"]
                assert all(zlib.crc32(self.s3.read(f"{folder}/{file}")) == listed[file]["crc32"] for file in listed)
                files = [f"{folder}/rank{rank}.pt" for rank in range(self.plan.ranks)]
            elif key.endswith(".ckpt"):
                files = [key]
            else:
                continue
            origins = [saved[trainers.fingerprint(self.s3.load(file))] for file in files]
            job, steps[name], _ = origins[0]
            assert origins == [(job, steps[name], rank) for rank in range(len(files))], f"{name} is mixed"
            assert name in ("last.ckpt", f"step={steps[name]}.ckpt")
        return steps

    def check(self):
        plan, steps = self.plan, self.stored()
        assert self.hits or self.journal("struck") or plan.fault == "two jobs", "the fault never struck"
        newest = max(step for name, step in steps.items() if name != "last.ckpt")
        reported = [(entry["heard"], entry["at"]) for entry in self.journal("heard")]
        names = [entry["committed"] for entry in self.journal("committed")]
        reported += [(name, int(name[5:-5])) for name in names if name.startswith("step=")]
        reported.append(("last.ckpt", names.count("last.ckpt")))
        for name, step in reported:
            if name != "last.ckpt":
                assert name in steps or newest > step, f"{name} was reported, and is gone without a successor"
            elif plan.fault != "two jobs":
                assert steps[name] >= step, "last.ckpt is older than was reported"

        final = STEPS if plan.ranks == 1 else FAULT_STEP
        complete = steps["last.ckpt"] == newest == final
        assert complete or not self.journal("finished"), "a save is missing, and a trainer heard nothing of it"
        if not plan.ends_the_job:
            assert [process.exitcode for process in self.processes] == [0] * len(self.processes) and len(steps) <= 3
        elif plan.fault in LASTING:
            cause = _REPLIES[plan.fault].code
            assert [cause in entry["raised"] for entry in self.journal("raised")] == [True] * plan.ranks
        elif plan.fault in SIGNALS:
            assert min(steps["last.ckpt"], newest) >= self.journal("handed")[-1]["handed"], "a pending save was lost"

        store = self.s3.saver().store(self.s3.url)
        garbage.delete(store, garbage.find(store, self.s3.url, 0, time.time() + 86400))
        assert self.stored() == steps, "gc damaged a checkpoint"
        missed = self.s3.uploads() + [key for key in self.s3.keys() if ".async_ckpt" in key]
        assert not missed, f"gc missed {missed}"
        return "completed" if complete else "stopped"


def run_trial(plan, server):
    """Returns whether the job's last save landed. Raises AssertionError, with the job's output."""
    if plan.fault in REAL_JOBS:
        return sigterm.run_trial(plan, server)
    if plan.fault in HELPERS:
        return helpers.run_trial(plan, server)
    with tempfile.TemporaryDirectory() as folder, Proxy(server) as proxy, Bucket(server, proxy) as s3:
        trial = Trial(plan, s3, folder)
        try:
            trial.run()
            return trial.check()
        except Exception as error:
            output = Path(folder, "output").read_text()[-3000:]
            raise AssertionError(f"{plan}\n{error!r}\n{s3.keys()}\n{output}") from error
        finally:
            _signal(
                [process.pid for process in trial.processes if process.is_alive()] + trial.uploaders(), signal.SIGKILL
            )

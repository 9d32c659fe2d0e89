"""The campaigns rest on this: a warm Python is to its parent what a cold one is."""

import json
import signal

import pytest

from harness.scheduler import Job
from tests.support import eventually

pytestmark = pytest.mark.slow

PARENT = """
import json, os, signal, subprocess, sys
signal.signal(signal.SIGHUP, signal.SIG_IGN)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
child = subprocess.Popen(
    [sys.executable, "-u", "-c", sys.argv[1]], env={"ONLY": "this"}, stdout=subprocess.PIPE, start_new_session=True
)
seen = json.loads(child.stdout.readline())
os.killpg(child.pid, signal.SIGTERM)
seen["parent"] = seen["parent"] == os.getpid()
print(json.dumps(seen | {"rest": len(child.stdout.read()), "end": child.wait()}))
sys.exit(3)
"""
CHILD = """
import json, os, signal, sys, time
print(json.dumps({
    "warm": "torch" in sys.modules, "parent": os.getppid(), "leads": os.getsid(0) == os.getpid(),
    "env": [os.environ["ONLY"], "PYTHONPATH" in os.environ], "ignored": signal.getsignal(signal.SIGHUP),
    "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
}))
time.sleep(60)
"""


def test_a_warm_child_has_the_parent_session_signals_and_status_of_a_cold_one(tmp_path):
    def seen(name, cold):
        with Job(["-c", PARENT, CHILD], tmp_path, {}, tmp_path / name, cold=cold) as job:
            eventually(job.is_over)
        assert job.status == 3, job.output()
        return json.loads(job.output())

    cold = seen("cold", True)
    assert cold["parent"] and cold["end"] == -signal.SIGTERM and not cold["warm"]
    assert seen("warm", False) == cold | {"warm": True}

"""A Ray cluster of one or more nodes on this machine, each with a temporary directory of its own."""

import json
import os
import secrets
import select
import socketserver
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import psutil
from packaging.version import Version

from . import LOOPBACK_ONLY, ROOT, forks, free_port, warm

# Joining a cluster needs this variable on. What the node then starts has it off, and so stays on loopback.
# Nodes start at 127.0.0.2, because Ray would swap 127.0.0.1 for the machine's outside address.
_RAY_START = """
import os
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
from ray.scripts.scripts import main
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
if "WARM_WORKERS" in os.environ:
    from harness import ray_worker
    from ray._private import ray_constants
    ray_constants.SETUP_WORKER_FILENAME = ray_worker.__file__
main()
"""
_PRELOADED = ("ray.train.torch", "ray.train.lightning", "ray.tune", "ray.data", "pyarrow.fs")
_RETRIES = 3
SERVERS = {}  # of warm Pythons that have imported Ray with a cluster's variables, by its RAY_ADDRESS


@contextmanager
def ray_cluster(nodes=1, cpus=4, env=None, warm_workers=False):
    """Yields the variables that lead a driver to the cluster."""
    with ExitStack() as stack:
        name = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True))
        home, port = Path(name), free_port()
        # Without this file Ray asks the cloud metadata services where it runs, even with usage statistics off.
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        access = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        variables = LOOPBACK_ONLY | access | {"RAY_ADDRESS": f"127.0.0.2:{port}", "HOME": name}
        env = access | (env or {})
        if warm_workers and Version(version("ray")) >= Version("2.61"):  # 2.55 reads the job's id as it is imported
            server = SERVERS[variables["RAY_ADDRESS"]] = warm.Server(
                *_PRELOADED, parent=warm.TRAINING, env=variables | env
            )
            stack.callback(server.close)
            env["WARM_WORKERS"] = stack.enter_context(_workers_from(server, home))
        for index in range(nodes):
            stack.callback(_kill, _start_node(home, index, port, cpus, env))
        yield variables


def _kill(process):
    if process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
    process.wait()


@contextmanager
def _workers_from(server, home):
    """Yields the socket at which `ray_worker` asks for one. A worker gives Ray its own id, so Ray can kill it."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            arguments, env, folder = json.loads(self.rfile.readline())
            with warm.python(server):
                worker = forks.Script(arguments, folder, env, home / "workers.log")
            while worker.poll() is None and not select.select([self.connection], [], [], 0.2)[0]:
                pass  # until the worker or its stand-in ends
            _kill(worker)

    with socketserver.ThreadingUnixStreamServer(str(home / "workers"), Handler) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        try:
            yield listener.server_address
        finally:
            listener.shutdown()


def _start_node(*arguments):
    """Ray gives a node's parts a fixed 15 to 30 s to come up, which a busy machine may miss."""
    for _ in range(_RETRIES):
        with suppress(RuntimeError):
            return _start_node_once(*arguments)
    return _start_node_once(*arguments)


def _start_node_once(home, index, port, cpus, env):
    scratch, log = home / f"tmp{index}", home / f"node{index}.log"
    scratch.mkdir(exist_ok=True)
    command = [sys.executable, "-c", _RAY_START, "start", "--block", f"--node-ip-address=127.0.0.{index + 2}"]
    command += [f"--num-cpus={cpus}", "--object-store-memory=1000000000", "--disable-usage-stats"]
    command += ["--min-worker-port=0", "--max-worker-port=0"]
    # A node that has to learn its agents' ports gives up on them too soon for a busy machine.
    for agent in ("dashboard-agent-listen", "dashboard-agent-grpc", "runtime-env-agent", "metrics-export"):
        command += [f"--{agent}-port={free_port()}"]
    if index == 0:
        command += ["--head", f"--port={port}", "--include-dashboard=false", "--no-monitor", f"--temp-dir={home / 'r'}"]
    else:
        command += [f"--address=127.0.0.2:{port}"]
    caches = {"TORCH_EXTENSIONS_DIR": os.path.expanduser("~/.cache/torch_extensions")}
    private = {"HOME": str(home), "TMPDIR": str(scratch), "PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"}
    private["RAY_worker_niceness"] = "0"  # or workers starve beside the other tests
    with open(log, "w") as file:
        process = subprocess.Popen(
            command, env=caches | os.environ | LOOPBACK_ONLY | private | env, stdout=file, stderr=file, cwd=scratch
        )
    deadline = time.monotonic() + 180
    while "Ray runtime started" not in log.read_text():
        if process.poll() is not None or time.monotonic() > deadline:
            _kill(process)
            raise RuntimeError(f"Ray did not start:\n{log.read_text()[-3000:]}")
        time.sleep(0.2)
    return process

"""Stands in for Ray's `setup_worker.py`: it has `ray_cluster` start the worker warm, and lives as long as that does.

A job whose `runtime_env` has the variable COLD_WORKERS, or needs more than variables, gets Ray's own start.
"""

import json
import os
import socket
import sys
from importlib.util import find_spec

_CONTEXT = "--serialized-runtime-env-context="

if __name__ == "__main__":
    context = next((json.loads(word.removeprefix(_CONTEXT)) for word in sys.argv if word.startswith(_CONTEXT)), {})
    if context.get("command_prefix") or "COLD_WORKERS" in context.get("env_vars", ()):
        stock = os.path.join(os.path.dirname(find_spec("ray").origin), "_private/workers/setup_worker.py")
        os.execv(sys.executable, [sys.executable, stock, *sys.argv[1:]])
    arguments = [word for word in sys.argv[1:] if not word.startswith((_CONTEXT, "--language="))]
    with socket.socket(socket.AF_UNIX) as cluster:
        cluster.connect(os.environ["WARM_WORKERS"])
        cluster.sendall(json.dumps([arguments, os.environ | context.get("env_vars", {}), os.getcwd()]).encode() + b"\n")
        cluster.recv(1)

"""Stands in for Ray's `setup_worker.py`: it has `ray_cluster` start the worker warm, and lives as long as that does."""

import json
import os
import socket
import sys

_CONTEXT = "--serialized-runtime-env-context="

if __name__ == "__main__":
    context = next((json.loads(word.removeprefix(_CONTEXT)) for word in sys.argv if word.startswith(_CONTEXT)), {})
    assert not context.get("command_prefix"), "Of a runtime_env, a warm worker gets only the variables."
    arguments = [word for word in sys.argv[1:] if not word.startswith((_CONTEXT, "--language="))]
    with socket.socket(socket.AF_UNIX) as cluster:
        cluster.connect(os.environ["WARM_WORKERS"])
        cluster.sendall(json.dumps([arguments, os.environ | context.get("env_vars", {}), os.getcwd()]).encode() + b"\n")
        cluster.recv(1)

"""Runs a DeepSpeed example unchanged, on CPU ranks."""

import os
import runpy
import sys

from common import config

from harness import ROOT, cpu_deepspeed

if "RAY_ADDRESS" in os.environ:
    import ray

    ray.init(os.environ["RAY_ADDRESS"], runtime_env={"worker_process_setup_hook": "harness.cpu_deepspeed.allow"})
else:
    cpu_deepspeed.allow()
sys.path.insert(0, str(ROOT / "examples"))
sys.argv = [str(ROOT / "examples" / config["script"]), *config["arguments"]]
runpy.run_path(sys.argv[0], run_name="__main__")

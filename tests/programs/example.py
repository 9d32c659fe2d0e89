"""Runs a DeepSpeed example unchanged, on CPU ranks."""

import os
import runpy
import sys

from common import config

from harness import ROOT, cpu_deepspeed
from lightning_async_ckpt._util.patching import wrap

if "RAY_ADDRESS" in os.environ:
    from ray.train.torch import TorchTrainer

    def allow_on_workers(original, trainer, train, **keywords):
        def allow_and_train():
            cpu_deepspeed.allow()
            train()

        original(trainer, allow_and_train, **keywords)

    wrap(TorchTrainer, "__init__", allow_on_workers)
else:
    cpu_deepspeed.allow()
sys.path.insert(0, str(ROOT / "examples"))
sys.argv = [str(ROOT / "examples" / config["script"]), *config["arguments"]]
runpy.run_path(sys.argv[0], run_name="__main__")

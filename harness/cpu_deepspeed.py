"""Lift Lightning's CUDA-only checks, so that its real DeepSpeedStrategy trains on CPU ranks. Import it first."""

import os
import sys
from functools import cache
from importlib import import_module
from unittest import mock

os.environ["DS_ACCELERATOR"] = "cpu"
os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]  # for ninja


@cache
def prepare():
    import deepspeed

    # Only inference uses this operator, and compiling it would hold up the first job for minutes on a busy machine.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if deepspeed.__version__.startswith("0.18."):  # under gloo, its own steps and loads can use unfinished gathers
        gathers(are_late=lambda: False).start()


def allow(package="lightning.pytorch"):
    import deepspeed

    module = import_module(f"{package}.strategies.deepspeed")
    module.DeepSpeedStrategy.setup_environment = module.DDPStrategy.setup_environment
    module._validate_device_index_selection = lambda devices: None
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # it is, only slowly on most processors
    prepare()
    if deepspeed.initialize.__module__ != __name__:
        initialize = deepspeed.initialize
        # Lightning passes the device's index in `args`, and a CPU has none.
        deepspeed.initialize = lambda args=None, **keywords: initialize(**keywords)


def gathers(are_late):
    """In this block they run at once, or else only when they are waited for. DeepSpeed 0.18 waits for too few."""
    gather = import_module("deepspeed.comm").all_gather_into_tensor

    def start(*tensors, async_op=False, **keywords):
        run = cache(lambda: gather(*tensors, **keywords))
        if not (async_op and are_late()):
            run()
        return mock.Mock(wait=run) if async_op else None

    return mock.patch("deepspeed.comm.all_gather_into_tensor", start)

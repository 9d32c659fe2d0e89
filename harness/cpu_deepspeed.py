"""Lift Lightning's CUDA-only checks, so that its real DeepSpeedStrategy trains on CPU ranks. Import it first."""

import os
import sys
from importlib import import_module

os.environ["DS_ACCELERATOR"] = "cpu"
os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]  # for ninja


def skip_compilation():
    import deepspeed

    # Only inference uses this operator, and compiling it would hold up the first job for minutes on a busy machine.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def allow(package="lightning.pytorch"):
    import deepspeed

    module = import_module(f"{package}.strategies.deepspeed")
    module.DeepSpeedStrategy.setup_environment = module.DDPStrategy.setup_environment
    module._validate_device_index_selection = lambda devices: None
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # it is, only slowly on most processors
    skip_compilation()
    if deepspeed.initialize.__module__ != __name__:
        initialize = deepspeed.initialize
        # Lightning passes the device's index in `args`, and a CPU has none.
        deepspeed.initialize = lambda args=None, **keywords: initialize(**keywords)

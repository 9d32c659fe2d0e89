"""The slow imports of a training job, made once by the process that `warm` copies."""

from harness import cpu_deepspeed, cpu_torch  # noqa: F401, I001

from contextlib import suppress
from functools import cache

import cpuinfo
import deepspeed.launcher.runner
import lightning.fabric.cli  # noqa: F401
import s3fs  # noqa: F401
import torch._dynamo
import torch.distributed.run  # noqa: F401

import lightning_async_ckpt.deepspeed
import lightning_async_ckpt.integrations.lightning.callbacks.continuous  # noqa: F401

with suppress(ImportError):  # newer DeepSpeed imports this for every engine, and torch's whole compiler with it
    import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401

# DeepSpeed asks in every rank, and the answer takes two more Pythons.
cpuinfo.get_cpu_info = cache(cpuinfo.get_cpu_info)
cpuinfo.get_cpu_info()

"""The slow imports, made once by the process that `forks` copies."""

from harness import cpu_deepspeed  # noqa: F401, I001

import gc
from contextlib import suppress

import deepspeed
import s3fs  # noqa: F401
import torch._dynamo  # noqa: F401

import lightning_async_ckpt.integrations.lightning.callbacks.continuous  # noqa: F401

with suppress(ImportError):  # newer DeepSpeed imports this for every engine, and torch's whole compiler with it
    import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401

gc.freeze()  # or each fork's first collection would copy every page

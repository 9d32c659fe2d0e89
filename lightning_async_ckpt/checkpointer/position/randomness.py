"""The random state of one process, in types that `weights_only=True` allows."""

import random
from typing import Any

import numpy as np
import torch

from . import generators

_DEVICES = {"cuda": torch.cuda, "mps": torch.mps, "xpu": torch.xpu}


def capture() -> dict[str, Any]:
    version, words, gauss = generators.python_fields(generators.GLOBAL["python"].get())
    state = {"python": (version, torch.from_numpy(words.astype("int64")), gauss), "torch": torch.get_rng_state()}
    if numpy := generators.GLOBAL["numpy"].get():
        kind, key, *rest = generators.numpy_fields(numpy)
        state["numpy"] = (kind, torch.from_numpy(key.astype("int64")), *rest)
    for kind, module in _DEVICES.items():
        # Asking would start a device that the job does not use. MPS has nothing to start.
        if getattr(module, "is_initialized", module.is_available)():
            state[kind] = module.get_rng_state()
    return state


def restore(state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    torch.set_rng_state(state["torch"])
    if "numpy" in state:
        kind, key, *rest = state["numpy"]
        np.random.set_state((kind, key.numpy().astype("uint32"), *rest))
    for kind, module in _DEVICES.items():
        if kind in state and module.is_available():
            module.set_rng_state(state[kind])

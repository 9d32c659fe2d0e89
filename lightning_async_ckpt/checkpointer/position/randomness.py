"""The random state of one process, in types that `weights_only=True` allows."""

import random
import sys
from typing import Any

import torch

_DEVICES = {"cuda": torch.cuda, "mps": torch.mps, "xpu": torch.xpu}


def capture() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    state = {"python": (version, torch.tensor(words), gauss), "torch": torch.get_rng_state()}
    if numpy := sys.modules.get("numpy"):
        kind, key, *rest = numpy.random.get_state()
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
    if (numpy := sys.modules.get("numpy")) and "numpy" in state:
        kind, key, *rest = state["numpy"]
        numpy.random.set_state((kind, key.numpy().astype("uint32"), *rest))
    for kind, module in _DEVICES.items():
        if kind in state and module.is_available():
            module.set_rng_state(state[kind])

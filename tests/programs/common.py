import atexit
import hashlib
import json
import sys
import time

import torch

config = json.loads(sys.argv[1]) if sys.argv[1:] and sys.argv[1].startswith("{") else {}


@atexit.register
def _let_gloo_finish():
    """Its threads take the GIL to free the last collective's tensors, and abort the process if Python has ended."""
    if torch.distributed.is_initialized():
        time.sleep(0.5)


def say(label, value):
    sys.stdout.write(f"@@{label} {json.dumps(value)}\n")
    sys.stdout.flush()


def digest(tensors):
    hasher = hashlib.sha256()
    for tensor in tensors:
        hasher.update(tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes())
    return hasher.hexdigest()

"""Page-lock host memory, so that CUDA copies into it without the host's help."""

import threading

import torch

_PORTABLE = 1  # pinned for every device


def register(address: int, size: int, device: torch.device) -> bool:
    codes = []

    def attempt() -> None:
        torch.cuda.set_device(device)
        codes.append(int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE)))

    # A failure stays pending in its thread, and would surface in that thread's next, unrelated call.
    thread = threading.Thread(target=attempt)
    thread.start()
    thread.join()
    return codes == [0]


def unregister(address: int) -> None:
    torch.cuda.cudart().cudaHostUnregister(address)

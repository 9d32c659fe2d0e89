"""What a rank must know about the process that started it, and about the ranks that it has started."""

import os
import subprocess
import threading
from contextlib import suppress

import psutil

started_ranks: list["subprocess.Popen[bytes]"] = []  # Lightning's rank 0 starts the others
has_left = threading.Event()  # this rank has committed its step on a notice, and is exiting


def is_torchrun() -> bool:
    """`fabric run` is `torchrun` too."""
    return "TORCHELASTIC_RUN_ID" in os.environ


def ctrl_c_echo_seconds() -> float:
    """One Ctrl-C may arrive twice within this time: from the terminal, and from a launcher or wrapper."""
    return 1.0 if "LOCAL_RANK" in os.environ else 0.2


def process_ids() -> list[int]:
    """Of this rank's launcher. The list changes when that dies, which leaves the ranks running.

    The `deepspeed` command dies of SIGTERM without passing it on. The ranks are its grandchildren.
    """
    is_deepspeed = "CROSS_RANK" in os.environ
    found = [os.getppid()] if is_deepspeed or is_torchrun() else []
    if is_deepspeed:
        with suppress(psutil.Error):
            parent = psutil.Process(os.getppid())
            if (command := parent.parent()) and command.exe() == parent.exe():  # not a shell, which may log out
                found.append(command.pid)
    return found


def kill_started_ranks() -> None:
    for rank in started_ranks:
        rank.kill()

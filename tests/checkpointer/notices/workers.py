"""A loader under the shield, started from a thread as under Ray. It signals nobody: the test does."""

import multiprocessing
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset

from lightning_async_ckpt.checkpointer.notices.loader_workers import shield_loader_workers


class Samples(Dataset):
    """Each sample starts a program and ends it again. The last one never comes."""

    def __len__(self):
        return 9

    def __getitem__(self, index):
        with subprocess.Popen(["sleep", "999"]) as program:
            program.terminate()
        if index == 8:
            Path("stuck").touch()
            time.sleep(999)
        return torch.full((4,), index)


def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.01)


def start(method, kind, started):
    if kind == "torchdata":
        from torchdata.stateful_dataloader import StatefulDataLoader as Loader
    else:
        Loader = DataLoader
    loader = Loader(Samples(), num_workers=1, multiprocessing_context=method, persistent_workers=kind == "earlier")
    if kind == "earlier":
        next(iter(loader))
    with shield_loader_workers():
        started.append(iter(loader))
        other = multiprocessing.get_context("fork").Process(target=time.sleep, args=(999,))
        other.start(), other.terminate(), other.join()


def main(method, kind, sharing):
    torch.multiprocessing.set_sharing_strategy(sharing)
    thread = threading.Thread(target=start, args=(method, kind, started := []))
    thread.start(), thread.join()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    Path("started").touch()
    wait_for("go")
    print("sum", sum(int(next(started[0])[0, 0]) for _ in range(8)), flush=True)
    wait_for("stuck"), wait_for("end")
    return started


if __name__ == "__main__":
    kept_until_exit = main(*sys.argv[1:])

"""What following a DataLoader's workers costs in throughput, and how soon a resume finds its place."""

import argparse
import logging
import random
import resource
import time
import warnings
from statistics import mean, median, stdev
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_async_ckpt import Checkpointer
from lightning_async_ckpt.checkpointer.position.tracker import Position
from lightning_async_ckpt.distributed.ranks import Ranks

from .common import milliseconds, print_table


class Small(Dataset):
    """64 floats, with an augmentation that draws from all three generators."""

    def __init__(self, count):
        self.count, self.sample = count, torch.zeros(64)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.sample + torch.randn(64) * random.random() + np.random.rand(), index


def loader_of(count):
    return DataLoader(Small(count), 32, shuffle=True, num_workers=4)


def state():
    net = torch.nn.Linear(1, 1)
    return {"net": net, "optimizer": torch.optim.SGD(net.parameters())}


def cpu_seconds():
    """Of this process, and of the workers that have ended."""
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def plain_epochs(loader):
    while True:
        yield from loader


def followed_epochs(loader):
    """As under the Trainer, which reads the place only at a save."""
    position = Position(Ranks())
    while True:
        position.before_iterator([loader], is_first=False)
        yield from position.follow(iter(loader))


def continuous_epochs(loader):
    """All that a plain loop does between two steps, with a budget that allows no save."""
    with TemporaryDirectory() as folder, Checkpointer(folder, state(), overhead=1e-9) as run:
        yield from run.continuous(loader)


def measure(stream, batches):
    started, cpu = time.perf_counter(), cpu_seconds()
    for _ in range(batches):
        next(stream)
    return time.perf_counter() - started, cpu_seconds() - cpu


def throughput(arguments):
    """The kinds take turns, an epoch each, with the workers' start and end. The steps do no work.

    They share a process, since two plain ones differ by 15%. So the plain loader also passes through the idle hooks.
    """
    kinds = {"Without the package": plain_epochs, "The same again, as a control": plain_epochs}
    kinds |= {"With its workers' RNG states kept": followed_epochs, "Through `continuous()`": continuous_epochs}
    streams = {name: epochs(loader_of(32 * arguments.batches)) for name, epochs in kinds.items()}
    results = {name: [] for name in kinds}
    for _ in range(1 + arguments.rounds):  # the first warms up
        for name in random.Random().sample(list(kinds), len(kinds)):
            results[name].append(measure(streams[name], arguments.batches))
    for stream in streams.values():
        stream.close()
    rows, plain = [], results["Without the package"][1:]
    for name, (_, *epochs) in results.items():
        shares = [theirs / ours for (theirs, _), (ours, _) in zip(plain, epochs, strict=True)]
        seconds, cpu = (mean(column) / arguments.batches for column in zip(*epochs, strict=True))
        share = f"{mean(shares):.1%} ± {stdev(shares) / len(shares) ** 0.5:.1%}"
        rows.append([name, f"{32 / seconds:,.0f}", share, f"{cpu * 1e6:,.0f} µs"])
    print_table(["Four workers, 32 samples of 64 floats", "Samples/s", "Throughput", "CPU a batch"], rows)


def seek(arguments):
    """From the start of the loop to its first batch, with the checkpoint's load and the workers' start."""
    steps = arguments.samples // 32

    def first_batch(folder, until):
        loader = DataLoader(range(2 * arguments.samples), 32, shuffle=True, num_workers=4, collate_fn=list)
        with Checkpointer(folder, state(), overhead=1e-9) as run:
            started = time.perf_counter()
            return min(time.perf_counter() - started for _ in run.continuous(loader, steps=until))

    with TemporaryDirectory() as folder:
        first_batch(f"{folder}/run", steps)
        resumed = median(first_batch(f"{folder}/run", steps + 1 + turn) for turn in range(3))
        fresh = median(first_batch(f"{folder}/{turn}", 1) for turn in range(3))
    rows = [[f"After {arguments.samples:,} samples", milliseconds(resumed)], ["In a fresh run", milliseconds(fresh)]]
    print_table(["To the first batch, with four workers", "Time"], rows)


def main():
    parts = {part.__name__: part for part in (throughput, seek)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=300, help="in an epoch, for the throughput")
    parser.add_argument("--rounds", type=int, default=16, help="of an epoch of each kind")
    parser.add_argument("--samples", type=int, default=1_000_000, help="ahead of the place")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    for name in arguments.only:
        parts[name](arguments)


if __name__ == "__main__":
    main()

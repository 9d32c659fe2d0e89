"""A training loop on `Position` alone, which notes every number that it is given or draws."""

import gc
import io
import random

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from lightning_async_ckpt.checkpointer.loop import LoopBatches
from lightning_async_ckpt.checkpointer.position.tracker import Position
from lightning_async_ckpt.distributed.ranks import Ranks
from tests.noisy import seed
from tests.support import stock_bytes


def noise():
    """Normal deviates come in pairs, so each generator is left with a spare one."""
    return random.gauss(0, 1) + np.random.randn() + torch.randn(()).item()


class Augmented(Dataset):
    """A sample's index decides how much it draws."""

    def __init__(self, count=14):
        self.count, self.loads = count, torch.zeros(count, dtype=torch.int64).share_memory_()

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.loads[index] += 1
        worker = get_worker_info()
        return int(index), sum(noise() for _ in range(1 + index % 3)), worker and (worker.id, worker.seed)


class ShuffleBuffer:
    """Workers get shares of different lengths."""

    def __init__(self, count=13):
        self.count = count

    def __iter__(self):
        worker = get_worker_info()
        return self._shuffled(random.sample(range(self.count // (1 + worker.id if worker else 1)), 2), worker)

    def _shuffled(self, buffer, worker):
        for number in range(self.count // (1 + worker.id if worker else 1)):
            buffer.append(number)
            yield buffer.pop(int(abs(noise()) * 1000) % len(buffer)), random.random()


class Stream(ShuffleBuffer, IterableDataset):
    pass


def collate(samples):
    return samples, random.random()


class Job:
    """`make` returns a training loader, and perhaps one for validation. Unless `is_followed`, the script is stock."""

    def __init__(self, make, is_followed=True, number=0):
        gc.collect(0), seed(number)
        self.train, self.validation = made if isinstance(made := make(), tuple) else (made, None)
        self.position, self.seen = Position(Ranks()), []
        self.epoch, self.count = 0, None
        self.data = LoopBatches(self.train, follow=self.position.follow) if is_followed else None

    def step(self, batch):
        torch.rand(700), np.random.rand(400), random.getrandbits(32 * 700)
        self.seen.append((batch, noise()))
        if self.validation is not None and self.count % 4 == 0:
            self.seen.append([batch for batch, _ in zip(self.validation, range(3), strict=False)])

    def stock(self, epochs, limit):
        for epoch in range(epochs):
            LoopBatches(self.train).set_epoch(epoch)
            for count, batch in enumerate(self.train, 1):
                self.count = count
                self.step(batch)
                if self.count == limit:
                    break
        return self.seen

    def run(self, epochs, limit=None, checkpoint=None, stop=None):
        """Returns a checkpoint at `stop`, which is an epoch and its batches, or None for its end."""
        position, data = self.position, self.data
        position.follow_all_loaders()
        try:
            if record := position.load(checkpoint and torch.load(io.BytesIO(checkpoint), weights_only=True)):
                self.epoch = record["epoch"]
            while self.epoch < epochs:
                self.start_epoch()
                while (self.epoch, self.count) != stop and self.count != limit:
                    if (batch := next(data.iterator, None)) is None:
                        break
                    self.count += 1
                    self.step(batch)
                if (self.epoch, self.count) == stop:
                    return stock_bytes(position.record(data.loaders, self.count, epoch=self.epoch))
                self.epoch += 1
                if (self.epoch - 1, None) == stop:
                    return stock_bytes(position.record(data.loaders, None, epoch=self.epoch))
        finally:
            position.close()

    def start_epoch(self):
        position, data = self.position, self.data
        data.set_epoch(self.epoch)
        self.count = position.restore(data)["batches"] if position.loaded else None
        if self.count is None:
            position.before_iterator(data.loaders, is_first=self.epoch == 0)
            data.start_epoch()
            position.before_first_batch()
            self.count = 0


def interrupted(make, stops, epochs=3, limit=None):
    """Each restart has another seed."""
    seen, checkpoint = [], None
    for number, stop in enumerate([*stops, None]):
        job = Job(make, number=number)
        checkpoint = job.run(epochs, limit, checkpoint, stop)
        assert (checkpoint is None) == (stop is None)
        seen += job.seen
    return seen


def unbroken(make, epochs=3, limit=None):
    return Job(make, is_followed=False).stock(epochs, limit)

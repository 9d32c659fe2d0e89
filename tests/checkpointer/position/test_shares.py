"""On another number of ranks, the rest of an epoch's samples are each seen once, and the epoch ends on time."""

import io
from collections import Counter
from contextlib import suppress

import pytest
import torch
from accelerate.data_loader import BatchSamplerShard
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
)
from torchdata.stateful_dataloader import StatefulDataLoader

from harness import LOOPBACK_ONLY, forks
from lightning_async_ckpt import ContinuousCheckpoint
from lightning_async_ckpt.checkpointer.position.tracker import for_other_ranks
from tests.checkpointer.position.scripts import Job
from tests.models import Hook, trainer
from tests.noisy import WIDTH, Noisy, seed
from tests.support import stock_bytes

pytestmark = pytest.mark.filterwarnings("ignore")

DATA = range(61)


def loader(sampler, kind=DataLoader, size=2, **keywords):
    return kind(DATA, size, sampler=sampler, collate_fn=list, **keywords)


def as_lightning_does(ranks, rank):
    return loader(DistributedSampler(DATA, ranks, rank) if ranks > 1 else RandomSampler(DATA))


LOADERS = {
    "distributed": lambda *place: loader(DistributedSampler(DATA, *place, seed=3)),
    "in_order": lambda *place: loader(DistributedSampler(DATA, *place, shuffle=False)),
    "workers": lambda *place: loader(DistributedSampler(DATA, *place), num_workers=1, persistent_workers=True),
    "same_total_batch": lambda ranks, rank: loader(DistributedSampler(DATA, ranks, rank), size=6 // ranks),
    "torchdata": lambda *place: loader(DistributedSampler(DATA, *place), StatefulDataLoader),
    "wrapper": lambda *place: loader(DistributedSamplerWrapper(SubsetRandomSampler(DATA), *place)),
    "distributed_only_on_several": as_lightning_does,
    "accelerate": lambda *place: DataLoader(
        DATA, batch_sampler=BatchSamplerShard(BatchSampler(RandomSampler(DATA), 2, False), *place), collate_fn=list
    ),
}


def run(make, jobs):
    """Each job has its ranks, and the batches that it does of epoch 1. Returns the jobs' ranks, in order."""
    records, done = None, []
    for ranks, batches in jobs:
        job = [Job(lambda place=(ranks, rank): make(*place)) for rank in range(ranks)]
        if records and len(records) != ranks:
            records = [for_other_ranks(records[0], len(records) / ranks)] * ranks
        stored = []
        for rank, each in enumerate(job):
            seed(len(done))
            each.epoch, each.step = 1, stopping(each, batches)
            with suppress(Stop):
                each.run(2, checkpoint=records and stock_bytes([records[rank]]))
            stored.append(getattr(each, "record", None))
        records = stored
        done.append(job)
    return done


class Stop(Exception):
    pass


def stopping(job, batches):
    def step(batch):
        job.seen.append(batch)
        if len(job.seen) == batches:
            record = job.position.record(job.data.loaders, job.count, epoch=job.epoch)
            [job.record] = torch.load(io.BytesIO(stock_bytes(record)), weights_only=True)
            raise Stop

    return step


def samples(jobs):
    return [sample for job in jobs for rank in job for batch in rank.seen for sample in batch]


@pytest.mark.parametrize("ranks", [(2, 3, 3, 1), (1, 3, 1, 2)])
@pytest.mark.parametrize("kind", LOADERS)
def test_each_sample_is_seen_once_over_several_changes_in_one_epoch(kind, ranks):
    jobs = run(LOADERS[kind], zip(ranks, (3, 2, 1, None), strict=True))
    seen = samples(jobs)
    assert set(seen) == set(DATA) and len(seen) - len(DATA) < ranks[-1]
    assert [rank.count for rank in jobs[-1]] == [len(jobs[-1][0].train)] * ranks[-1]


def test_what_is_dropped_to_make_whole_batches_is_only_the_last_few():
    jobs = run(
        lambda *place: loader(DistributedSampler(DATA, *place, drop_last=True), drop_last=True), [(2, 4), (3, 0)]
    )
    assert len(set(samples(jobs))) == len(samples(jobs)) == 16 + 42
    assert [rank.count for rank in jobs[-1]] == [10] * 3


def test_an_epoch_that_had_come_to_its_last_batch_gives_no_more():
    jobs = run(LOADERS["distributed"], [(3, 11), (2, None)])
    assert samples(jobs[1:]) == [] and [rank.count for rank in jobs[1]] == [16] * 2


def test_the_next_epoch_is_whole_when_the_ranks_change_between_two():
    [record] = torch.load(io.BytesIO(Job(lambda: LOADERS["workers"](2, 0)).run(2, stop=(0, None))))
    job = [Job(lambda rank=rank: LOADERS["workers"](3, rank)) for rank in range(3)]
    for rank in job:
        rank.step = rank.seen.append
        rank.run(2, checkpoint=stock_bytes([for_other_ranks(record, 2 / 3)]))
    assert set(samples([job])) == set(DATA) and len(samples([job])) == 63


class Strided:
    """A share of the script's own making, with no length."""

    def __init__(self, ranks, rank):
        self.samples = range(60)[rank::ranks]

    def __iter__(self):
        return iter(self.samples)


class StridedStream(Strided, IterableDataset):
    pass


class StridedSampler(Strided):
    num_replicas = None

    def __len__(self):
        return len(self.samples)


@pytest.mark.parametrize(
    "make",
    [
        lambda *place: BatchSampler(Strided(*place), 2, False),
        lambda *place: DataLoader(StridedStream(*place), 2, collate_fn=list),
        lambda *place: loader(StridedSampler(*place)),
    ],
)
def test_a_share_of_the_scripts_own_goes_on_from_the_same_part_of_the_epoch(make):
    assert sorted(samples(run(make, [(2, 3), (3, 2), (1, None)]))) == list(range(60))


def test_a_restart_on_the_same_ranks_after_a_change_changes_nothing():
    make = LOADERS["wrapper"]
    once, twice = run(make, [(2, 3), (3, None)]), run(make, [(2, 3), (3, 2), (3, None)])
    assert [rank.seen for rank in once[1]] == [a.seen + b.seen for a, b in zip(*twice[1:], strict=True)]


class Noting(Noisy):
    def training_step(self, batch, index):
        forks.note(epoch=self.current_epoch, index=index, samples=batch.tolist())
        return super().training_step(torch.ones(1, WIDTH), index)

    def validation_step(self, batch, index):
        forks.note(validated=self.current_epoch)


def _fit(ranks, stop):
    seed(0)
    saver = ContinuousCheckpoint("run")
    stopper = Hook(on_train_batch_end=lambda trainer: trainer.global_step == stop and saver.save_and_stop())
    made = trainer(None, saver, stopper, devices=ranks, max_epochs=2, enable_checkpointing=False, limit_val_batches=1)
    made.fit(Noting(), DataLoader(DATA, 4, shuffle=True), DataLoader(DATA, 4))


@pytest.mark.slow
def test_the_trainer_ends_and_validates_an_epoch_whose_ranks_have_changed(tmp_path):
    steps, validations = [], []
    for ranks, stop, status in ((1, 5, 143), (2, None, 0)):
        with forks.ranks(ranks, tmp_path, LOOPBACK_ONLY, _fit, ranks, stop) as job:
            assert job.wait() == [status] * ranks, job.output()
            steps, validations = steps + job.notes("samples"), validations + job.notes("validated", rank=0)
    for epoch in range(2):
        seen = Counter(sample for step in steps if step["epoch"] == epoch for sample in step["samples"])
        assert set(seen) == set(DATA) and seen.total() == len(DATA) + 1
    assert [step["index"] for step in steps if step["rank"] == 0] == [*range(5), *range(2, 8), *range(8)]
    assert [note["validated"] for note in validations] == [0, 1]

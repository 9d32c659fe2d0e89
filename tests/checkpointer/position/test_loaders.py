"""An interrupted run gets the batches and draws the numbers of the same script, unbroken and without this package."""

import io
import random
from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
from accelerate.data_loader import prepare_data_loader
from accelerate.state import PartialState
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from harness import warm
from lightning_async_ckpt.checkpointer.position import draws
from tests.checkpointer.position.scripts import (
    Augmented,
    Job,
    ShuffleBuffer,
    Stream,
    collate,
    interrupted,
    noise,
    unbroken,
)
from tests.support import stock_bytes

pytestmark = pytest.mark.filterwarnings("ignore")

# After the first batch, twice in one epoch, between two epochs, and after an epoch's last batch.
STOPS = [(0, 1), (0, 5), (0, None), (1, 3), (1, 7)]
PERSISTENT = {"num_workers": 2, "persistent_workers": True}


def shuffled(count=14, kind=DataLoader, **keywords):
    return kind(Augmented(count), 2, shuffle="sampler" not in keywords, collate_fn=collate, **keywords)


def streamed(kind=DataLoader, dataset=Stream, **keywords):
    return kind(dataset(), 2, collate_fn=collate, **keywords)


def own(number=5):
    return torch.Generator().manual_seed(number)


def seed_worker(worker):
    np.random.seed(torch.initial_seed() % 1000 + worker)


class LazyBatches:
    def __iter__(self):
        return (np.random.choice(14, 2) for _ in range(7))


class Counting(IterableDataset):
    def __init__(self):
        self.at = 0

    def __iter__(self):
        while self.at < 14 // (get_worker_info().num_workers if get_worker_info() else 1) + 1:
            self.at += 1
            yield self.at, noise()
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Filtering:
    """A wrapper of the script's own."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return (batch for at, batch in enumerate(self.loader) if at != 2)


class WithOwnIterator(DataLoader):
    def _get_iterator(self):
        return map(list, super()._get_iterator())


class WithOwnIter(DataLoader):
    def __iter__(self):
        return (batch for at, batch in enumerate(super().__iter__()) if at != 2)


def looked_at():
    next(iter(loader := shuffled(**PERSISTENT)))
    return loader


def sharing_a_generator():
    generator = own()
    sampler = RandomSampler(range(14), replacement=True, num_samples=70, generator=generator)
    return DataLoader(Augmented(), 10, sampler=sampler, collate_fn=collate), shuffled(8, generator=generator)


def by_fabric(loader):
    return L.Fabric(accelerator="cpu").setup_dataloaders(loader, move_to_device=False)


def by_accelerate(loader, **keywords):
    PartialState(cpu=True)
    return prepare_data_loader(loader, num_processes=2, process_index=1, **keywords)


def by_deepspeed():
    from deepspeed.runtime.dataloader import DeepSpeedDataLoader

    sampler = RandomSampler(data := Augmented())
    return DeepSpeedDataLoader(data, 2, False, 0, None, collate, num_local_io_workers=2, data_sampler=sampler)


SCRIPTS = {
    "no_workers": shuffled,
    "workers": partial(shuffled, num_workers=3, prefetch_factor=1),
    "persistent": partial(shuffled, **PERSISTENT),
    "looked_at_beforehand": looked_at,
    "own_seeds": lambda: shuffled(generator=own(), worker_init_fn=seed_worker, **PERSISTENT),
    "sampler_that_draws_as_it_goes": lambda: DataLoader(Augmented(), batch_sampler=LazyBatches(), collate_fn=collate),
    "such_a_sampler_with_workers": lambda: DataLoader(
        Augmented(), batch_sampler=LazyBatches(), collate_fn=collate, num_workers=1
    ),
    "stream": streamed,
    "stream_with_workers": partial(streamed, num_workers=2),
    "stream_with_persistent_workers": partial(streamed, **PERSISTENT),
    "plain_iterable": partial(ShuffleBuffer, 7),
    "own_wrapper": lambda: Filtering(shuffled(16, generator=own(), **PERSISTENT)),
    "subclass_with_its_own_iterator": partial(shuffled, kind=WithOwnIterator, num_workers=1),
    "subclass_that_drops_a_batch": partial(shuffled, 16, WithOwnIter, **PERSISTENT),
    "persistent_validation": lambda: (shuffled(), shuffled(12, **PERSISTENT)),
    "persistent_validation_stream": lambda: (shuffled(), streamed(**PERSISTENT)),
    "validation_with_a_generator": lambda: (shuffled(), shuffled(8, generator=own())),
    "validation_with_the_same_generator": sharing_a_generator,
    "validation_on_the_training_loader": lambda: (loader := shuffled(), loader),
    "cycling": lambda: CombinedLoader([shuffled(6, **PERSISTENT), shuffled(), streamed()], "max_size_cycle"),
    "shortest": lambda: CombinedLoader({"a": shuffled(30, **PERSISTENT), "b": shuffled()}),
    "fabric": lambda: by_fabric(shuffled(sampler=DistributedSampler(range(14), 1, 0), **PERSISTENT)),
    "accelerate": lambda: by_accelerate(shuffled(28)),
    "accelerate_with_workers": lambda: by_accelerate(shuffled(28, **PERSISTENT)),
    "deepspeed": by_deepspeed,
    "torchdata": partial(shuffled, kind=StatefulDataLoader),
    "torchdata_with_workers": partial(shuffled, kind=StatefulDataLoader, num_workers=2),
    "torchdata_with_a_generator": lambda: shuffled(kind=StatefulDataLoader, generator=own(), **PERSISTENT),
    "torchdata_in_fabric": lambda: by_fabric(shuffled(kind=StatefulDataLoader)),
    "torchdata_stream": partial(streamed, StatefulDataLoader),
    "torchdata_stream_with_workers": partial(streamed, StatefulDataLoader, **PERSISTENT),
    "torchdata_stream_with_a_state": partial(streamed, StatefulDataLoader, Counting, **PERSISTENT),
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_run_that_is_interrupted_again_and_again_is_the_unbroken_one(script, caplog):
    assert interrupted(SCRIPTS[script], STOPS) == unbroken(SCRIPTS[script])
    assert "may differ" not in caplog.text


@pytest.mark.parametrize("loader", [shuffled, streamed])
def test_persistent_workers_go_on_from_the_tasks_of_an_epoch_that_was_cut_short(loader):
    make = partial(loader, **PERSISTENT)
    assert interrupted(make, [(0, None), (1, 2)], limit=2) == unbroken(make, limit=2)


@pytest.mark.slow
def test_spawned_workers_resume_exactly():
    make = partial(shuffled, multiprocessing_context="spawn", **PERSISTENT)
    with warm.python():
        assert interrupted(make, [(1, 3)], epochs=2) == unbroken(make, epochs=2)


@pytest.mark.parametrize("wrap", [lambda loader: loader, by_fabric, lambda loader: CombinedLoader([loader])])
def test_finding_the_place_loads_no_sample_and_leaves_the_loader_as_it_was(wrap):
    checkpoint = Job(lambda: wrap(shuffled(num_workers=2))).run(1, stop=(0, 5))
    loader = shuffled(num_workers=2)
    wrapped, attributes = wrap(loader), dict(vars(loader))
    Job(lambda: wrapped).run(1, checkpoint=checkpoint)
    assert loader.dataset.loads.sum() == 4 and vars(loader) == attributes


def test_a_restart_with_more_workers_keeps_the_order_and_says_that_it_differs(caplog):
    checkpoint = Job(shuffled).run(1, stop=(0, 3))
    (job := Job(partial(shuffled, num_workers=2), number=1)).run(1, checkpoint=checkpoint)
    assert indexes(job.seen) == indexes(unbroken(shuffled, epochs=1))[6:]
    assert "num_workers has changed from 0 to 2" in caplog.text


@pytest.mark.parametrize(
    ("kind", "name", "value"), [(DataLoader, "in_order", False), (StatefulDataLoader, "snapshot_every_n_steps", 2)]
)
def test_a_setting_that_cannot_resume_exactly_is_named(kind, name, value, caplog):
    interrupted(partial(shuffled, kind=kind, num_workers=1, **{name: value}), [(0, 3)], epochs=1)
    assert "may differ" in caplog.text and name in caplog.text


def indexes(seen):
    return [sample[0] for (samples, _), _ in seen for sample in samples]


@pytest.mark.parametrize("keywords", [{}, {"num_workers": 2}, PERSISTENT])
def test_a_record_with_only_a_count_of_batches_keeps_the_order_and_loads_no_sample(keywords):
    """As earlier releases have stored it."""
    make = partial(shuffled, **keywords)
    [record] = torch.load(io.BytesIO(Job(make).run(2, stop=(1, 3))))
    record = {key: record[key] for key in ("random", "generators", "epoch_start", "batches", "loaders", "epoch")}
    del record["epoch_start"]["pass_counts"]
    checkpoint = (first := Job(make, number=1)).run(2, checkpoint=stock_bytes([record]), stop=(1, 5))
    (second := Job(make, number=2)).run(2, checkpoint=checkpoint)
    assert indexes(first.seen + second.seen) == indexes(unbroken(make, epochs=2))[20:]
    assert second.train.dataset.loads.sum() == 4


def test_a_stream_whose_generator_the_script_seeds_at_each_step_says_that_it_differs(monkeypatch, caplog):
    monkeypatch.setattr(draws, "_MOST_KEYS", 100)
    monkeypatch.setattr(Job, "step", lambda self, batch: random.seed(self.count))
    interrupted(streamed, [(0, 5)], epochs=1)
    assert caplog.text.count("those draws cannot be repeated") == 1


def test_a_checkpoint_holds_only_the_generators_that_the_data_has_moved():
    def size(make, batches):
        return len(Job(make).run(1, stop=(0, batches)))

    def quiet(workers):
        return DataLoader(range(400), collate_fn=list, num_workers=workers)

    assert size(partial(quiet, 3), 4) - size(partial(quiet, 0), 4) < 1000
    assert size(partial(ShuffleBuffer, 200), 200) - size(partial(ShuffleBuffer, 200), 100) < 100 * 200

"""The Trainer's fetcher and its loops around loaders that draw random numbers."""

import random
from contextlib import suppress
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_async_ckpt import ContinuousCheckpoint
from tests.models import Hook, trainer
from tests.noisy import Noisy, Samples, seed, shuffled
from tests.support import assert_same, new_process

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


class Buffered:
    """The model draws from the same generators between two of its samples."""

    def __iter__(self):
        waiting = list(range(7))
        while waiting:
            yield Samples()[waiting.pop(random.randrange(len(waiting)))] + torch.randn(1)


class BufferedDataset(Buffered, IterableDataset):
    pass


def augmented(count=28, **keywords):
    return DataLoader(Samples(count, noisy=True), 4, shuffle=True, num_workers=2, **keywords)


LOADERS = {
    "persistent_workers": lambda: (augmented(persistent_workers=True), augmented(8, persistent_workers=True)),
    "a_short_loader_and_a_stream": lambda: ([shuffled(12), DataLoader(BufferedDataset(), None)], shuffled(8)),
    "plain_iterable": lambda: (Buffered(), shuffled(8)),
}


def fit(make, number=0, stop=None, is_stock=False):
    seed(number), new_process()
    model, saver = Noisy(), ContinuousCheckpoint("run")
    stopper = Hook(on_train_batch_end=lambda trainer: trainer.global_step == stop and saver.save_and_stop())
    keywords = {"enable_checkpointing": False, "num_sanity_val_steps": 1}
    with suppress(SystemExit):
        trainer(None, *[saver, stopper] * (not is_stock), **keywords).fit(model, *make())
    return model


@pytest.mark.parametrize("loaders", LOADERS)
def test_a_fit_that_stops_in_an_epoch_and_at_its_last_batch_equals_the_unbroken_one(loaders, caplog):
    run = partial(fit, LOADERS[loaders])
    parts, unbroken = [run(number, stop) for number, stop in enumerate((5, 14, None))], run(is_stock=True)
    assert [len(part.steps) for part in parts] == [5, 9, 7] and "may differ" not in caplog.text
    assert_same(parts[-1].state_dict(), unbroken.state_dict())

"""These fail when something moves that is read from another library's memory or private attributes."""

import gc
import os
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_async_ckpt.checkpointer.position import generators, worker_states
from lightning_async_ckpt.checkpointer.position.records import instances
from tests.checkpointer.position.scripts import Augmented, Job, collate, noise
from tests.noisy import seed


@pytest.mark.parametrize("draws", [0, 1, 2, 701])
def test_the_generators_memory_holds_what_their_own_functions_give(draws):
    seed(draws), [noise() for _ in range(draws)]
    python, numpy, _ = generators.get_states()
    version, words, spare = generators.python_fields(python)
    assert (version, tuple(words.tolist()), spare) == random.getstate()
    np.testing.assert_equal(generators.numpy_fields(numpy), np.random.get_state())


def test_torchs_state_has_the_key_where_the_draw_log_looks_for_it():
    generator = generators.of_torch(torch.Generator().manual_seed(7))
    key = np.frombuffer(generator.get()[generator.key], generator.word)
    assert key.tolist() == np.random.RandomState(7).get_state()[1].tolist()


def test_workers_take_the_task_that_is_slipped_to_them_and_leave_no_file(monkeypatch):
    paths, create = [], worker_states._Ring.create
    monkeypatch.setattr(worker_states._Ring, "create", lambda slots: paths.append(create(slots)) or paths[-1])
    job = Job(partial(DataLoader, Augmented(), collate_fn=collate, num_workers=2, persistent_workers=True))
    job.run(2)
    assert len(paths) == 2 and not any(map(os.path.exists, paths))


def test_a_loader_is_found_after_the_script_has_frozen_its_heap():
    loader = torch.utils.data.DataLoader([0])
    gc.freeze()
    assert any(found is loader for found in instances(type(loader))) and gc.get_freeze_count()

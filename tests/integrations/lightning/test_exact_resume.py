"""Seeded scripts, unbroken under stock Lightning, and interrupted again and again under the package.

`--scripts N` runs more of them.
"""

import os
import random
import shutil
from contextlib import ExitStack, suppress
from importlib.metadata import version
from itertools import zip_longest
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import timer
from lightning.pytorch.loops import evaluation_loop, fit_loop, training_epoch_loop

from harness import LOOPBACK_ONLY, forks
from lightning_async_ckpt import ContinuousCheckpoint
from lightning_async_ckpt.checkpointer.policies.intervals import Intervals
from lightning_async_ckpt.integrations.lightning.trainer.state import progress
from tests.integrations.lightning.drawn_scripts import build, clock, draw, ranks_of
from tests.noisy import seed as seed_everything
from tests.support import assert_same, new_process

pytestmark = pytest.mark.filterwarnings("ignore")

MOMENTS = ("first batch", "last batch", "batch", "validation", "validation", "validation end", "epoch end")
SEEN_BY_ALL_RANKS = tuple(moment for moment in MOMENTS if moment != "validation")


def pytest_generate_tests(metafunc):
    count = metafunc.config.getoption("scripts")
    metafunc.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed > 1)) for seed in range(count)])


class Killed(BaseException):
    pass


class Saving(ContinuousCheckpoint):
    """Apart from notices, it saves after every epoch as Ray's callback does, or else after every second step."""

    def __init__(self, folder, by_epoch):
        super().__init__(folder, upload_interval=3600)
        self.by_epoch = by_epoch

    def parts(self, io, trainer):
        return super().parts(io, trainer) | {"intervals": Intervals(None if self.by_epoch else 2)}

    def on_train_epoch_end(self, trainer, module):
        if self.by_epoch:
            self.checkpointer.save_epoch()


class Interrupting(pl.Callback):
    """When `moment` comes for the `count`th time."""

    def __init__(self, moment=None, count=0, action=None):
        self.moment, self.count, self.action = moment, count, action

    def reach(self, *moments):
        self.count -= self.moment in moments
        if self.moment in moments and self.count == 0:
            self.action()

    def on_train_batch_start(self, trainer, module, batch, index):
        self.reach("batch", index == 0 and "first batch", trainer.is_last_batch and "last batch")

    def on_validation_batch_start(self, trainer, *arguments):
        self.reach(not trainer.sanity_checking and "validation")

    def on_validation_end(self, trainer, module):
        self.reach(not trainer.sanity_checking and "validation end")

    def on_train_epoch_end(self, trainer, module):
        self.reach("epoch end")


def kill():
    raise Killed


def start(script, folder, journal, *callbacks, ckpt_path=None):
    """Returns all that the script can see in the end, or None if it was interrupted."""
    seed_everything(0), new_process()
    if ckpt_path or any(Path(folder).glob("run/*.ckpt")):  # a restart must not depend on its first random numbers
        torch.rand(1), random.random()
    clock.now += 1000
    trainer, model = build(script, folder, journal, callbacks)
    with suppress(Killed, SystemExit):
        trainer.fit(model, ckpt_path=ckpt_path)
        return {
            "end": (trainer.global_step, trainer.current_epoch, model.lr, model.batch_size),
            # DDP replaces the other ranks' buffers at the next batch.
            "weights": dict(sorted((model.state_dict() if trainer.is_global_zero else {}).items())),
            "optimizers": [dict(sorted(each.state_dict()["state"].items())) for each in trainer.optimizers],
            "groups": [
                [dict(sorted(g.items())) for g in each.state_dict()["param_groups"]] for each in trainer.optimizers
            ],
            "schedulers": [dict(sorted(each.scheduler.state_dict().items())) for each in trainer.lr_scheduler_configs],
            "metrics": dict(sorted(trainer.callback_metrics.items())),
            "checkpoints": [files_of(callback) for callback in trainer.checkpoint_callbacks],
        }


def files_of(callback):
    is_plain = not version("lightning").startswith("2.5.")  # whose stock files may pickle more than weights
    best = callback.best_model_path and torch.load(callback.best_model_path, weights_only=is_plain)["state_dict"]
    scores = {os.path.basename(path): float(score) for path, score in callback.best_k_models.items()}
    names = sorted(path.name for path in Path(callback.dirpath).glob("*.ckpt"))
    return os.path.basename(callback.best_model_path), best and dict(sorted(best.items())), scores, names


def once_each(journal):
    return list(dict.fromkeys(journal))


def without(journal, kind):
    return [entry for entry in journal if entry[0] != kind]


def assert_equal(journal, expected):
    for index, (entry, other) in enumerate(zip_longest(journal, expected)):
        assert entry == other, f"entry {index} is {entry}, not {other}"


def compare(seed):
    script, rank = draw(seed), int(os.environ.get("RANK", 0))
    rng, ranks = random.Random(script.number), script.ranks
    print(script)
    expected = start(script, "stock", unbroken := [], Interrupting())
    by_epoch, is_killed, journal, actual = rng.random() < 0.4, rng.random() < 0.3, [], None
    for _ in range(rng.randint(2, 4)):
        saving, kills, told = Saving("ours/run", by_epoch), is_killed and rng.random() < 0.6, rng.randrange(ranks)
        moment, count = rng.choice(SEEN_BY_ALL_RANKS if kills else MOMENTS), rng.choice((1, 1, 2, 3))
        print(f"{'a kill' if kills else 'a notice'} at {moment} {count}, after {len(journal)} entries")
        action = kill if kills else saving.save_and_stop if told == rank else lambda: None
        if actual := start(script, "ours", journal, Interrupting(moment, count, action), saving):
            break
        if rank == 0 and not any(Path("ours/run").glob("*.ckpt")):
            # With nothing to resume, the next job is a new one, and would put "-v1" in its files' names.
            for name in script.checkpoints:
                shutil.rmtree(Path("ours", name), ignore_errors=True)
    actual = actual or start(script, "ours", journal, Interrupting(), Saving("ours/run", by_epoch))
    # A kill repeats what came after the last save, and a notice the batches of the validation that it has cut short.
    assert_equal(once_each(journal), once_each(unbroken))
    if not is_killed:
        assert_equal(without(journal, "validation batch"), without(unbroken, "validation batch"))
    assert_same(actual, expected, "interrupted")

    files = sorted(str(path) for name in script.checkpoints for path in Path("ours", name).glob("*.ckpt"))
    if rng.random() < 0.3 or set(script.callbacks) & {"swa", "ema", "pruning"}:  # which act in `on_train_end`
        assert_same(start(script, "ours", again := [], Interrupting(), saving), expected, "finished")
        assert again == []
    if files:
        print("going back to", path := rng.choice(files))
        actual = start(script, "fork", rest := [], Interrupting(), Saving("fork/run", by_epoch), ckpt_path=path)
        assert_equal(rest, unbroken[len(unbroken) - len(rest) :])
        assert_same(actual | {"checkpoints": None}, expected | {"checkpoints": None}, "gone back")


def compare_on_a_clock_of_steps(seed):
    with ExitStack() as stack:
        for module in (timer, fit_loop, training_epoch_loop, evaluation_loop, progress):
            stack.enter_context(mock.patch.object(module, "time", clock, create=True))
        compare(seed)


def test_an_interrupted_script_ends_as_stock_lightnings_unbroken_one(seed, tmp_path):
    ranks = ranks_of(seed)
    if ranks == 1:
        compare_on_a_clock_of_steps(seed)
        return
    with forks.ranks(ranks, tmp_path, LOOPBACK_ONLY, compare_on_a_clock_of_steps, seed) as job:
        assert job.wait() == [0] * ranks, job.output()

"""`ContinuousCheckpoint` in one process. tests/faults/test_interruptions.py has real signals and more ranks."""

import os
import threading
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from harness.proxy import RESET
from lightning_async_ckpt import AsyncS3CheckpointIO, CheckpointError, ContinuousCheckpoint, CorruptCheckpointError
from tests.models import Hook, trainer
from tests.noisy import Noisy, Samples, seed, shuffled
from tests.support import assert_same, eventually, new_process, part_of

pytestmark = pytest.mark.filterwarnings("ignore")


class Stream(IterableDataset):
    def __iter__(self):
        return map(Samples().__getitem__, torch.randperm(28).tolist())


class StatefulStream:
    """It has no length, and cannot be read again."""

    def __init__(self):
        self.given = 0

    def __iter__(self):
        while True:
            self.given += 1
            yield Samples()[self.given].expand(4, -1)

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


def fit(callback=None, *callbacks, loader=shuffled, stop_after=None, model=None, number=0, ckpt_path=None, **keywords):
    """Returns the model. `stop_after` counts batches in this fit."""
    seed(number), new_process()
    model = model or Noisy()
    stopper = Hook(on_train_batch_end=lambda trainer: len(model.steps) == stop_after and callback.save_and_stop())
    callbacks = [each for each in (callback, stopper, *callbacks) if each]
    keywords = {"enable_checkpointing": any(isinstance(each, ModelCheckpoint) for each in callbacks)} | keywords
    try:
        trainer(keywords.pop("io", None), *callbacks, **keywords).fit(model, loader(), shuffled(8), ckpt_path=ckpt_path)
    except SystemExit as exit:
        assert exit.code == 143 and stop_after
    return model


def files(folder):
    return sorted(name for name in os.listdir(folder) if not name.startswith("."))


CASES = {
    "shuffle": {},
    "own_generator": {"loader": lambda: shuffled(generator=torch.Generator().manual_seed(1))},
    "workers": {"loader": lambda: shuffled(num_workers=1)},
    "persistent_workers": {"loader": lambda: shuffled(num_workers=1, persistent_workers=True)},
    "no_batch_sampler": {"loader": lambda: DataLoader(Samples(7), batch_size=None, shuffle=True)},
    "two_loaders": {"loader": lambda: [DataLoader(Samples(), 4, shuffle=True), shuffled()]},
    "torchdata": {"loader": lambda: StatefulDataLoader(Samples(), 4, shuffle=True)},
    "iterable": {"loader": lambda: DataLoader(Stream(), 4)},
    "stateful_stream": {"loader": StatefulStream, "max_steps": 21},
    "accumulation": {"accumulate_grad_batches": 3},
    "validation_in_epoch": {"val_check_interval": 3, "num_sanity_val_steps": 2},
    "steps": {"max_steps": 17, "max_epochs": -1, "check_val_every_n_epoch": None, "val_check_interval": 5},
    "limited": {"limit_train_batches": 5, "max_epochs": 4},
    "reloaded": {"reload_dataloaders_every_n_epochs": 1},
    "plateau": {"plateau": True},
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_run_that_stops_again_and_again_equals_stock_lightnings_unbroken_one(case):
    options = dict(CASES[case])
    plateau = options.pop("plateau", False)
    unbroken = fit(model=Noisy(plateau), **options)
    # They stop ahead of a validation, at an epoch's last batch, and at its first. Only the first has the same seed.
    parts = [
        fit(ContinuousCheckpoint("run"), stop_after=count, number=min(number, 4), model=Noisy(plateau), **options)
        for number, count in enumerate((3, 4, 1, 2, 5, None))
    ]
    assert [step for part in parts for step in part.steps] == unbroken.steps
    assert [step for part in parts for step in part.validations] == unbroken.validations
    assert_same(next(part for part in reversed(parts) if part.steps).state_dict(), unbroken.state_dict())


def test_it_skips_by_index_and_says_what_cannot_be_exact(caplog):
    fit(ContinuousCheckpoint("run"), stop_after=5)
    loader = shuffled()
    fit(ContinuousCheckpoint("run"), loader=lambda: loader, stop_after=1)
    assert loader.dataset.loaded == 4 and f"Resuming from {os.getcwd()}/run/continuous-5.ckpt" in caplog.text
    assert "may differ" not in caplog.text
    fit(ContinuousCheckpoint("run"), loader=lambda: shuffled(num_workers=1))
    assert caplog.text.count("random transforms in loader workers") == 1


@pytest.mark.parametrize("ending", ["max_epochs", "max_steps", "early"])
def test_a_finished_job_trains_no_step_until_its_limit_is_raised(ending):
    def run(**more):
        limits = {"max_epochs": {}, "max_steps": {"max_steps": 10}, "early": {"max_epochs": 9}}[ending] | more
        early = [EarlyStopping("score", patience=1)] * (ending == "early")
        return len(fit(ContinuousCheckpoint("run"), *early, **limits).steps)

    assert run() > 0 and run() == 0 and run(max_epochs=12, max_steps=99) > 0


def test_stock_lightning_loads_the_file_and_ckpt_path_wins():
    fit(ContinuousCheckpoint("run"), stop_after=3)
    fit(ContinuousCheckpoint("run"), stop_after=6)
    assert torch.load("run/continuous-3.ckpt", weights_only=True)["global_step"] == 3
    assert fit(ckpt_path="run/continuous-9.ckpt").steps[0] == (1, 2)
    assert fit(ContinuousCheckpoint("run"), ckpt_path="last", stop_after=1).steps == [(1, 2)]
    assert fit(ContinuousCheckpoint("run"), ckpt_path="run/continuous-9.ckpt", stop_after=1).steps == [(1, 2)]


@pytest.mark.slow
def test_it_falls_back_and_never_starts_afresh_beside_its_checkpoints(s3):
    def run(**keywords):
        return fit(ContinuousCheckpoint(), io=AsyncS3CheckpointIO(s3.url, storage_options=s3.options), **keywords)

    run(stop_after=2), run(stop_after=2)
    s3.flip_bit("continuous-4.ckpt")
    assert run(stop_after=1).steps == [(0, 2)]
    for key in s3.keys("continuous"):
        s3.write(key, b"PK\x03\x04 and no more")
    with pytest.raises(CorruptCheckpointError, match="no other whole checkpoint"):
        run()


@pytest.mark.slow
def test_retention_keeps_the_newest_and_the_milestones_and_nobody_elses_files():
    Path("run").mkdir()
    Path("run/continuous-notes.ckpt").touch()
    own = ModelCheckpoint("run", "{step}", every_n_train_steps=2)
    for _ in range(6):
        fit(ContinuousCheckpoint("run", keep=2, keep_every=7), own, stop_after=3)
    assert files("run") == [f"continuous-{name}.ckpt" for name in (15, 18, 9, "notes")] + ["step=18.ckpt"]


@pytest.mark.slow
def test_it_never_queues_behind_a_slow_store_and_a_notice_overtakes_what_is_stuck(s3, caplog):
    io, callback = AsyncS3CheckpointIO(s3.url, storage_options=s3.options), ContinuousCheckpoint(upload_interval=0)
    gate, pending = s3.proxy.hold(part_of("continuous-1.ckpt")), []

    def open_once_overtaken():
        with suppress(AssertionError):
            eventually(lambda: "continuous-12.ckpt" in s3.keys())
            pending.append("overtaken")
        gate.open()

    threading.Thread(target=open_once_overtaken).start()
    fit(
        callback, Hook(on_train_batch_end=lambda trainer: pending.append(len(io.saver.pending()))), io=io, stop_after=12
    )
    assert pending == [0, *[1] * 11, "overtaken"] and "Stopping on a notice" in caplog.text
    assert fit(ContinuousCheckpoint(), io=io, stop_after=1).steps == [(1, 5)]


@pytest.mark.slow
def test_a_notice_that_is_too_short_leaves_the_previous_checkpoint(s3, caplog):
    io = AsyncS3CheckpointIO(s3.url, storage_options=s3.options, grace=2)
    fit(ContinuousCheckpoint(), io=AsyncS3CheckpointIO(s3.url, storage_options=s3.options), stop_after=2)
    s3.proxy.hold(part_of("continuous-4"), then=RESET)
    fit(ContinuousCheckpoint(keep=1), io=io, stop_after=2)
    assert s3.keys("continuous") == ["continuous-2.ckpt"] and "was not committed in time" in caplog.text


def test_it_logs_the_interval_that_it_chose(caplog):
    io = AsyncS3CheckpointIO()
    fit(
        ContinuousCheckpoint("run", upload_interval=0, overhead=1e-6),
        Hook(on_train_batch_end=lambda _: io.wait()),
        io=io,
    )
    assert files("run") == ["continuous-1.ckpt", "continuous-21.ckpt"]
    assert caplog.text.count("so one is saved every") == 1 and "without notice loses up to" in caplog.text


def test_one_more_variable_gives_it_to_an_unchanged_script(monkeypatch, tmp_path):
    monkeypatch.setenv("LIGHTNING_ASYNC_CKPT", str(tmp_path / "run"))
    monkeypatch.setenv("LIGHTNING_ASYNC_CKPT_CONTINUOUS", "1")
    assert [len(fit().steps), len(fit().steps), len(fit(default_root_dir="other").steps)] == [21, 0, 21]
    assert Path("run/continuous-21.ckpt").exists()


@pytest.mark.parametrize(
    "arguments", [{"overhead": 0}, {"overhead": 5}, {"keep": 0}, {"keep_every": 0.5}, {"upload_interval": -1}], ids=str
)
def test_a_meaningless_argument_is_refused(arguments):
    with pytest.raises(CheckpointError, match=f"{next(iter(arguments))}=.* is not valid.* Give"):
        ContinuousCheckpoint("run", **arguments)


def test_no_directory_anywhere_is_refused_before_the_first_step():
    with pytest.raises(CheckpointError, match="has no directory"):
        fit(ContinuousCheckpoint(), model=(model := Noisy()))
    assert model.steps == []

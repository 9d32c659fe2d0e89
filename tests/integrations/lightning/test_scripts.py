"""Ordinary scripts get what they get with stock Lightning."""

import os
import threading
import time
from pathlib import Path

import fsspec
import pytest
import s3fs
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lightning_async_ckpt import AsyncS3CheckpointIO, CheckpointError
from tests.models import Hook, Model, data, fit, trainer
from tests.support import part_of, state, stock_bytes

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

VARIABLE = "LIGHTNING_ASYNC_CKPT"
SLOW = {f"{VARIABLE}_BANDWIDTH": "1MB"}  # so that a save is still pending some steps later


@pytest.fixture
def environment(monkeypatch):
    def apply(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()

    return apply


class Counting(Model):
    steps = 0

    def training_step(self, batch, index):
        self.steps += 1
        return super().training_step(batch, index)


FOLDS = {
    "dirpath": lambda fold: ([ModelCheckpoint(fold, save_last=True)], {}),
    "root": lambda fold: ([ModelCheckpoint(save_last=True)], {"default_root_dir": fold}),
    "logger": lambda fold: ([ModelCheckpoint(save_last=True)], {"logger": CSVLogger("logs", version=fold)}),
}


@pytest.mark.parametrize("named_by", FOLDS)
def test_folds_stay_separate_under_a_url_and_each_resumes(s3, environment, named_by):
    def steps(fold, epochs):
        callbacks, keywords = FOLDS[named_by](fold)
        return fit(None, *callbacks, model=Counting(), ckpt_path="last", max_epochs=epochs, **keywords).model.steps

    environment(s3.env | {VARIABLE: f"{s3.url}/run"})
    assert [steps("fold0", 1), steps("fold1", 2), steps("fold1", 3), steps("fold0", 3)] == [4, 8, 4, 8]
    assert "run/last.ckpt" in s3.keys() and sum(key.endswith("/last.ckpt") for key in s3.keys()) == 2


def test_a_job_that_stored_at_the_root_before_there_was_a_marker_resumes(s3, environment):
    environment(s3.env)
    fit(AsyncS3CheckpointIO(f"{s3.url}/run"), ModelCheckpoint(save_last=True), max_epochs=1)
    environment({VARIABLE: f"{s3.url}/run"})
    assert fit(None, ModelCheckpoint("own", save_last=True), model=Counting(), ckpt_path="last").model.steps == 8


@pytest.mark.parametrize("by", ["callback", "script"])
def test_supersede_skips_no_checkpoint_that_is_meant_to_stay(by):
    io = AsyncS3CheckpointIO(when_full="supersede", memory_budget="16MiB", bandwidth="30MB")
    own = Hook(on_train_batch_end=lambda trainer: trainer.save_checkpoint(f"run/{trainer.global_step}.ckpt"))
    callback = ModelCheckpoint("run", every_n_train_steps=1, save_top_k=-1) if by == "callback" else own
    trainer(io, callback, max_steps=8, enable_checkpointing=by == "callback").fit(Model(540), data(8, 540))
    assert len(os.listdir("run")) == 8


def test_supersede_skips_what_retention_would_remove(caplog):
    io = AsyncS3CheckpointIO(when_full="supersede", memory_budget="16MiB", bandwidth="5MB")
    callback = ModelCheckpoint("run", "{step}", every_n_train_steps=1, save_last="link")
    trainer(io, callback, max_steps=8).fit(Model(540), data(8, 540))
    assert sorted(os.listdir("run")) == ["last.ckpt", "step=8.ckpt"] and "superseded" in caplog.text
    assert torch.load("run/last.ckpt")["global_step"] == 8


@pytest.mark.parametrize("where", ["local", "s3"])
def test_a_job_that_ran_since_set_up_keeps_its_file(s3, where):
    def run(*hooks):
        folder = "run" if where == "local" else f"{s3.url}/run"
        callback = ModelCheckpoint(folder, monitor="score")
        fit(AsyncS3CheckpointIO(storage_options=s3.options), callback, *hooks, max_epochs=1)
        return os.path.basename(callback.best_model_path)

    names = []
    names.append(run(Hook(on_train_start=lambda trainer: names.append(run()))))
    assert names == ["epoch=0-step=4.ckpt", "epoch=0-step=4-v1.ckpt"]


@pytest.mark.parametrize("seen", [True, False], ids=["a_while_before", "just_before"])
def test_another_processes_file_on_s3_is_never_overwritten(s3, caplog, seen):
    def other_job(trainer):
        s3.write("run/epoch=0-step=4.ckpt", stock_bytes(state(1)))
        time.sleep(4.5 * seen)

    hook = Hook(**{"on_train_start" if seen else "on_validation_end": other_job})
    fit(AsyncS3CheckpointIO(storage_options=s3.options), hook, ModelCheckpoint(f"{s3.url}/run"), max_epochs=1)
    assert s3.keys() == ["run/epoch=0-step=4-v1.ckpt", "run/epoch=0-step=4.ckpt"]
    moved = "Its checkpoint is now" in caplog.text  # on a busy machine, either may happen
    assert s3.load(s3.keys()[not moved])["seed"] == 1 and s3.load(s3.keys()[moved])["global_step"] == 4


@pytest.mark.parametrize("where", ["local", "s3"])
def test_a_resumed_link_stays_last(s3, where):
    folder = "run" if where == "local" else f"{s3.url}/run"
    for epochs in (1, 3):
        io = AsyncS3CheckpointIO(storage_options=s3.options)
        fit(io, ModelCheckpoint(folder, save_last="link"), max_epochs=epochs, ckpt_path="last")
    names = os.listdir("run") if where == "local" else [key.removeprefix("run/") for key in s3.keys()]
    assert sorted(names) == ["epoch=2-step=12.ckpt", "last.ckpt"]
    assert io.load_checkpoint(f"{folder}/last.ckpt")["global_step"] == 12


def newest_step(folder):
    return max((torch.load(path)["global_step"] for path in Path(folder).glob("*.ckpt")), default=None)


def step_in(path):
    if not path:
        return None
    with fsspec.open(path) as file:
        return torch.load(file)["global_step"]


READERS = {
    "best_model_path": lambda trainer: step_in(trainer.checkpoint_callback.best_model_path),
    "exists": lambda trainer: max((s for s in (4, 8) if os.path.exists(f"run/step={s}.ckpt")), default=None),
    "glob": lambda trainer: newest_step("run"),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_callback_finds_its_local_checkpoint_under_the_variable(environment, reader):
    environment({VARIABLE: "1"} | SLOW)
    seen = []
    fit(
        None,
        Hook(on_train_epoch_start=lambda trainer: seen.append(READERS[reader](trainer))),
        ModelCheckpoint("run", "{step}"),
    )
    assert seen == [None, 4, 8]


@pytest.mark.parametrize("reader", READERS)
def test_a_step_finds_its_local_checkpoint_under_the_variable(environment, reader):
    class Reading(Model):
        def training_step(self, batch, index):
            if index == 0:
                seen.append(READERS[reader](self.trainer))
            return super().training_step(batch, index)

    environment({VARIABLE: "1"} | SLOW)
    seen = []
    fit(None, ModelCheckpoint("run", "{step}"), model=Reading())
    assert seen == [None, 4, 8]


@pytest.mark.parametrize(("folder", "overlaps"), [("./elsewhere", True), ("./run", False)])
def test_a_local_save_overlaps_under_the_variable_only_where_the_script_does_not_look(environment, folder, overlaps):
    environment({VARIABLE: folder} | SLOW)
    pending = []
    watch = Hook(on_train_epoch_start=lambda trainer: pending.extend(trainer.strategy.checkpoint_io.saver.pending()))
    fit(None, ModelCheckpoint("run", "{step}"), watch, max_epochs=2)
    assert bool(pending) == overlaps and os.path.exists(f"{folder}/step=8.ckpt")


def test_a_callback_finds_its_checkpoint_on_s3(s3, environment):
    environment(s3.env | SLOW)
    seen = []
    hook = Hook(on_train_epoch_start=lambda trainer: seen.append(READERS["best_model_path"](trainer)))
    fit(AsyncS3CheckpointIO(s3.url), hook, ModelCheckpoint())
    assert seen == [None, 4, 8]


@pytest.mark.parametrize("where", ["override", "on_save_checkpoint"])
def test_code_that_model_checkpoint_calls_finds_the_files_that_it_names(where):
    class Subclass(ModelCheckpoint):
        def _save_topk_checkpoint(self, trainer, metrics):
            super()._save_topk_checkpoint(trainer, metrics)
            if where == "override":
                seen.append(READERS["best_model_path"](trainer))

    class Reading(Model):
        def on_save_checkpoint(self, checkpoint):
            is_for_last = self.global_step in saved_steps
            saved_steps.add(self.global_step)
            if where == "on_save_checkpoint" and is_for_last:
                seen.append(READERS["best_model_path"](self.trainer))

    seen, saved_steps = [], set()
    fit(AsyncS3CheckpointIO(bandwidth="1MB"), Subclass("run", save_last=True), model=Reading(), max_epochs=2)
    assert seen == [4, 8]


def test_a_subclass_that_reads_no_path_waits_for_no_upload(s3):
    class Subclass(ModelCheckpoint):
        def _save_topk_checkpoint(self, trainer, metrics):
            super()._save_topk_checkpoint(trainer, metrics)
            pending.append(len(io.saver.pending()))
            if len(pending) == 2:
                gate.open()

    io, pending = AsyncS3CheckpointIO(storage_options=s3.options, memory_budget="64MiB"), []
    gate = s3.proxy.hold(part_of(".ckpt"))
    watchdog = threading.Timer(20, gate.open)
    watchdog.start()
    fit(io, Subclass(s3.url, save_top_k=-1), max_epochs=2)
    watchdog.cancel()
    assert pending == [1, 2]


def test_a_subclass_decides_what_is_last(environment):
    class Own(ModelCheckpoint):
        def _find_last_checkpoints(self, trainer):
            return {str(path) for path in Path("run").glob("step=4.ckpt")}

    environment({VARIABLE: "1"})
    runs = [fit(None, Own("run", "{step}", save_top_k=-1), model=Counting(), ckpt_path="last") for _ in range(2)]
    assert [made.model.steps for made in runs] == [12, 8]


def test_a_fit_that_fails_before_its_first_save_leaves_no_folder(environment):
    environment({VARIABLE: "1"})
    with pytest.raises(ZeroDivisionError):
        fit(None, Hook(on_train_start=lambda trainer: 1 / 0), ModelCheckpoint("deep/run"))
    assert os.listdir() == []


def test_a_url_variable_without_the_variable_is_not_silent(environment, caplog):
    environment({f"{VARIABLE}_URL": "elsewhere"})
    fit(AsyncS3CheckpointIO(), max_epochs=1)
    assert "has no effect" not in caplog.text and os.listdir("elsewhere")
    fit(None, max_epochs=1)
    assert f"{VARIABLE}_URL has no effect" in caplog.text


def test_a_relative_dirpath_beside_a_filesystem_is_refused_unless_it_is_a_local_folder(s3, caplog):
    def plugin():
        return AsyncS3CheckpointIO(filesystem=s3fs.S3FileSystem(**s3.options))

    with pytest.raises(CheckpointError, match=f"write dirpath='{s3.url}/run'"):
        fit(plugin(), ModelCheckpoint(f"{s3.name}/run"))
    assert s3.proxy.requests == [] and os.listdir() == []
    os.makedirs("no-such-bucket/run")
    for folder in (f"{s3.url}/run", "no-such-bucket/run"):
        fit(plugin(), ModelCheckpoint(folder), max_epochs=1)
    assert s3.keys() == ["run/epoch=0-step=4.ckpt"] and os.listdir("no-such-bucket/run") == ["epoch=0-step=4.ckpt"]
    assert caplog.text.count("go to the local folder") == 1


def test_lightnings_default_folder_beside_a_filesystem_is_not_ambiguous(s3, caplog):
    made = trainer(AsyncS3CheckpointIO(filesystem=s3fs.S3FileSystem(**s3.options)), max_epochs=1)
    made.validate(Model(), data(), verbose=False)
    made.fit(Model(), data())
    assert os.listdir("checkpoints") == ["epoch=0-step=4.ckpt"] and "go to the local folder" not in caplog.text


@pytest.mark.parametrize("typed", [Path("s3://bucket/run"), "s3:bucket/run"], ids=str)
def test_a_dirpath_that_has_lost_its_url_is_refused(typed):
    with pytest.raises(CheckpointError, match="mistyped URL"):
        fit(AsyncS3CheckpointIO(), ModelCheckpoint(typed))
    assert os.listdir() == []


def test_a_file_name_may_start_with_a_dot(s3):
    fit(AsyncS3CheckpointIO(s3.url, storage_options=s3.options), ModelCheckpoint(filename="./{epoch}"))
    assert s3.keys() == ["epoch=2.ckpt"] and any(map(part_of("epoch=0"), s3.proxy.requests))

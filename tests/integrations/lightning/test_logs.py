"""A restarted run goes on with its log."""

import csv
import shutil
import struct
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from lightning import Fabric
from lightning.fabric import loggers as fabric_loggers
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger
from tensorboardX.proto.event_pb2 import Event

from lightning_async_ckpt import AsyncS3CheckpointIO, ContinuousCheckpoint
from tests.models import Hook, Model, data, trainer
from tests.support import new_process, offline_wandb

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


class KilledError(Exception):
    pass


class Logging(Model):
    def __init__(self, scratch):
        super().__init__()
        self.save_hyperparameters()

    def training_step(self, batch, index):
        self.log("loss", loss := super().training_step(batch, index), on_epoch=True)
        return loss


def fit(logger, stop_at=None, die_at=None, folder="run", scratch="a", more=()):
    """Three epochs of four steps. It saves the step to `stop_at`, and its last."""
    new_process()
    callback = ContinuousCheckpoint(folder, upload_interval=3600)

    def after_batch(made):
        if made.global_step == stop_at:
            callback.save_and_stop()
        if made.global_step == die_at:
            raise KilledError

    hook = Hook(on_train_batch_end=after_batch)
    made = trainer(None, hook, callback, *more, logger=logger, log_every_n_steps=1, enable_checkpointing=bool(more))
    with suppress(SystemExit, KilledError):
        made.fit(Logging(scratch), data(), data())
    return logger


def rows(folder, name="metrics.csv"):
    """Without the package's own figures."""
    with open(Path(folder, name), newline="") as file:
        found = [{key: value for key, value in row.items() if value} for row in csv.DictReader(file)]
    return [row for row in found if not any(key.startswith("checkpoint/") for key in row)]


@pytest.mark.parametrize(("version", "stop_at"), [(None, 4), ("fixed", 6)])
def test_a_csv_log_is_that_of_the_unbroken_run(version, stop_at):
    unbroken = rows(fit(CSVLogger("unbroken"), folder="other").log_dir)
    folder = fit(CSVLogger("logs", version=version), stop_at=stop_at).log_dir
    with open(Path(folder, "metrics.csv"), "a") as file:
        file.write("1,0.5")  # as a kill may leave it
    die_after_a_resume(CSVLogger("logs", version=version))
    for keywords in ({"stop_at": 7}, {}, {}):  # the last finds the run finished
        fit(CSVLogger("logs", version=version), **keywords)
    assert list(Path("logs/lightning_logs").iterdir()) == [Path(folder)]
    assert rows(folder) == unbroken
    assert "9" in {row["step"] for row in rows(folder, "undone.csv")}


def die_after_a_resume(logger):
    """Nothing that it trains is stored."""
    before = set(Path("run").glob("*.ckpt"))
    shutil.copytree("run", "kept", dirs_exist_ok=True)
    fit(logger, die_at=11)
    for path in set(Path("run").glob("*.ckpt")) - before:
        path.unlink()
    shutil.copytree("kept", "run", dirs_exist_ok=True)


def test_a_log_of_another_run_is_left_alone(caplog):
    own = fit(CSVLogger("logs"), stop_at=2).log_dir
    shutil.copytree("run", "copy")
    before = rows(own)
    assert fit(CSVLogger("logs"), folder="copy").version == 1 and rows(own) == before
    shutil.rmtree("logs")  # on another machine, where another run has had version_0
    before = rows(fit(CSVLogger("logs"), folder="other").log_dir)
    assert fit(CSVLogger("logs")).version == 1 and rows(own) == before
    assert "CSVLogger logs to 1, and the run's earlier steps are in 0" in caplog.text


def test_tensorboard_is_told_which_steps_are_done_again():
    folder = fit(TensorBoardLogger("logs", filename_suffix=".0"), stop_at=6).log_dir
    assert fit(TensorBoardLogger("logs", filename_suffix=".1")).log_dir == folder
    records, events = next(Path(folder).glob("events.*.1")).read_bytes(), []
    while records:
        (size,) = struct.unpack_from("<Q", records)
        events.append(Event.FromString(records[12 : 12 + size]))
        records = records[16 + size :]
    losses = [event.step for event in events if any(value.tag == "loss_step" for value in event.summary.value)]
    assert {event.step for event in events if event.HasField("session_log")} == {6} and losses == list(range(6, 12))


def test_mlflow_goes_on_in_its_run_unless_that_is_gone(tmp_path, monkeypatch, caplog):
    def start(**keywords):
        return fit(
            MLFlowLogger(tracking_uri=f"file:{tmp_path}/mlruns"), folder=None, more=[ModelCheckpoint()], **keywords
        )

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("LIGHTNING_ASYNC_CKPT", str(tmp_path / "run"))
    first, second = start(stop_at=3), start(stop_at=6, scratch="b")
    client = first.experiment
    assert [run.info.run_id for run in client.search_runs([first.experiment_id])] == [second.run_id]
    assert sorted(each.step for each in client.get_metric_history(first.run_id, "loss_step")) == list(range(6))
    client.delete_run(first.run_id)
    third = start()
    assert third.run_id != first.run_id and f"cannot go on with run {first.run_id}" in caplog.text
    assert client.get_run(third.run_id).info.status == "FINISHED"


def test_wandb_goes_on_in_its_run(tmp_path, monkeypatch):
    ids = []
    with offline_wandb(tmp_path, monkeypatch) as wandb:
        for keywords in ({"stop_at": 3}, {}, {"folder": "other"}):
            ids.append(fit(WandbLogger(), **keywords).version)
            wandb.finish()
    assert ids[0] == ids[1] != ids[2]


def test_a_fabric_loop_has_one_log_with_each_step_once():
    def start(stop_at=None, die_at=None):
        logger, io = fabric_loggers.CSVLogger("logs"), AsyncS3CheckpointIO("run")
        fabric = Fabric(accelerator="cpu", plugins=[io], loggers=logger)
        batches = io.continuous(fabric, {"net": fabric.setup(torch.nn.Linear(1, 1))}, data(), steps=8)
        with suppress(SystemExit, KilledError):
            for _ in batches:
                fabric.log("done", batches.step + 1, step=batches.step)
                if batches.step + 1 == stop_at:
                    batches.save_and_stop()
                if batches.step + 1 == die_at:
                    logger.save()
                    raise KilledError
        io.wait()

    start(stop_at=3), start(die_at=4), start()
    assert [int(row["done"]) for row in rows("logs/lightning_logs/version_0")] == list(range(1, 9))

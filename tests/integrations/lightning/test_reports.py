"""Hooks, loggers and progress."""

import csv
import io
import json
import sys
import threading
from pathlib import Path

import lightning as L
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger

from harness.proxy import Reply
from lightning_async_ckpt import AsyncS3CheckpointIO, CheckpointError
from tests.models import Hook, fit
from tests.support import eventually, part_of

pytestmark = pytest.mark.filterwarnings("ignore")


class Listener(L.Callback):
    def __init__(self):
        self.heard = []

    def on_checkpoint_committed(self, trainer, module, ticket):
        self.heard.append((ticket, threading.current_thread()))

    on_checkpoint_failed = on_checkpoint_committed


@pytest.mark.slow
def test_hooks_hear_of_each_commit_and_failure_on_the_training_thread(s3):
    plugin, listener, tickets = AsyncS3CheckpointIO(storage_options=s3.options, on_error="warn"), Listener(), []
    plugin.saver.add_hook(tickets.append)
    s3.proxy.spoil(part_of("step=8"), Reply(403, "AccessDenied"))
    made = fit(plugin, listener, ModelCheckpoint(s3.url, "{step}"))
    made.save_checkpoint(f"{s3.url}/after.ckpt")
    assert listener.heard == [(ticket, threading.current_thread()) for ticket in tickets]
    assert [(t.step, t.state) for t in tickets] == [
        (4, "committed"),
        (8, "failed"),
        (12, "committed"),
        (12, "committed"),
    ]
    assert tickets[-1].total_size == len(s3.read("after.ckpt")) and "access denied" in str(tickets[1].error)
    assert all(ticket.started_at < ticket.ended_at and ticket.pause > 0 for ticket in tickets)


@pytest.mark.slow
def test_a_hook_hears_of_a_failure_before_it_is_raised(s3):
    s3.proxy.spoil(part_of(".ckpt"), Reply(403, "AccessDenied"))
    with pytest.raises(CheckpointError):
        fit(AsyncS3CheckpointIO(s3.url, storage_options=s3.options), listener := Listener(), max_epochs=1)
    assert [ticket.state for ticket, _ in listener.heard] == ["failed"]


def test_the_logger_sees_saves_that_are_stuck(s3):
    gate = s3.proxy.hold(part_of(".ckpt"))
    opener = Hook(on_train_batch_start=lambda trainer: trainer.global_step == 11 and gate.open())
    fit(AsyncS3CheckpointIO(s3.url, storage_options=s3.options), opener, logger=CSVLogger("."), log_every_n_steps=2)
    with open(next(Path().rglob("metrics.csv"))) as file:
        rows = [row for row in csv.DictReader(file) if row["checkpoint/pending"]]
    assert [(row["step"], row["checkpoint/pending"]) for row in rows[:3]] == [("6", "1"), ("8", "1"), ("10", "2")]
    ages = [float(row["checkpoint/last_commit_age_s"]) for row in rows[:3]]
    assert ages == sorted(ages) and rows[-1]["checkpoint/pending"] == "0"


@pytest.mark.slow
def test_mlflow_gets_references_and_another_logger_a_warning(s3, monkeypatch, caplog):
    class Uploading(CSVLogger):
        def after_save_checkpoint(self, callback):
            """As W&B's, which skips what is not a local file."""

    for name, value in (s3.env | {"LIGHTNING_ASYNC_CKPT": s3.url, "MLFLOW_ALLOW_FILE_STORE": "true"}).items():
        monkeypatch.setenv(name, value)
    mlflow, other = MLFlowLogger(tracking_uri="file:mlruns", log_model=True), Uploading(".")
    other._log_model = True
    fit(None, callback := ModelCheckpoint("own", save_last=True), logger=[mlflow, other])
    tags = mlflow.experiment.get_run(mlflow.run_id).data.tags
    assert (tags["checkpoint.best"], tags["checkpoint.last"]) == (callback.best_model_path, f"{s3.url}/last.ckpt")
    assert json.loads(next(Path("mlruns").rglob("checkpoints.json")).read_text())["last"] == f"{s3.url}/last.ckpt"
    assert caplog.text.count("Uploading logs only local checkpoints") == 1


@pytest.mark.slow
@pytest.mark.parametrize(("is_terminal", "is_enabled"), [(True, True), (True, False), (False, True)])
def test_a_bar_shows_only_on_a_terminal_that_wants_it(s3, monkeypatch, caplog, is_terminal, is_enabled):
    monkeypatch.setattr(sys, "stderr", stderr := type("Stream", (io.StringIO,), {"isatty": lambda self: is_terminal})())
    gate = s3.proxy.hold(part_of(".ckpt"))

    def open_once_it_shows():
        eventually(lambda: "Uploading checkpoints" in stderr.getvalue() + caplog.text)
        gate.open()

    threading.Thread(target=open_once_it_shows).start()
    fit(AsyncS3CheckpointIO(s3.url, storage_options=s3.options), max_epochs=1, enable_progress_bar=is_enabled)
    has_bar = is_terminal and is_enabled
    assert ("\rUploading checkpoints" in stderr.getvalue()) == has_bar != ("Uploading checkpoints: " in caplog.text)

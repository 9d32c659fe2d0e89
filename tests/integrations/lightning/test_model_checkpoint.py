"""ModelCheckpoint does with the plugin, locally and on S3, what it does in stock Lightning."""

import os
import threading
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner

from harness.proxy import Reply
from lightning_async_ckpt import AsyncS3CheckpointIO, CheckpointError, CorruptCheckpointError
from tests.models import Hook, Model, data, essentials, fit, trainer
from tests.support import assert_same, part_of

pytestmark = pytest.mark.filterwarnings("ignore")

CONFIGURATIONS = {
    "default": [{}],
    "top_k": [{"monitor": "score", "save_top_k": 2, "save_last": True}],
    "link": [{"monitor": "score", "save_last": "link"}],
    "same_name": [{"filename": "model", "save_top_k": -1}],
    "overwrite": [{"filename": "model", "save_top_k": -1, "enable_version_counter": False}],
    "subfolders": [{"filename": "e{epoch}/model", "every_n_train_steps": 2, "save_top_k": -1}],
    "several": [{"monitor": "score", "filename": "best"}, {"every_n_train_steps": 3, "save_last": True}],
}


def plugin(s3, **settings):
    return AsyncS3CheckpointIO(storage_options=s3.options, **settings)


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file())


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_the_same_files_remain_as_with_stock_lightning(s3, name):
    def run(io, folder, *hooks):
        callbacks = [ModelCheckpoint(folder, **keywords) for keywords in CONFIGURATIONS[name]]
        fit(io, *callbacks, *hooks, max_epochs=5)
        return [os.path.basename(path) for cb in callbacks for path in (cb.best_model_path, cb.last_model_path)]

    # No upload ends until training has, so every decision is made while saves are pending.
    gate = s3.proxy.hold(part_of(".ckpt"))
    opener = Hook(on_train_epoch_end=lambda trainer: trainer.current_epoch == 4 and gate.open())
    expected = run(None, "stock")
    assert run(AsyncS3CheckpointIO(), "local") == expected
    assert run(plugin(s3, memory_budget="64MiB"), f"{s3.url}/run", opener) == expected
    assert files("local") == files("stock") == [key.removeprefix("run/") for key in s3.keys()]
    for file in files("stock"):
        stock = essentials(torch.load(f"stock/{file}"))
        assert_same(essentials(torch.load(f"local/{file}")), stock)
        assert_same(essentials(s3.load(f"run/{file}")), stock)
    assert os.path.islink("local/last.ckpt") == (name == "link")


@pytest.mark.slow
def test_no_storage_call_is_made_on_the_training_thread(s3):
    gates = []
    hook = Hook(
        on_train_start=lambda trainer: gates.append(s3.proxy.hold(lambda request: True)),
        on_train_epoch_end=lambda trainer: trainer.current_epoch == 2 and gates[0].open(),
    )
    checkpoint = ModelCheckpoint(filename="model", monitor="score", save_top_k=2, save_last="link")
    watchdog = threading.Timer(100, lambda: gates.append(gates[0].open()))
    watchdog.start()
    fit(plugin(s3, url=f"{s3.url}/run"), hook, checkpoint)
    watchdog.cancel()
    assert len(gates) == 1 and len(s3.keys()) == 3


def test_resuming_from_last_continues_bit_for_bit(s3):
    def run(epochs):
        return fit(plugin(s3), ModelCheckpoint(f"{s3.url}/run", save_last=True), max_epochs=epochs, ckpt_path="last")

    run(2)
    resumed = run(4)
    assert resumed.ckpt_path == f"{s3.url}/run/last.ckpt"
    assert_same(resumed.model.state_dict(), fit(max_epochs=4).model.state_dict())
    assert s3.keys() == ["run/epoch=3-step=16.ckpt", "run/last.ckpt"]


@pytest.mark.slow
@pytest.mark.parametrize("spoil", ["truncate", "flip"])
def test_a_bad_last_falls_back_to_the_newest_whole_one_and_says_so(s3, caplog, spoil):
    def run():
        return fit(plugin(s3), ModelCheckpoint(f"{s3.url}/run", save_last=True, save_top_k=-1), ckpt_path="last")

    run()
    for key in ("run/last.ckpt", "run/epoch=2-step=12.ckpt"):
        s3.flip_bit(key) if spoil == "flip" else s3.write(key, s3.read(key)[:-999])
    assert run().ckpt_path == f"{s3.url}/run/epoch=1-step=8.ckpt"
    assert "last.ckpt is" in caplog.text and "Falling back to" in caplog.text


def test_a_bad_last_with_nothing_else_never_trains_from_scratch(s3):
    s3.write("run/last.ckpt", b"PK\x03\x04 and no more")
    with pytest.raises(CorruptCheckpointError, match="no other whole checkpoint"):
        fit(plugin(s3), ModelCheckpoint(f"{s3.url}/run"), ckpt_path="last")


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["run1", "run2"])
def test_the_checkpoint_resumed_from_stays(s3, folder):
    fit(plugin(s3), ModelCheckpoint(f"{s3.url}/run1"), max_epochs=1)
    fit(plugin(s3), ModelCheckpoint(f"{s3.url}/{folder}"), ckpt_path=f"{s3.url}/run1/epoch=0-step=4.ckpt")
    assert s3.keys() == ["run1/epoch=0-step=4.ckpt", f"{folder}/epoch=2-step=12.ckpt"]


@pytest.mark.slow
def test_fit_validate_fit_then_test_on_one_plugin(s3):
    io, model = plugin(s3, url=f"{s3.url}/run"), Model()
    made = fit(io, ModelCheckpoint(monitor="score"), model=model, max_epochs=2)
    assert io.saver.uploader_pids() == []
    made.validate(model, data(), verbose=False)
    made.fit_loop.max_epochs = 5
    made.fit(model, data(), data())
    made.test(model, data(), ckpt_path="best", verbose=False)
    assert s3.keys() == ["run/epoch=3-step=16.ckpt"]
    assert_same(model.state_dict(), s3.load("run/epoch=3-step=16.ckpt")["state_dict"])
    made.save_checkpoint(f"{s3.url}/after.ckpt")  # outside fit, it returns once committed
    assert "after.ckpt" in s3.keys() and io.saver.uploader_pids() == []


@pytest.mark.slow
def test_an_exception_lands_its_checkpoint_and_the_next_run_resumes_from_it(s3):
    crash = Hook(on_train_batch_end=lambda trainer: 1 / (trainer.global_step - 6))
    with pytest.raises(ZeroDivisionError):
        fit(plugin(s3), OnExceptionCheckpoint(f"{s3.url}/run"), crash)
    assert s3.load("run/on_exception.ckpt")["global_step"] == 6
    assert fit(plugin(s3), OnExceptionCheckpoint(f"{s3.url}/run")).ckpt_path == f"{s3.url}/run/on_exception.ckpt"
    assert s3.keys() == []


def test_a_failed_save_is_raised_within_a_step_and_its_predecessor_stays(s3):
    io, failed_at = plugin(s3), []
    gate = s3.proxy.hold(part_of("step=8"), then=Reply(403, "AccessDenied"))

    def let_it_fail(trainer):
        if trainer.global_step == 9:
            gate.await_request()
            gate.open()
            io.last_ticket.ended.wait()
            failed_at.append(trainer)

    with pytest.raises(CheckpointError, match="step=8.ckpt: access denied.*last committed checkpoint is .*step=4.ckpt"):
        fit(io, ModelCheckpoint(f"{s3.url}/run"), Hook(on_train_batch_start=let_it_fail), max_epochs=9)
    assert failed_at[0].global_step == 10 and s3.keys() == ["run/epoch=0-step=4.ckpt"]


class UploadingLogger(CSVLogger):
    def __init__(self):
        super().__init__("logs")
        self.steps = []

    def after_save_checkpoint(self, checkpoint_callback):
        self.steps.append(torch.load(checkpoint_callback.best_model_path)["global_step"])


def test_a_logger_hears_of_a_checkpoint_that_commits_during_the_next_save():
    io, logger = AsyncS3CheckpointIO(bandwidth="1MB"), UploadingLogger()
    await_earlier = Hook(on_save_checkpoint=lambda trainer: [ticket.wait() for ticket in io.saver.pending()])
    fit(io, ModelCheckpoint("run", every_n_train_steps=1), await_earlier, logger=logger, max_epochs=1)
    assert logger.steps == [1, 2, 3, 4]


def test_loggers_see_committed_files_and_get_the_figures(caplog):
    logger = UploadingLogger()
    fit(AsyncS3CheckpointIO(), ModelCheckpoint("run", every_n_train_steps=1), logger=logger)
    assert logger.steps == list(range(1, 13)) and files("run") == ["epoch=2-step=12.ckpt"]
    header, *rows = Path(logger.log_dir, "metrics.csv").read_text().splitlines()
    column = header.split(",").index("checkpoint/pause_s")
    steps = [int(row.split(",")[header.split(",").index("step")]) for row in rows if row.split(",")[column]]
    assert steps == list(range(1, 13))
    assert sum("paused" in line and "/s)" in line for line in caplog.messages) == 12


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bucket": "no-such-bucket"}, "bucket 'no-such-bucket' does not exist"),
        ({"endpoint_url": "http://127.0.0.1:1"}, "no answer from http://127.0.0.1:1"),
        ({"secret": "wrong-secret"}, "rejected the credentials: SignatureDoesNotMatch"),
        ({"key": "wrong-key"}, "rejected the credentials: InvalidAccessKeyId"),
        ({"key": None, "secret": None}, "no complete credentials"),
        ({"deny": "Put"}, "Grant s3:PutObject"),
        ({"deny": "Get"}, "Grant s3:GetObject"),
        ({"deny": "List"}, "Grant s3:ListBucket"),
        ({"deny": "Delete"}, "Grant s3:DeleteObject"),
        ({"deny": "UploadPart"}, "Grant s3:PutObject"),
        ({"deny": "Abort"}, "Grant s3:AbortMultipartUpload"),
    ],
    ids=str,
)
def test_a_wrong_destination_fails_before_the_first_step(s3, change, message):
    change = dict(change)
    bucket, denied = change.pop("bucket", s3.name), change.pop("deny", None)
    s3.proxy.spoil(lambda request: request.operation == denied, Reply(403, "AccessDenied"))
    made = trainer(AsyncS3CheckpointIO(f"s3://{bucket}/run", storage_options=s3.options | change))
    with pytest.raises(CheckpointError, match=message) as caught:
        made.fit(Model(), data())
    assert made.global_step == 0 and "wrong-secret" not in str(caught.value)


def test_forked_dataloader_workers_and_the_tuner(s3):
    made, model = trainer(plugin(s3, url=f"{s3.url}/run")), Model()
    model.lr = 0.1
    Tuner(made).lr_find(model, data(), num_training=5)
    made.fit(model, data(num_workers=2, multiprocessing_context="fork"))
    assert s3.keys() == ["run/epoch=2-step=12.ckpt"] and not list(Path().glob(".lr_find*"))


@pytest.mark.slow
def test_best_and_last_are_copied_and_uploaded_once(s3):
    io, leased = plugin(s3), []
    gate = s3.proxy.hold(part_of(".ckpt"))
    model = Model(width=2200)

    def measure(trainer):
        leased.append(sum(lease.size for lease in io.saver.operations.channel.arena._leases))
        gate.open()

    made = trainer(io, ModelCheckpoint(f"{s3.url}/run", every_n_train_steps=1, save_last=True), max_steps=1)
    model.on_train_batch_end = lambda *arguments: measure(made)
    made.fit(model, data(width=2200))
    size = len(s3.read("run/last.ckpt"))
    assert leased[0] < 1.01 * size and s3.proxy.bytes_sent() < 1.05 * size
    assert_same(essentials(s3.load("run/last.ckpt")), essentials(s3.load("run/epoch=0-step=1.ckpt")))

"""A run keeps its last good state, and resumes only itself. tests/faults has the same with real launchers."""

import json
import math
import os
import shutil
import socket
import time
from pathlib import Path

import pytest
import torch
from lightning.fabric import Fabric
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner

from harness import forks
from harness.proxy import RESET
from lightning_async_ckpt import AsyncS3CheckpointIO, CheckpointError, ContinuousCheckpoint
from lightning_async_ckpt.checkpointer.policies.budget import Budget
from lightning_async_ckpt.cli.main import main
from lightning_async_ckpt.errors import OvertakenError
from tests.integrations.lightning.test_continuous import files, fit
from tests.models import Hook, Model, data, trainer
from tests.noisy import Noisy, seed, shuffled
from tests.support import assert_same, new_process, part_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def run(stop_after=None, *callbacks, folder="run", policy=None, **keywords):
    return fit(ContinuousCheckpoint(folder, **(policy or {})), *callbacks, stop_after=stop_after, **keywords)


def steps(folder="run"):
    return sorted(int(name.split("-")[1].removesuffix(".ckpt")) for name in files(folder))


def first_step(model):
    epoch, index = model.steps[0]
    return 7 * epoch + index


@pytest.fixture
def every_step(monkeypatch):
    """Gives the callbacks with which each step is committed before the next begins."""
    monkeypatch.setattr(Budget, "interval", 0.0)
    return lambda io: (
        ContinuousCheckpoint(io.saver.settings.url, upload_interval=0),
        Hook(on_train_batch_start=lambda _: io.wait()),
    )


@pytest.mark.parametrize("spill_dir", [None, "tier"])
@pytest.mark.parametrize("victim", ["parameter", "optimizer"])
def test_a_run_that_diverges_keeps_its_last_good_state(caplog, every_step, spill_dir, victim):
    def spoil(trainer):
        if trainer.global_step == 10:
            parameter = next(trainer.model.parameters())
            tensor = parameter.data if victim == "parameter" else trainer.optimizers[0].state[parameter]["exp_avg_sq"]
            tensor[-1, -1] = math.nan if victim == "parameter" else math.inf

    io = AsyncS3CheckpointIO("run", spill_dir=spill_dir)
    assert len(fit(*every_step(io), Hook(on_train_batch_end=spoil), io=io).steps) == 21
    assert steps() == [8, 9] and caplog.text.count("is not finite") == 1
    assert "A restart goes on from step 9" in caplog.text
    resumed = run(io=AsyncS3CheckpointIO(spill_dir=spill_dir))
    assert first_step(resumed) == 9
    assert_same(resumed.state_dict(), fit().state_dict())


def test_infinities_that_are_meant_do_not_stop_the_saves():
    model = Noisy()
    model.register_buffer("mask", torch.tensor([-math.inf, math.nan]))
    model.frozen = torch.nn.Parameter(torch.tensor([math.nan]), requires_grad=False)
    model.transitions = torch.nn.Parameter(torch.tensor([0.0, -math.inf]))
    run(3, ModelCheckpoint("own", monitor="score"), model=model)
    assert steps() == [3]


@pytest.mark.parametrize("on_error", ["raise", "warn"])
def test_a_job_that_has_been_overtaken_stops_and_changes_nothing(s3, every_step, on_error):
    def stored():
        return {key: s3.read(key) for key in s3.keys() if not key.endswith(".pulse")}  # it says how it has ended

    def other_job_runs_on(trainer):
        if trainer.global_step == 4:
            io.wait()
            run(12, folder=None, io=AsyncS3CheckpointIO(s3.url, storage_options=s3.options))
            left.update(stored())

    io, left = AsyncS3CheckpointIO(s3.url, storage_options=s3.options, on_error=on_error), {}
    own = ModelCheckpoint(s3.url, every_n_train_steps=1)
    with pytest.raises(OvertakenError, match=f"a job on {socket.gethostname()} has taken over"):
        fit(*every_step(io), own, Hook(on_train_batch_start=other_job_runs_on), io=io)
    assert left and stored() == left


def test_neither_a_clock_nor_a_late_file_decides_what_is_newest(monkeypatch):
    real = time.time
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: real() + 300)
        run(2)
    shutil.copy("run/continuous-2.ckpt", "late")
    run(3), run(3)
    shutil.copy("late", "run/continuous-2.ckpt")
    assert first_step(run(1)) == 8 and steps() == [8, 9]


def test_ckpt_path_is_where_a_run_begins_and_the_same_command_goes_on(caplog):
    fit(None, ModelCheckpoint("base", "base"), max_epochs=1)
    assert first_step(run(3, ckpt_path="base/base.ckpt")) == 7
    assert first_step(run(2, ckpt_path="base/base.ckpt")) == 10
    shutil.move("base", "downloaded-again")
    assert first_step(run(2, ckpt_path="base/base.ckpt")) == 12
    assert first_step(run(2, ckpt_path="downloaded-again/base.ckpt")) == 14
    assert "a new run starts" not in caplog.text


def test_a_rollback_leaves_the_abandoned_line_and_its_starting_point(capsys):
    run(3), run(3)
    before = {name: Path("run", name).read_bytes() for name in files("run")}
    starts = [first_step(run(1, ckpt_path="run/continuous-3.ckpt")) for _ in range(4)]
    assert starts == [3, 4, 5, 6] and first_step(run(1)) == 7
    assert steps() == [3, 6, 7, 8] and all(Path("run", name).read_bytes() == was for name, was in before.items())
    capsys.readouterr()
    assert main(["gc", ".", "--delete", "--json"]) == 0
    kept = {Path(entry["url"]).name: entry["reason"] for entry in json.loads(capsys.readouterr().out)["kept"]}
    assert kept == {"continuous-3.ckpt": "starting point", "continuous-6.ckpt": "abandoned line"}
    assert steps() == [3, 6, 7, 8]


def test_a_script_that_passes_the_newest_checkpoint_itself_piles_up_nothing():
    run(2)
    for _ in range(3):
        run(2, ckpt_path=f"run/continuous-{steps()[-1]}.ckpt")
    assert steps() == [6, 8]


@pytest.mark.parametrize("damage", ["bit", "cut"])
def test_a_damaged_checkpoint_does_not_count_towards_keep(damage):
    run(2), run(6)
    stored = bytearray((path := Path("run/continuous-8.ckpt")).read_bytes())
    stored[len(stored) // 3] ^= 1
    path.write_bytes(stored if damage == "bit" else stored[:1000])
    assert first_step(run(2)) == 2 and steps() == [2, 4, 8]
    assert first_step(run(2)) == 4 and steps() == [4, 6, 8]


def test_a_milestone_stays_one_when_a_start_forgets_keep_every():
    run(5, policy={"keep": 1, "keep_every": 4}), run(4, policy={"keep": 1, "keep_every": 4})
    run(1, policy={"keep": 1}), run(1, policy={"keep": 1})
    assert steps() == [5, 9, 11]


def test_a_save_that_has_failed_does_not_count_as_stored(s3, every_step, caplog):
    io = AsyncS3CheckpointIO(s3.url, storage_options=s3.options, on_error="warn", retry_timeout=0)
    s3.proxy.spoil(part_of("continuous-6.ckpt"), RESET)
    fit(*every_step(io), io=io, max_epochs=1)
    assert s3.keys("continuous") == ["continuous-5.ckpt", "continuous-7.ckpt"] and "Could not save" in caplog.text


class Tuned(Model):
    def __init__(self, lr=0.01, width=96, dropout=0.1, log_dir="a", num_workers=0, token="secret"):
        super().__init__(width)
        self.save_hyperparameters()
        self.rates = []

    def training_step(self, batch, index):
        self.rates.append(self.optimizers().param_groups[0]["lr"])
        return super().training_step(batch, index)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 / (1 + epoch))]


def tune(epochs=1, number=0, policy=None, folder="run", is_restart=True, **hyperparameters):
    if is_restart:
        new_process()
    model = Tuned(**hyperparameters)
    seed(number)
    callbacks = [ContinuousCheckpoint(folder, **(policy or {}))] if folder else []
    loader = data(width=model.hparams.width)
    trainer(None, *callbacks, max_epochs=epochs, enable_checkpointing=False).fit(model, loader)
    return model


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"lr": 0.02}, "lr was 0.01, and is now 0.02"),
        ({"lr": 0.02, "epochs": 2}, "lr was 0.01, and is now 0.02"),
        ({"width": 8, "epochs": 2}, r"net.\*.weight was .*\[96, 96\].*, and is now .*\[8, 8\]"),
        ({"dropout": 0.2}, "dropout was 0.1, and is now 0.2"),
        ({"token": "other"}, "token has changed"),
        ({"number": 1}, "the seed was 0, and is now 1"),
    ],
)
def test_another_experiment_is_refused_with_nothing_changed(changes, named):
    tune()
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    with pytest.raises(CheckpointError, match=f"{named}.*another folder.*allow_changes=True"):
        tune(**changes)
    assert {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()} == before
    assert not any(b"secret" in stored for path, stored in before.items() if path.suffix == ".json")


def test_a_restart_that_differs_innocently_goes_on(caplog, monkeypatch):
    tune()
    monkeypatch.setattr(socket, "gethostname", lambda: "another")
    assert tune(log_dir="logs/12-30", num_workers=8).rates == []
    assert len(tune(epochs=2, number=5, dropout=0.3).rates) == 4
    assert "the seed was 0, and is now 5; dropout was 0.1, and is now 0.3" in caplog.text
    assert tune(epochs=2, number=5, dropout=0.3).rates == []


def test_allow_changes_applies_the_new_rate_and_a_job_that_saved_nothing_changes_nothing(monkeypatch):
    tune()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Tuned, "training_step", lambda *_: 1 / 0)
        tune(epochs=3, lr=0.06, policy={"allow_changes": True})
    with pytest.raises(CheckpointError, match="lr was 0.01"):
        tune(epochs=3, lr=0.06)
    monkeypatch.setenv("LIGHTNING_ASYNC_CKPT_ALLOW_CHANGES", "1")
    assert tune(epochs=3, lr=0.06).rates == pytest.approx([0.03] * 4 + [0.02] * 4)
    monkeypatch.delenv("LIGHTNING_ASYNC_CKPT_ALLOW_CHANGES")
    assert tune(epochs=4, lr=0.06).rates == pytest.approx([0.015] * 4)


def folds(interrupted=None):
    new_process(), seed(0)
    models = []
    for fold in range(3):
        models.append(model := Noisy())
        stop = Hook(on_train_batch_end=lambda t: t.global_step == 3 and t.callbacks[1].save_and_stop())
        try:
            trainer(None, *[stop] * (fold == interrupted), max_epochs=1).fit(model, shuffled())
        except SystemExit:
            break
    return models


def test_under_the_variable_each_fold_trains_and_resumes_itself(monkeypatch, tmp_path, caplog):
    unbroken = folds()
    monkeypatch.setenv("LIGHTNING_ASYNC_CKPT", str(tmp_path / "run"))
    monkeypatch.setenv("LIGHTNING_ASYNC_CKPT_CONTINUOUS", "1")
    assert [len(model.steps) for model in folds(interrupted=1)] == [7, 3]
    resumed = folds()
    assert [len(model.steps) for model in resumed] == [0, 4, 7] and caplog.text.count("a new run starts") == 3
    assert_same([model.state_dict() for model in resumed], [model.state_dict() for model in unbroken])
    assert all(Path("run", folder, "continuous-7.ckpt").exists() for folder in ("", "fit-2", "fit-3"))


def test_a_folder_that_the_script_names_is_one_run():
    tune()
    with pytest.raises(CheckpointError, match="Give each fold or stage a folder of its own"):
        tune(is_restart=False)
    assert len(tune(epochs=2, is_restart=False).rates) == 4


def test_a_fit_after_an_interrupted_one_resumes_as_in_a_notebook(monkeypatch, tmp_path):
    monkeypatch.setenv("LIGHTNING_ASYNC_CKPT", str(tmp_path / "run"))
    run(3, folder=None)
    trainer(None, ContinuousCheckpoint(), enable_checkpointing=False).fit(model := Noisy(), shuffled())
    assert first_step(model) == 3


def test_last_means_the_runs_newest_outside_fit_too():
    trained = tune()
    new_process()
    trainer(None, ContinuousCheckpoint("run")).test(model := Tuned(), data(), ckpt_path="last", verbose=False)
    assert_same(model.state_dict(), trained.state_dict())


def loop(fabric, io, lr=0.1, epochs=1, **policy):
    """Returns the rate of each step that it has trained."""
    net = torch.nn.Linear(96, 2)
    optimizer = torch.optim.SGD(net.parameters(), lr=lr)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    net, optimizer = fabric.setup(net, optimizer)
    state, rates = {"net": net, "optimizer": optimizer, "scheduler": scheduler}, []
    for (batch,) in io.continuous(fabric, state, data(batches=2), epochs=epochs, **policy):
        rates.append(optimizer.param_groups[0]["lr"])
        fabric.backward(net(batch).mean())
        optimizer.step(), optimizer.zero_grad(), scheduler.step()
    return rates


def test_a_fabric_loop_has_folds_and_refuses_another_experiment(monkeypatch, tmp_path):
    def script(*folds):
        new_process(), seed(0)
        fabric = Fabric(accelerator="cpu", plugins=[io := AsyncS3CheckpointIO()])
        return [loop(fabric, io, **fold) for fold in folds]

    monkeypatch.setenv("LIGHTNING_ASYNC_CKPT", str(tmp_path / "run"))
    assert script({}, {"lr": 0.2}) == [[0.1, 0.05], [0.2, 0.1]]
    with pytest.raises(CheckpointError, match="fit-2 holds another experiment: lr was 0.2, and is now 0.6"):
        script({}, {"lr": 0.6, "epochs": 2})
    assert script({}, {"lr": 0.6, "epochs": 2, "allow_changes": True}) == [[], pytest.approx([0.2, 0.15])]


def forked_folds():
    for _ in range(2):
        trainer(max_epochs=1, strategy="ddp_fork", devices=2).fit(Model(), data())


def test_folds_are_counted_where_the_script_runs_and_not_in_its_ranks(tmp_path):
    env = {"LIGHTNING_ASYNC_CKPT": str(tmp_path / "run"), "LIGHTNING_ASYNC_CKPT_CONTINUOUS": "1"}
    Path("script.py").write_text(f"from {__name__} import forked_folds\nforked_folds()")
    assert forks.Script(["script.py"], tmp_path, os.environ | env, "log").wait(120) == 0, Path("log").read_text()
    assert Path("run/continuous-2.ckpt").exists() and Path("run/fit-2/continuous-2.ckpt").exists()


def test_a_rate_that_the_tuner_has_found_is_no_other_experiment():
    def script(epochs, lowest):
        new_process(), seed(0)
        made, model = trainer(None, ContinuousCheckpoint("run"), max_epochs=epochs), Tuned()
        Tuner(made).lr_find(model, data(batches=30), min_lr=lowest, num_training=25, early_stop_threshold=None)
        model.rates.clear()
        made.fit(model, data())
        return model.hparams.lr, model.rates

    (found, _), (found_next, rates) = script(1, 1e-6), script(2, 1e-5)
    assert found != found_next and rates == pytest.approx([found / 2] * 4)


def test_a_rollback_overwrites_none_of_the_scripts_own_files():
    def own():
        return ModelCheckpoint("own", "{step}", save_top_k=-1, every_n_train_steps=2)

    run(3, own()), run(3, own())
    before = Path("own/step=4.ckpt").read_bytes()
    run(2, own(), ckpt_path=os.path.abspath("run/continuous-3.ckpt"))
    assert Path("own/step=4.ckpt").read_bytes() == before and Path("own/step=4-v1.ckpt").exists()


def test_a_notice_during_the_last_upload_still_stops_the_script():
    io, callback = AsyncS3CheckpointIO(), ContinuousCheckpoint("run")
    io.saver.add_hook(lambda ticket: callback.save_and_stop())
    with pytest.raises(SystemExit, match="143"):
        trainer(io, callback, max_epochs=1, enable_checkpointing=False).fit(Model(), data())
    assert steps() == [4]

"""The same command, started again, gives the unbroken run's metrics and its best checkpoint."""

import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DeepSpeedStrategy
from torchmetrics import CatMetric, MeanMetric, MetricTracker

from harness import LOOPBACK_ONLY, cpu_deepspeed, forks
from lightning_async_ckpt import AsyncS3CheckpointIO, ContinuousCheckpoint
from lightning_async_ckpt.checkpointer.position.tracker import KEY
from tests.models import QUIET, Hook, Model, data, trainer
from tests.noisy import Noisy, seed, shuffled
from tests.support import assert_same, new_process

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def continuous(folder):
    """It saves on a notice and at the end, and at no other time after its first."""
    return ContinuousCheckpoint(folder, upload_interval=3600)


def notice_at(step, callback):
    return Hook(on_train_batch_end=lambda trainer: trainer.global_step == step and callback.save_and_stop())


class Logging(Noisy):
    def __init__(self, prog_bar=False):
        super().__init__()
        self.mean, self.all, self.prog_bar, self.seen = MeanMetric(), CatMetric(), prog_bar, []

    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        self.mean(loss.detach()), self.all.update(loss.detach())
        self.log("latest", loss, prog_bar=self.prog_bar)
        self.log("loss", loss + self.global_rank, on_epoch=True, sync_dist=True)
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        if index == 0:
            self.log("rare", loss, on_step=False, on_epoch=True, reduce_fx="max")
        return loss

    def on_train_epoch_end(self):
        self.log("median", self.all.compute().median())
        self.all.reset()
        self.seen.append({name: value.item() for name, value in sorted(self.trainer.callback_metrics.items())})

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, mode="max", factor=0.5, patience=0)
        return [optimizer], [{"scheduler": plateau, "monitor": "latest"}]


def fit_logging(folder=None, stop_at=None, prog_bar=False, **keywords):
    seed(0)
    model, callbacks = Logging(prog_bar), [EarlyStopping("loss", patience=9, check_on_train_epoch_end=True)]
    if folder:
        callbacks += [callback := continuous(folder), notice_at(stop_at, callback)]
    with suppress(SystemExit):
        made = trainer(None, *callbacks, enable_checkpointing=False, check_val_every_n_epoch=2, **keywords)
        made.fit(model, shuffled(), shuffled(8))
    return model


def test_training_metrics_and_what_watches_them_go_on_as_in_the_unbroken_run():
    unbroken = fit_logging()
    # After an epoch's first batch, its last, and in mid-epoch. One start logs with other arguments.
    parts = [fit_logging("run", stop_at, prog_bar=stop_at == 17) for stop_at in (1, 7, 17, None)]
    assert [len(part.steps) for part in parts] == [1, 6, 10, 4]
    assert [metrics for part in parts for metrics in part.seen] == unbroken.seen
    assert_same(parts[-1].state_dict(), unbroken.state_dict())
    assert all(torch.load(path, weights_only=True)[KEY] for path in Path("run").glob("*.ckpt"))


def test_a_position_without_metrics_from_the_last_release_resumes():
    fit_logging("run", stop_at=3)
    checkpoint = torch.load("run/continuous-3.ckpt")
    del checkpoint[KEY][0]["logged"]
    torch.save(checkpoint, "run/continuous-3.ckpt")
    assert_same(fit_logging("run").state_dict(), fit_logging().state_dict())


def start_job(model, *callbacks, stop_at=None, ckpt_path=None, **keywords):
    seed(0), new_process()
    made = trainer(None, saving := continuous("run"), notice_at(stop_at, saving), *callbacks, **keywords)
    with suppress(SystemExit):
        made.fit(model, shuffled(), shuffled(8), ckpt_path=ckpt_path)
    return made


def test_a_scheduled_accumulation_holds_for_the_rest_of_the_epoch():
    steps = [start_job(Noisy(), GradientAccumulationScheduler({0: 2}), stop_at=at, max_epochs=1) for at in (1, None)]
    assert [made.global_step for made in steps] == [1, 4]


def test_an_early_stop_that_waits_for_min_epochs_is_remembered():
    def early():
        return Hook(on_train_epoch_end=lambda made: made.current_epoch == 0 and setattr(made, "should_stop", True))

    assert [start_job(Noisy(), early(), stop_at=at, min_epochs=2, max_epochs=4).global_step for at in (9, None)] == [
        9,
        14,
    ]


def test_a_run_that_max_time_has_ended_goes_on_when_given_more():
    ended = [start_job(Noisy(), max_time={"seconds": seconds}).global_step for seconds in (0.002, 0.002, 3600)]
    assert ended[0] == ended[1] < ended[2]


class Gathering(Noisy):
    def __init__(self):
        super().__init__()
        self.losses, self.tracker = [], MetricTracker(MeanMetric(), maximize=False)

    def on_train_epoch_start(self):
        self.tracker.increment()
        self.is_ready, self.transform = True, lambda loss: loss

    def training_step(self, batch, index):
        self.losses.append(loss := super().training_step(batch, index))
        self.tracker.update(loss.detach())
        return loss

    def on_train_epoch_end(self):
        self.log("mean", torch.stack(self.losses).mean())


def test_state_that_the_script_keeps_to_itself_is_named_and_stops_no_restart(caplog):
    unbroken, resumed = Gathering(), Gathering()
    seed(0), trainer(max_epochs=1).fit(unbroken, shuffled(), shuffled(8))
    start_job(Gathering(), stop_at=7, max_epochs=1), start_job(resumed, max_epochs=1)
    assert "on_train_epoch_start has set module.transform" in caplog.text and not hasattr(resumed, "is_ready")
    assert "Gathering.on_train_epoch_end has raised RuntimeError" in caplog.text
    assert_same(resumed.tracker.compute_all(), unbroken.tracker.compute_all())


def test_model_checkpoint_stores_the_position_only_in_a_continuous_run():
    trainer(AsyncS3CheckpointIO(), ModelCheckpoint("alone", "own"), max_epochs=1).fit(Noisy(), shuffled())
    weights = ModelCheckpoint("beside", "weights", save_weights_only=True, every_n_train_steps=7)
    start_job(Noisy(), ModelCheckpoint("beside", "own"), weights, max_epochs=1)
    files = ("alone/own.ckpt", "beside/own.ckpt", "beside/weights.ckpt")
    assert [KEY in torch.load(file, weights_only=True) for file in files] == [False, True, False]


def _fit_and_test():
    made = trainer(None, continuous("run"))
    made.fit(Model(), data(), data())
    score = made.callback_metrics["score"].item()
    return {"score": score, "tested": made.test(dataloaders=data(), ckpt_path="best", verbose=False)}


def _start_finished_run():
    forks.note(results=_fit_and_test())


def test_a_finished_run_has_its_results_on_a_new_machine(tmp_path):
    results = _fit_and_test()
    shutil.rmtree("checkpoints")  # of the default ModelCheckpoint
    with forks.ranks(1, tmp_path, LOOPBACK_ONLY, _start_finished_run) as job:
        assert job.wait() == [0], job.output()
        assert [note["results"] for note in job.notes("results")] == [results]
    assert not Path("checkpoints").exists()


def _metrics_on_two_ranks():
    options = {"devices": 2, "strategy": "ddp", "max_epochs": 2}
    unbroken, parts = fit_logging(**options), [fit_logging("run", stop_at, **options) for stop_at in (1, None)]
    forks.note(unbroken=unbroken.seen, resumed=parts[0].seen + parts[1].seen, steps=len(parts[1].steps))


def test_each_rank_gets_its_own_sums_back(tmp_path):
    with forks.ranks(2, tmp_path, LOOPBACK_ONLY, _metrics_on_two_ranks) as job:
        assert job.wait() == [0, 0], job.output()
        first, second = job.notes("unbroken")
    assert all(note["resumed"] == note["unbroken"] and 0 < note["steps"] < 8 for note in (first, second))
    assert first["unbroken"] != second["unbroken"]


class Killed(Exception):
    pass


def fit_best(
    folder=None, stop_at=None, die_at=None, io=None, scores=Model.SCORES, logger=False, ranks=None, **keywords
):
    """Six epochs of four steps. Of the default scores, the fourth is the best, and the sixth the next."""
    best, model = ModelCheckpoint(**{"monitor": "score"} | keywords), Model()
    callbacks, model.SCORES = [best], scores

    def die(trainer):
        if trainer.global_step == die_at:
            raise Killed

    if folder:
        callbacks += [callback := continuous(folder), notice_at(stop_at, callback), Hook(on_train_batch_start=die)]
    made = trainer(
        io,
        *callbacks,
        max_epochs=6,
        logger=logger and CSVLogger("logs", version=1 if stop_at is None else 0),
        **ranks or {},
    )
    with suppress(SystemExit, Killed):
        made.fit(model, data(), data())
    return made


def outcome(made):
    """All that a script can ask of its ModelCheckpoint, with stock readers."""
    best = made.checkpoint_callback
    kept = {os.path.relpath(path, best.dirpath): float(score) for path, score in best.best_k_models.items()}
    weights = torch.load(best.best_model_path, weights_only=True)["state_dict"]
    tested = made.test(dataloaders=data(), ckpt_path="best", verbose=False)
    return kept, sorted(os.listdir(best.dirpath)), Path(best.best_model_path).name, weights, tested


@pytest.mark.parametrize("stop_at", [16, 18])
def test_the_best_follows_a_logger_to_its_new_version(stop_at):
    options = {"save_top_k": 2, "save_last": True}
    fit_best("run", stop_at, logger=True, **options)
    resumed = fit_best("run", logger=True, **options)
    assert "version_1" in resumed.checkpoint_callback.dirpath
    assert len(list(Path("logs").rglob("*.ckpt"))) == 3
    assert_same(outcome(resumed), outcome(fit_best(dirpath="stock", **options)))


@pytest.mark.parametrize("replay", ["the same", "worse"])
def test_a_kill_after_a_rotation_leaves_the_best_that_the_restart_knows_of(replay):
    scores = Model.SCORES if replay == "the same" else (5.0, 3.0, 4.0, 4.0, 6.0, 4.0)
    fit_best("run", stop_at=10, dirpath="best")
    fit_best("run", die_at=18, dirpath="best")
    assert not list(Path("run").glob("continuous-1[6-9].ckpt")) and Path("best/epoch=3-step=16.ckpt").exists()
    actual, expected = outcome(fit_best("run", dirpath="best", scores=scores)), outcome(fit_best(scores=scores))
    if replay == "worse":
        actual[1].remove("epoch=3-step=16.ckpt")  # the killed job's, which may be the better model
    assert_same(actual, expected)


def test_a_best_that_is_gone_is_said_to_be_and_the_next_takes_its_place(caplog):
    fit_best("run", stop_at=18, dirpath="best")
    shutil.rmtree("best")
    assert outcome(fit_best("run", dirpath="best"))[2] == "epoch=5-step=24.ckpt"
    assert "epoch=3-step=16.ckpt is gone" in caplog.text


def test_another_runs_file_of_the_same_name_is_left_alone():
    theirs = Path(fit_best("theirs", dirpath="best").checkpoint_callback.best_model_path)
    content = theirs.read_bytes()
    fit_best("run", stop_at=10, dirpath="best")
    assert outcome(fit_best("run", dirpath="best"))[2] == "epoch=3-step=16-v1.ckpt"
    assert theirs.read_bytes() == content


@pytest.mark.parametrize("filename", [None, "best"])
def test_a_run_in_a_store_brings_its_best_to_a_new_machine(s3, tmp_path, monkeypatch, filename):
    def on(machine, **keywords):
        (tmp_path / machine).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / machine)
        io = AsyncS3CheckpointIO(storage_options=s3.options)
        return fit_best(f"{s3.url}/run", io=io, dirpath="best", filename=filename, **keywords)

    on("first", stop_at=10)
    (tmp_path / "first").rename(tmp_path / "away")
    on("second", stop_at=18)
    shutil.rmtree(tmp_path / "second")
    if filename:  # where an older best lies under that name
        (tmp_path / "away").rename(tmp_path / "second")
    assert_same(outcome(on("second")), outcome(fit_best(dirpath="stock", filename=filename)))
    assert len(s3.keys("run/best/")) == 1


def _shards_on_a_new_machine(url):
    def start(stop_at, dirpath):
        config = {"zero_optimization": {"stage": 2, "reduce_bucket_size": 1e5}, "train_micro_batch_size_per_gpu": 4}
        strategy = DeepSpeedStrategy(config=config, process_group_backend="gloo")
        return fit_best(url, stop_at, dirpath=dirpath, ranks={"devices": 2, "strategy": strategy}, scores=(1, *[2] * 5))

    cpu_deepspeed.allow()
    if start(3, "first").is_global_zero:
        shutil.rmtree("first")
    best = start(None, "second").checkpoint_callback
    forks.note(best=best.best_model_path, score=float(best.best_model_score))


def test_a_sharded_best_comes_to_a_new_machine_too(s3, tmp_path):
    with forks.ranks(2, tmp_path, s3.env, _shards_on_a_new_machine, f"{s3.url}/run") as job:
        assert job.wait() == [0, 0], job.output()
        best = tmp_path / "second/epoch=0-step=2.ckpt"
        assert [(note["best"], note["score"]) for note in job.notes("best")] == [(str(best), 1)] * 2
    shards = [
        torch.load(file, weights_only=False)
        for file in (best / (best / "latest").read_text()).iterdir()
        if file.suffix == ".pt"
    ]
    assert len(shards) == 3 and [shard["global_step"] for shard in shards if "global_step" in shard] == [2]


class Script(Model):
    def __init__(self, width: int = 96):
        super().__init__(width)

    def train_dataloader(self):
        return data()


@pytest.mark.parametrize(
    "logger", ["false", "{class_path: CSVLogger, init_args: {save_dir: ., name: '', version: ''}}"]
)
def test_lightning_cli_starts_again_and_overwrites_no_config(logger, monkeypatch):
    def start(stop_at, epochs):
        callback = continuous("run")
        defaults = QUIET | {"callbacks": [callback, notice_at(stop_at, callback)], "limit_val_batches": 0}
        arguments = ["fit", f"--trainer.logger={logger}", f"--trainer.max_epochs={epochs}", "--seed_everything=1"]
        monkeypatch.setattr(sys, "argv", ["script", *arguments])
        with suppress(SystemExit):
            return LightningCLI(Script, trainer_defaults=defaults).trainer.global_step

    monkeypatch.setattr(os, "environ", os.environ.copy())  # `seed_everything` writes there
    start(2, epochs=2), start(5, epochs=2)
    assert start(None, epochs=3) == 12
    configs = {path.name: path.read_text() for path in Path().glob("config*.yaml")}
    assert sorted(configs) == ["config-v1.yaml", "config.yaml"]
    assert "max_epochs: 2" in configs["config.yaml"] and "max_epochs: 3" in configs["config-v1.yaml"]

"""Seeded scripts, run under stock Lightning and then under the package. `--scripts N` runs more of them."""

import os
import random
from contextlib import suppress

import fsspec
import pytest
import s3fs
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_async_ckpt import AsyncS3CheckpointIO
from tests.models import Hook, Model, data, essentials, trainer
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore")

TEMPLATES = (None, "{epoch}", "{step}-{score:.0f}", "model", "e{epoch}/model", "./{step}", "a b+{epoch:02d}")
MODES = [(how, where) for how in ("plugin", "variable") for where in ("local", "s3")]


def pytest_generate_tests(metafunc):
    count = metafunc.config.getoption("scripts")
    metafunc.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed > 1)) for seed in range(count)])


def load(path):
    with fsspec.open(os.path.normpath(path).replace("s3:/", "s3://")) as file:
        return torch.load(file, weights_only=False)


class Renamed(ModelCheckpoint):
    CHECKPOINT_NAME_LAST, CHECKPOINT_JOIN_CHAR, FILE_EXTENSION = "newest", "_", ".pt"


class Checking(ModelCheckpoint):
    def on_train_epoch_end(self, trainer, module):
        super().on_train_epoch_end(trainer, module)
        assert not self.best_model_path or load(self.best_model_path)["global_step"] <= trainer.global_step


class Keeping(ModelCheckpoint):
    def _remove_checkpoint(self, trainer, filepath):
        """It keeps everything."""


class Interruption(Exception):
    pass


def draw(rng):
    fits = [
        {
            "fold": rng.choice(("fold0", "fold0", "fold1")),
            "epochs": rng.randint(1, 2) + number,
            "resumes": rng.random() < 0.6,
            "interrupted_at": rng.choice((None, None, rng.randint(1, 9))),
            "runs_another": rng.random() < 0.2,
            "reads": rng.random() < 0.4,
        }
        for number in range(rng.randint(1, 3))
    ]
    # Where stock Lightning leaves a stale `last.ckpt` beside a `last-v1.ckpt`, the package does better.
    links = ("link",) * (len(fits) == 1 and not fits[0]["runs_another"])
    callbacks = []
    for steps in rng.sample((None, 2, 3), rng.randint(1, 2)):
        monitor, is_first = rng.choice((None, "score")) if steps is None else None, not callbacks
        options = {
            "filename": rng.choice(TEMPLATES),
            "monitor": monitor,
            "mode": rng.choice(("min", "max")),
            "save_top_k": rng.choice((1, 2, -1) if monitor else (1, 1, -1, 0)),
            "every_n_train_steps": steps,
            "save_last": rng.choice((True, True, None, *links)) if is_first else None,
            "save_weights_only": not is_first and rng.random() < 0.3,
            "enable_version_counter": rng.random() < 0.8,
        }
        kind = rng.choice((ModelCheckpoint, ModelCheckpoint, ModelCheckpoint, Renamed, Checking, Keeping))
        # Two callbacks that overwrite each other's files cannot find them again under stock Lightning either.
        shares = options["enable_version_counter"] and all(other[2]["enable_version_counter"] for other in callbacks)
        callbacks.append((kind, "a" if is_first or (shares and rng.random() < 0.5) else "b", options))
    return callbacks, fits


def play(script, root, make_plugin):
    """Returns all that the script can see."""
    seen, folders = [], {}

    def run(fold, epochs, resumes=False, interrupted_at=None, runs_another=False, reads=False):
        callbacks = [kind(f"{root}/{fold}/{folder}", **options) for kind, folder, options in script[0]]

        def on_start(made):
            seen.append(("starts at", made.global_step))
            if runs_another:
                run(fold, 1)

        def read(made):
            seen.append([load(cb.best_model_path)["global_step"] for cb in callbacks if cb.best_model_path])

        def interrupt(made):
            if made.global_step == interrupted_at:
                raise Interruption

        hooks = {"on_train_start": on_start, "on_train_batch_start": interrupt} | (
            {"on_train_epoch_start": read} if reads else {}
        )
        made = trainer(make_plugin(), Hook(**hooks), *callbacks, max_epochs=epochs)
        with suppress(Interruption):
            made.fit(Model(16), data(width=16), data(width=16), ckpt_path="last" if resumes else None)
        for (_, folder, _), callback in zip(script[0], callbacks, strict=True):
            folders[fold, folder] = home = callback.dirpath
            paths = (callback.best_model_path, callback.last_model_path, *sorted(callback.best_k_models))
            seen.append([path.removeprefix(home) for path in paths])

    for keywords in script[1]:
        run(**keywords)
    for key, folder in sorted(folders.items()):
        fs, path = fsspec.url_to_fs(folder)
        fs.invalidate_cache()
        names = sorted(name.removeprefix(path) for name in fs.find(path))
        names = [name for name in names if not name.startswith(("/.async_ckpt.folder", "/folders/"))]
        seen.append((key, {name: essentials({"optimizer_states": None} | load(folder + name)) for name in names}))
    return seen


def test_a_script_sees_what_it_sees_with_stock_lightning(seed, s3, monkeypatch):
    script = draw(random.Random(seed))
    try:
        expected = play(script, "stock", lambda: None)
    except FileNotFoundError:
        pytest.skip("under stock Lightning, this script removes a file that it reads later")
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"use_listings_cache": False})
    s3fs.S3FileSystem.clear_instance_cache()
    for how, where in MODES:
        target = f"{s3.url}/{how}" if where == "s3" else how
        if how == "variable":
            monkeypatch.setenv("LIGHTNING_ASYNC_CKPT", target if where == "s3" else "1")
        root = target if how == "plugin" else f"{how}-{where}"
        assert_same(
            play(script, root, AsyncS3CheckpointIO if how == "plugin" else lambda: None),
            expected,
            f"{script}: {how}, {where}",
        )

"""A slip in a run's URL is refused, or the run would start at step 0 in another folder."""

import os
from pathlib import Path

import lightning as L
import pytest

from lightning_async_ckpt import AsyncS3CheckpointIO, ContinuousCheckpoint, Saver
from lightning_async_ckpt.checkpointer.saving.folders import check_folder
from lightning_async_ckpt.cli.main import main
from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.errors import SettingsError
from tests import models

pytestmark = pytest.mark.filterwarnings("ignore")

SLIPS = {
    "comment": ["run # a comment", "run\t#see a/b", "run #"],
    "not expanded": [
        *("$RUN", "${RUN}/x", "a-$(RUN)", "${oc.env:RUN}", "`date`", "%RUN%"),
        *("run-%j", "{{ run }}", "{run}", "{args.name}", "<run-name>"),
    ],
    "invisible": ["run\u200b", "\ufeffrun", "my\xa0run", "run\r/x", "\x1b[0mrun", "run\u200d", "run /x", "a\u202eb"],
    "names a checkpoint": ["run/last.ckpt", "LAST.CKPT", "last.ckpt/"],
}
MEANT = [
    *("C#", "run #1", "a#b", "my run", "cost$5", "US$", "top-5%", "10%-20%", "a%20b", "na%C3%AFve%20x", "lr=0.1,[a]"),
    *("x.ckpt/run", "ckpt", "wiki.pt", "実験\u3000一", "می\u200cرود", "👩\u200d🔬", "{0B1C-22}"),
]


def check(place, saver=None):
    saver = saver or Saver()
    check_folder(saver, Ranks(), folder := saver.access.locate(place), on_all=False)
    return folder in saver.features


@pytest.mark.parametrize(("cause", "name"), [(c, n) for c, names in SLIPS.items() for n in names], ids=ascii)
def test_a_slip_is_refused_with_its_cause(cause, name):
    with pytest.raises(SettingsError, match=cause):
        check(name)
    assert os.listdir() == []


@pytest.mark.parametrize("name", MEANT, ids=ascii)
def test_an_odd_name_that_is_meant_passes(name):
    assert check(name)


def test_a_working_directory_may_have_any_name(monkeypatch, caplog):
    os.mkdir("$work # old")
    monkeypatch.chdir("$work # old")
    assert check("run") and "$work" not in caplog.text
    with pytest.raises(SettingsError, match=r"\$RUN"):
        check("$RUN")


def test_a_run_that_is_stored_under_such_a_name_goes_on(s3, caplog):
    for name in ("$RUN", "run.ckpt"):
        with pytest.raises(SettingsError):
            check(f"{s3.url}/{name}", s3.saver())
        s3.write(f"{name}/continuous-5.ckpt", b"x")
        assert check(f"{s3.url}/{name}", s3.saver()) and name in caplog.records[-1].message
    with pytest.raises(SettingsError, match=r"\$BUCKET"):
        check("s3://$BUCKET/run", s3.saver())


@pytest.mark.parametrize("file", ["x.ckpt", "x.ckpt/latest", "x.ckpt/meta.pt", "x.pt"])
def test_a_stored_checkpoint_is_no_run_folder(s3, file):
    s3.write(file, b"x")
    with pytest.raises(SettingsError, match="names a checkpoint.*ckpt_path"):
        check(f"{s3.url}/{file.partition('/')[0]}", s3.saver())


def test_a_checkpoint_may_have_any_name():
    with Saver() as saver:
        saver.save({"step": 1}, path := "$RUN # a/{x}\u200b.ckpt").wait()
        assert saver.load(path) == {"step": 1}


@pytest.mark.parametrize("way", ["variable", "setting", "dirpath", "loop"])
def test_every_way_to_give_the_folder_is_checked(way, monkeypatch):
    folder = str(Path("run # nightly").absolute())
    with pytest.raises(SettingsError, match="comment"):
        if way == "variable":
            monkeypatch.setenv("LIGHTNING_ASYNC_CKPT", folder)
            models.fit(AsyncS3CheckpointIO(), max_epochs=1)
        elif way == "setting":
            models.fit(AsyncS3CheckpointIO(url=folder), max_epochs=1)
        elif way == "dirpath":
            models.fit(AsyncS3CheckpointIO(), ContinuousCheckpoint(folder), max_epochs=1)
        else:
            fabric = L.Fabric(accelerator="cpu", plugins=[io := AsyncS3CheckpointIO()])
            next(iter(io.continuous(fabric, {"model": fabric.setup(models.Model())}, models.data(), folder, epochs=1)))
    assert not os.path.exists(folder)


def test_doctor_finds_the_slip(capsys):
    assert main(["doctor", "$RUN"]) == 1 and "not expanded" in capsys.readouterr().out

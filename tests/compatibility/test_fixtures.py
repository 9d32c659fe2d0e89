"""What every released format version stored still opens."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from lightning_async_ckpt.cli.main import main
from lightning_async_ckpt.format.stamp import FORMAT_VERSION
from tests.compatibility.record import CASES
from tests.support import assert_same, run, state


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request):
    return shutil.copytree(Path(__file__).parent / f"v{request.param}", Path(f"v{request.param}").absolute())


def test_the_commands_read_them(stored, capsys):
    assert main(["verify", str(stored), "--json"]) == 0
    found = {Path(e["url"]).stem: (e["verdict"], e["step"]) for e in json.loads(capsys.readouterr().out)}
    assert found == dict.fromkeys(CASES, ("ok", 4))
    assert main(["export", str(stored / "zero3.ckpt"), "full.ckpt"]) == 0
    assert torch.load("full.ckpt")["state_dict"]["first.weight"].shape == (8, 8)


@pytest.mark.slow
def test_training_resumes_from_them(stored):
    cases = {f"{name}/stock": case | {"resume": str(stored / f"{name}.ckpt")} for name, case in CASES.items()}
    cases |= {name: cases[f"{name}/stock"] | {"plugin": {}} for name in CASES}
    done = run("sharded.py", 2, cases=cases)
    for name, recorded in json.loads((stored / "losses.json").read_text()).items():
        losses = done.said(name)[0]["losses"]
        assert losses == done.said(f"{name}/stock")[0]["losses"] and list(losses) == ["4", "5"]
        assert losses["4"] == pytest.approx(recorded["4"], rel=1e-4)  # another processor may round differently


def test_what_the_local_tier_held_is_uploaded(stored, s3):
    s3.name = f"format-{stored.name}"
    s3.client.create_bucket(Bucket=s3.name)
    with s3.saver(spill_dir=stored / "tier") as saver:
        saver.recover(f"s3://{s3.name}")
    assert_same(s3.load("spilled.ckpt"), state(1, 0.001))

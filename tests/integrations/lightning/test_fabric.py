"""Fabric with the strategies that never call a `CheckpointIO`, and under the variable."""

import os
import shutil
import time
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.fabric.plugins import TorchCheckpointIO

from lightning_async_ckpt import AsyncS3CheckpointIO, CheckpointError
from lightning_async_ckpt.cli.main import main
from tests.support import assert_same, eventually, job, part_of, stock_fp32

KINDS = {
    "zero2": {"kind": "deepspeed", "stage": 2},
    "zero3": {"kind": "deepspeed", "stage": 3},
    "fsdp": {"kind": "fsdp", "sharded": True},
    "fsdp_full": {"kind": "fsdp", "sharded": False},
    "parallel": {"kind": "parallel", "sharded": True},
    "parallel_full": {"kind": "parallel", "sharded": False},
}


@pytest.mark.slow
def test_each_strategy_overlaps_commits_and_loads_in_its_stock_layout(s3):
    cases = {}
    for name, kind in KINDS.items():
        url = f"{s3.url}/{name}.ckpt"
        steps = {
            "stock": {"save": f"stock/{name}"},
            "stock_from_stock": {"load": f"stock/{name}"},
            "ours": {"plugin": True, "save": url, "held_until": f"{name}.trained"},
            "resumed": {"plugin": True, "load": url},
            "local": {"plugin": True, "load": f"stock/{name}"},
        }
        if name in ("zero3", "fsdp", "parallel"):
            steps["local_save"] = {"plugin": True, "save": f"ours/{name}"}
            steps["stock_from_ours"] = {"load": f"ours/{name}"}
            steps["variable"] = {"variable": f"{s3.url}/variable", "save": f"own/{name}"}
            steps["from_copy"] = {"variable": f"{s3.url}/variable/own", "load": name}
            steps["stopped"] = {"plugin": True, "continuous": f"{s3.url}/continuous/{name}", "stops": True}
            steps["continued"] = {"plugin": True, "continuous": f"{s3.url}/continuous/{name}"}
        cases |= {f"{name}/{step}": kind | case for step, case in steps.items()}

    def hold_until_training_has_gone_on(request):
        name = request.key.partition(".ckpt")[0]
        if name in KINDS and part_of(name)(request):
            eventually(lambda: os.path.exists(f"{name}.trained") or time.sleep(0.1), 300)

    s3.proxy.rule = hold_until_training_has_gone_on
    with job("fabric_sharded.py", 2, s3.env, cases=cases) as done:
        done.succeed()
    for name, case in cases.items():
        kind, (losses,) = name.partition("/")[0], done.said(name, 1)
        unbroken, resumed = (done.said(f"{kind}/{step}", 1)[0] for step in ("stock", "stock_from_stock"))
        if "continuous" in case:
            assert losses == (143 if "stops" in case else {step: unbroken[step] for step in "23"}), name
        else:
            assert losses == (resumed if "load" in case else unbroken) and list(resumed) == ["2", "3"], name
    assert not Path("s3:").exists() and main(["verify", "ours"]) == 0
    sizes = {url: (own, whole) for url, own, whole in done.said("committed")}
    own, whole = sizes[f"{s3.url}/zero3.ckpt"]
    assert own < whole == sum(len(s3.read(key)) for key in s3.keys("zero3.ckpt") if key.endswith(".pt"))
    assert f"zero3.ckpt: {whole / 1024:.1f} KiB" in done.output(0)
    fsdp, parallel = (torch.load(f"stock/{name}_full")["model"] for name in ("fsdp", "parallel"))
    weights = {"fsdp": fsdp, "parallel": parallel, "parallel_full": parallel, "zero2": stock_fp32("stock/zero2")}
    for name, expected in weights.items():
        source = s3.download(f"{name}.ckpt", name + "/copy") if "full" not in name else "stock/parallel_full"
        assert main(["export", str(source), "out.ckpt"]) == 0
        exported = torch.load("out.ckpt", weights_only=False)
        torch.testing.assert_close(dict(exported["state_dict"]), dict(expected), atol=0, rtol=0)
        assert exported["done"] == 2 and "optimizer" not in exported


def test_the_variable_keeps_a_local_save_and_copies_it_to_the_url(s3, monkeypatch, caplog):
    for name, value in (s3.env | {"LIGHTNING_ASYNC_CKPT": f"{s3.url}/run"}).items():
        monkeypatch.setenv(name, value)
    fabric, model, gate = L.Fabric(accelerator="cpu"), torch.nn.Linear(32, 32), s3.proxy.hold(part_of("x.ckpt"))
    fabric.save("out/x.ckpt", {"model": model})
    assert os.listdir("out") == ["x.ckpt"] and s3.keys() == [] and "LIGHTNING_ASYNC_CKPT is on" in caplog.text
    gate.open()
    shutil.rmtree("out")
    assert_same(fabric.load("out/x.ckpt")["model"], model.state_dict())
    assert s3.keys() == ["run/out/x.ckpt"]
    fabric.strategy.checkpoint_io.teardown()


def test_a_fabric_keeps_a_checkpoint_io_of_its_own(monkeypatch, caplog):
    with pytest.raises(CheckpointError, match="one CheckpointIO"):
        L.Fabric(plugins=[TorchCheckpointIO(), AsyncS3CheckpointIO()])
    monkeypatch.setenv("LIGHTNING_ASYNC_CKPT", "1")
    assert type(L.Fabric(plugins=TorchCheckpointIO()).strategy.checkpoint_io) is TorchCheckpointIO
    assert "has its own TorchCheckpointIO" in caplog.text
    assert L.Fabric(plugins=(io := AsyncS3CheckpointIO())).strategy.checkpoint_io is io
    assert "is on" not in caplog.text

"""FSDPStrategy and ModelParallelStrategy, full and sharded, on CPU ranks."""

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from lightning_async_ckpt import AsyncS3CheckpointIO
from lightning_async_ckpt.cli.main import main
from tests.programs.sharded import Model
from tests.support import assert_same, run

pytestmark = pytest.mark.slow


def consolidated(folder):
    def ordered(value):
        return {key: ordered(value[key]) for key in sorted(value)} if isinstance(value, dict) else value

    dcp_to_torch_save(folder, "whole.pt")
    return ordered(torch.load("whole.pt", weights_only=False))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["fsdp", "parallel"])
def test_saving_and_resuming(s3, kind):
    last = {"filename": "{step}", "save_top_k": -1, "save_last": True}
    cases = {}
    for form in ("sharded", "full"):
        base = {"kind": kind, "sharded": form == "sharded", "checkpoint": last}
        cases[f"{form}/stock"] = base | {"dirpath": f"stock/{form}"}
        cases[f"{form}/ours"] = base | {"plugin": {}, "dirpath": f"{s3.url}/{form}"}
        cases[f"{form}/local"] = base | {"plugin": {}, "dirpath": f"local/{form}"}
        cases[f"{form}/resumed"] = base | {"plugin": {}, "resume": f"{s3.url}/{form}/step=2.ckpt"}
        cases[f"{form}/stock_from_ours"] = base | {"resume": f"local/{form}/step=2.ckpt"}
        cases[f"{form}/ours_from_stock"] = base | {"plugin": {}, "resume": f"stock/{form}/step=2.ckpt"}
        cases[f"{form}/stock_from_stock"] = base | {"resume": f"stock/{form}/step=2.ckpt"}
    done = run("sharded.py", 2, s3.env, cases=cases)
    expected = {form: done.said(f"{form}/stock_from_stock")[0]["losses"] for form in ("sharded", "full")}
    assert expected["sharded"].items() < done.said("sharded/stock")[0]["losses"].items()
    for name, case in cases.items():
        if "resume" in case:
            assert done.said(name, 1)[0]["losses"] == expected[name.partition("/")[0]], name

    assert_same(consolidated(s3.download("sharded/last.ckpt", "copy")), consolidated("stock/sharded/last.ckpt"))
    assert len([key for key in s3.keys("sharded/last.ckpt") if key.endswith(".distcp")]) == 2
    assert torch.load("copy/meta.pt")["global_step"] == 6 and main(["verify", "copy"]) == 0
    assert_same(s3.load("full/last.ckpt")["state_dict"], torch.load("stock/full/last.ckpt")["state_dict"])

    assert main(["export", "copy", "exported.ckpt"]) == 0
    full = s3.load("full/last.ckpt")["state_dict"]
    assert_same(dict(sorted(torch.load("exported.ckpt")["state_dict"].items())), dict(sorted(full.items())))
    s3.proxy.requests.clear()
    module = AsyncS3CheckpointIO(storage_options=s3.options).load_module(Model, f"{s3.url}/sharded/last.ckpt")
    assert module.odd.weight.equal(full["odd.weight"])
    assert s3.proxy.bytes_read() < 0.5 * sum(map(len, map(s3.read, s3.keys("sharded/last.ckpt"))))

    s3.flip_bit(next(key for key in s3.keys("sharded/step=4") if key.endswith("__1_0.distcp")), 0.1)
    cases = {name: case for name, case in cases.items() if name.endswith(("/resumed", "/stock_from_stock"))}
    cases["corrupt"] = cases["sharded/resumed"] | {"resume": f"{s3.url}/sharded/step=4.ckpt", "may_fail": True}
    wider = run("sharded.py", 3, s3.env, cases=cases)
    for form, losses in expected.items():
        ours, stock = (wider.said(f"{form}/{name}", 2)[0]["losses"] for name in ("resumed", "stock_from_stock"))
        assert ours == stock and ours["2"] == losses["2"]
    assert all("__1_0.distcp is corrupt" in wider.said("corrupt", rank)[0]["error"] for rank in range(3))


@pytest.mark.parametrize("program", ["sharded.py", "fabric_sharded.py"])
def test_a_parameter_that_has_had_no_gradient_yet_resumes_exactly(s3, program):
    cases, forms = {}, {"shards": ("parallel", True), "file": ("parallel", False), "fsdp": ("fsdp", True)}
    for name, (kind, sharded) in forms.items():
        case, url = {"kind": kind, "sharded": sharded, "middle_from": 2}, f"{s3.url}/{name}/step=2.ckpt"
        if program == "sharded.py":
            case |= {"plugin": {}, "epochs": 2}
            cases |= {name: case | {"dirpath": f"{s3.url}/{name}"}, f"{name}/resumed": case | {"resume": url}}
        else:
            case |= {"plugin": True}
            cases |= {name: case | {"save": url}, f"{name}/resumed": case | {"load": url}}
    done = run(program, 2, s3.env, cases=cases)
    for name in forms:
        unbroken, resumed = (said.get("losses", said) for (said,) in (done.said(name), done.said(f"{name}/resumed")))
        assert resumed == {step: unbroken[step] for step in "23"}, name


def test_a_nan_in_one_ranks_shard_stores_nothing_and_the_job_goes_on(s3):
    fsdp, mixed = {"kind": "fsdp", "sharded": True}, {"precision": "bf16-mixed"}
    bad = {
        "zero2": mixed | {"stage": 2, "nan_in": "weight"},
        "zero3": mixed | {"stage": 3, "nan_in": "weight"},
        "fsdp_weight": fsdp | {"nan_in": "weight"},
        "fsdp_moment": fsdp | {"nan_in": "moment"},
        "fsdp2": {"kind": "parallel", "sharded": True, "nan_in": "weight"},
    }
    good = {"padding": {"stage": 3, "nan_in": "padding"}, "buffer": fsdp | {"nan_in": "buffer"}}
    common = {"plugin": {}, "epochs": 1}
    cases = {name: case | common | {"continuous": f"{s3.url}/{name}"} for name, case in (bad | good).items()}
    done = run("sharded.py", 2, s3.env, cases=cases)
    assert all(len(done.said(name, 1)[0]["losses"]) == 2 for name in cases)
    pointers = [key for key in s3.keys() if key.endswith(("-2.ckpt/latest", "-2.ckpt/.metadata"))]
    assert {key.partition("/")[0] for key in pointers} == set(good)

"""Real DeepSpeed on CPU ranks."""

import json
import os
import signal
from importlib.metadata import version
from pathlib import Path

import pytest
import safetensors.torch
import torch

from harness.proxy import Proxy, Reply
from lightning_async_ckpt.cli.main import main
from tests.support import Bucket, assert_same, eventually, is_gone, job, part_of, run, stock_fp32, uploaders_of

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("deepspeed")]

CASES = {
    "zero0": {"stage": 0},
    "zero0_fp16": {"stage": 0, "precision": "16-mixed"},
    "zero1_bf16": {"stage": 1, "precision": "bf16-mixed", "frozen": True},
    "zero2": {"stage": 2, "frozen": True, "tie": True, "edit_masters": True},
    "zero2_fp16": {"stage": 2, "precision": "16-mixed"},
    "zero2_offload": {"stage": 2, "precision": "bf16-mixed", "offload": "cpu"},
    "zero2_moe": {"stage": 2, "precision": "bf16-mixed", "moe": True},
    "zero3": {"stage": 3, "frozen": True, "tie": True},
    "zero3_bf16": {"stage": 3, "precision": "bf16-mixed", "edit_masters": True},
    "zero3_offload": {"stage": 3, "precision": "bf16-mixed", "offload": "cpu"},
}


def later(losses, step):
    return {key: loss for key, loss in losses.items() if int(key) >= step}


@pytest.fixture(scope="module")
def trained(minio, tmp_path_factory):
    """Each case on two ranks: saved by stock DeepSpeed, saved by us to S3, and resumed from S3."""
    folder = tmp_path_factory.mktemp("trained")
    with Proxy(minio) as proxy, Bucket(minio, proxy) as s3, pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        cases = {}
        for name, case in CASES.items():
            cases[f"{name}/stock"] = case | {"dirpath": f"stock/{name}"}
            cases[f"{name}/ours"] = case | {"plugin": {}, "dirpath": f"{s3.url}/{name}"}
            cases[f"{name}/resumed"] = case | {"plugin": {}, "resume": f"{s3.url}/{name}/step=2.ckpt"}
        yield s3, run("sharded.py", 2, s3.env, cases=cases), folder


@pytest.mark.parametrize("name", CASES)
def test_losses_after_a_resume_equal_an_unbroken_runs(trained, name):
    _, done, _ = trained
    for rank in (0, 1):
        (stock,), (ours,), (resumed,) = (done.said(f"{name}/{run}", rank) for run in ("stock", "ours", "resumed"))
        assert ours["losses"] == stock["losses"] and len(stock["losses"]) == 6
        assert resumed["losses"] == later(stock["losses"], 2) and resumed["buffer"] == stock["buffer"]


def tensors(value):
    if isinstance(value, dict | list | tuple):
        return [t for item in (value.values() if isinstance(value, dict) else value) for t in tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


@pytest.mark.parametrize("name", CASES)
def test_the_files_are_stock_deepspeeds_and_a_manifest(trained, name):
    s3, _, folder = trained
    stock, prefix = folder / f"stock/{name}/step=4.ckpt", f"{name}/step=4.ckpt/"
    names = sorted(str(path.relative_to(stock)) for path in stock.rglob("*") if path.is_file())
    assert [key.removeprefix(prefix) for key in s3.keys(prefix)] == sorted(
        [*names, "checkpoint/async_ckpt_manifest.json"]
    )
    manifest = json.loads(s3.read(f"{prefix}checkpoint/async_ckpt_manifest.json"))
    assert (manifest["format"], manifest["step"], manifest["world_size"]) == (1, 4, 2)
    for file in manifest["files"]:
        expected = torch.load(stock / "checkpoint" / file, weights_only=False)
        assert_same(tensors(s3.load(f"{prefix}checkpoint/{file}")), tensors(expected), file)
    assert not (folder / "s3:").exists()


def test_stock_reads_ours_and_we_read_stocks_each_rank_its_own_files(trained):
    s3, done, folder = trained
    cases = {}
    for name in ("zero2", "zero3"):
        for path in (folder / f"stock/{name}/step=2.ckpt").rglob("*"):
            if path.is_file():
                s3.write(str(path.relative_to(folder)), path.read_bytes())
        cases[f"{name}/stock"] = CASES[name] | {"resume": str(s3.download(f"{name}/step=2.ckpt", name).absolute())}
        cases[f"{name}/ours"] = CASES[name] | {"plugin": {}, "resume": f"{s3.url}/stock/{name}/step=2.ckpt"}
    s3.proxy.requests.clear()
    again = run("sharded.py", 2, s3.env, cases=cases)
    for case in cases:
        assert again.said(case)[0]["losses"] == later(done.said(case)[0]["losses"], 2)
    opened = [r.key for r in s3.proxy.requests if r.operation == "Head" and "zero_pp_rank" in r.key]
    assert len(opened) == len(set(opened)) == 6


@pytest.mark.parametrize("name", ["zero2", "zero3", "zero3_bf16"])
def test_export_equals_zero_to_fp32(trained, monkeypatch, name):
    s3, _, _ = trained
    for variable, value in s3.env.items():
        monkeypatch.setenv(variable, value)
    expected, source = stock_fp32(s3.download(f"{name}/step=4.ckpt", "copy")), f"{s3.url}/{name}/step=4.ckpt"
    s3.proxy.requests.clear()
    assert main(["export", source, f"{s3.url}/{name}.ckpt"]) == 0
    exported = s3.load(f"{name}.ckpt")
    assert_same(dict(sorted(exported["state_dict"].items())), dict(sorted(expected.items())))
    assert exported["global_step"] == 4 and "pytorch-lightning_version" in exported
    assert main(["export", source, "half.safetensors", "--dtype", "bfloat16"]) == 0
    half = safetensors.torch.load_file("half.safetensors")
    assert_same(dict(sorted(half.items())), {key: value.bfloat16() for key, value in sorted(expected.items())})


@pytest.mark.parametrize("name", ["zero0", "zero1_bf16"])
def test_export_has_the_modules_weights_below_stage_2(trained, monkeypatch, name):
    s3, _, _ = trained
    module = s3.load(f"{name}/step=4.ckpt/checkpoint/mp_rank_00_model_states.pt")["module"]
    assert main(["export", str(s3.download(f"{name}/step=4.ckpt", "copy")), "out.ckpt"]) == 0
    exported = torch.load("out.ckpt")["state_dict"]
    assert_same({key: exported[key].to(value.dtype) for key, value in module.items()}, dict(module))


def test_export_refuses_experts(trained, capsys):
    assert main(["export", str(trained[0].download("zero2_moe/step=4.ckpt", "copy")), "out.ckpt"]) == 2
    assert "MoE" in capsys.readouterr().err


def test_resuming_on_four_ranks_and_saving_there(trained):
    s3, done, _ = trained
    names = ("zero0", "zero2_fp16", "zero3")
    cases = {
        n: CASES[n] | {"plugin": {}, "resume": f"{s3.url}/{n}/step=2.ckpt", "dirpath": f"{s3.url}/four/{n}"}
        for n in names
    }
    cases["again"] = CASES["zero3"] | {"plugin": {}, "resume": f"{s3.url}/four/zero3/step=4.ckpt"}
    wider = run("sharded.py", 4, s3.env, cases=cases)
    for name in names:
        assert wider.said(name)[0]["losses"] == pytest.approx(
            later(done.said(f"{name}/stock")[0]["losses"], 2), rel=1e-2
        )
    assert wider.said("again", 3)[0]["losses"] == later(wider.said("zero3", 3)[0]["losses"], 4)


def test_another_number_of_ranks_reads_ranges_and_gets_what_ds_to_universal_gives(trained):
    s3, done, _ = trained
    names, cases = ("zero1_bf16", "zero2_fp16", "zero3_bf16"), {}
    for name in (*names, "zero2", "zero3"):
        cases[name] = CASES[name] | {"plugin": {}, "resume": f"{s3.url}/{name}/step=2.ckpt", "tell_state": True}
    cases["zero3_bf16"]["edit_masters"] = False  # DeepSpeed's setter fails on uneven partitions
    cases |= {f"{name}/universal": cases[name] | {"universal": True} for name in names}
    for key in s3.keys("zero3/step=4.ckpt"):
        s3.write(f"rotten/{key}", s3.read(key))
    s3.flip_bit("rotten/zero3/step=4.ckpt/checkpoint/zero_pp_rank_1_mp_rank_00_optim_states.pt")
    cases["rotten"] = cases["zero3"] | {"resume": f"{s3.url}/rotten/zero3/step=4.ckpt", "may_fail": True}
    wider = run("sharded.py", 3, s3.env, cases=cases)
    for name in names:
        (ours,), (converted,) = wider.said(name, 2), wider.said(f"{name}/universal", 2)
        if CASES[name]["stage"] < 3 and version("deepspeed").startswith("0.18."):
            # After a universal load, its getter of fp32 weights gives optimizer state.
            del ours["losses"]["state"], converted["losses"]["state"]
        assert ours == converted, name
    for name in ("zero2", "zero3"):  # with frozen and tied parameters
        assert wider.said(name)[0]["losses"]["2"] == done.said(f"{name}/stock")[0]["losses"]["2"]
    assert wider.output().count("Converting it in") == len(names)
    assert all("is corrupt" in wider.said("rotten", rank)[0]["error"] for rank in range(3))


def test_frozen_parameters_survive_the_universal_format(s3):
    # Stage 1 has them whole, and is covered above. Stage 3 has a slice on each rank.
    case = CASES["zero3"] | {"plugin": {}, "epochs": 2}
    saved = run("sharded.py", 2, s3.env, cases={"case": case | {"dirpath": s3.url}})
    resumed = run(
        "sharded.py", 1, s3.env, cases={"case": case | {"resume": f"{s3.url}/step=2.ckpt", "universal": True}}
    )
    assert "Converting it in" in resumed.output()
    assert resumed.said("case")[0]["losses"] == pytest.approx(later(saved.said("case")[0]["losses"], 2), rel=1e-4)


def test_overwriting_linking_consolidating_and_refusing(s3):
    zero3, last = {"stage": 3, "tie": True, "plugin": {}}, {"filename": "{step}", "save_last": True}
    cases = {
        "overwrite": zero3
        | {"dirpath": f"{s3.url}/o", "checkpoint": last, "consolidate_to": f"{s3.url}/full.ckpt", "test": None},
        "link": zero3 | {"dirpath": f"{s3.url}/l", "checkpoint": last | {"save_last": "link"}},
        "local": zero3 | {"dirpath": "local", "checkpoint": last},
        "from_link": zero3 | {"dirpath": f"{s3.url}/l", "resume": "last", "epochs": 4},
        "stock": {"stage": 3, "tie": True, "resume": "local/last.ckpt", "epochs": 4},
        "test_sharded": zero3 | {"fit": False, "test": f"{s3.url}/o/last.ckpt"},
        "test_full": zero3 | {"fit": False, "test": f"{s3.url}/full.ckpt", "load_full_weights": True},
        "stock_full": {"stage": 3, "tie": True, "fit": False, "test": f"{s3.url}/full.ckpt", "load_full_weights": True},
        "always": zero3 | {"plugin": {"consolidate": True}, "dirpath": f"{s3.url}/c", "checkpoint": last},
        "from_full": {"stage": 2, "tie": True, "plugin": {}, "resume": f"{s3.url}/c/last.ckpt", "epochs": 4},
        "nvme": zero3 | {"offload": "nvme", "may_fail": True},
    }
    done = run("sharded.py", 2, s3.env, cases=cases)
    said = {name: done.said(name)[0] for name in cases}
    assert said["from_link"]["losses"] == said["stock"]["losses"] != {}
    assert len({said[name]["losses"]["test"] for name in ("overwrite", "test_sharded", "test_full", "stock_full")}) == 1
    assert said["from_full"]["losses"]["6"] == pytest.approx(said["stock"]["losses"]["6"], rel=1e-5)
    assert "NVMe offload" in said["nvme"]["error"]
    current = s3.read("o/last.ckpt/latest").decode()
    assert {key.split("/")[2] for key in s3.keys("o/last.ckpt") if key.endswith(".pt")} == {current} != {"checkpoint"}
    assert {key.split("/")[1] for key in s3.keys("o/")} == {"last.ckpt", "step=6.ckpt"}
    assert s3.keys("c/") == ["c/last.ckpt", "c/step=6.ckpt"]
    assert_same(s3.load("c/last.ckpt")["state_dict"], s3.load("full.ckpt")["state_dict"])
    assert_same(
        dict(sorted(stock_fp32("local/last.ckpt").items())), dict(sorted(s3.load("full.ckpt")["state_dict"].items()))
    )


def test_continuous_checkpoints_are_exact_beside_consolidated_ones(s3):
    plugin = {"consolidate": True, "commit_timeout": 30}
    case = {"stage": 3, "plugin": plugin, "continuous": f"{s3.url}/run", "dirpath": f"{s3.url}/full"}
    done = run("sharded.py", 2, s3.env, cases={"stock": {"stage": 3}, "first": case | {"epochs": 1}, "second": case})
    assert done.said("second")[0]["losses"] == later(done.said("stock")[0]["losses"], 2)
    assert s3.keys("run/continuous-6.ckpt/latest")
    assert s3.load("full/step=6.ckpt")["state_dict"]["first.weight"].shape == (128, 128)


def test_fabric_consolidates_all_but_its_continuous_checkpoints(s3):
    stock = {"kind": "deepspeed", "stage": 3}
    ours, run_folder = stock | {"plugin": True, "consolidate": True}, {"continuous": f"{s3.url}/run"}
    cases = {
        "unbroken": ours | {"save": f"{s3.url}/full.ckpt"},
        "loaded": ours | {"load": f"{s3.url}/full.ckpt"},
        "stopped": ours | run_folder | {"stops": True},
        "continued": ours | run_folder,
    }
    done = run("fabric_sharded.py", 2, s3.env, cases=cases)
    unbroken, loaded, continued = (done.said(name, 1)[0] for name in ("unbroken", "loaded", "continued"))
    assert s3.keys("full.ckpt") == ["full.ckpt"] and s3.load("full.ckpt")["model"]["0.weight"].shape == (128, 128)
    assert list(loaded) == ["2", "3"] and loaded["2"] == unbroken["2"]
    assert continued == later(unbroken, 2)


def test_a_folder_that_ranks_do_not_share_is_refused_before_training(tmp_path):
    cwds = [tmp_path / "node0", tmp_path / "node1"]
    for cwd in cwds:
        cwd.mkdir()
    # The same path, and a different directory in each process.
    case = {"stage": 2, "plugin": {"url": "/proc/self/cwd/run"}, "may_fail": True}
    with job("sharded.py", 2, cwds=cwds, cases={"case": case}) as started:
        started.succeed()
    assert all("rank 1 cannot see a file" in started.said("case", rank)[0]["error"] for rank in (0, 1))


def test_a_corrupt_shard_stops_every_rank_and_last_falls_back(trained):
    s3, done, _ = trained
    for key in s3.keys("zero3/"):
        s3.write("bad/" + key.removeprefix("zero3/").replace("step=6", "last"), s3.read(key))
    s3.flip_bit("bad/last.ckpt/checkpoint/zero_pp_rank_1_mp_rank_00_optim_states.pt")
    base = CASES["zero3"] | {"plugin": {}}
    cases = {
        "named": base | {"resume": f"{s3.url}/bad/last.ckpt", "may_fail": True},
        "last": base | {"resume": "last", "dirpath": f"{s3.url}/bad"},
    }
    again = run("sharded.py", 2, s3.env, cases=cases)
    assert "On rank 1" in again.said("named")[0]["error"] and "is corrupt" in again.said("named", 1)[0]["error"]
    assert again.said("last")[0]["losses"] == later(done.said("zero3/stock")[0]["losses"], 4)


def test_a_failure_on_one_rank_is_named_on_all_and_the_previous_checkpoint_stays(s3):
    s3.proxy.spoil(lambda r: "step=6" in r.key and part_of("rank_1_mp")(r), Reply(403, "AccessDenied"))
    case = {"stage": 3, "plugin": {}, "dirpath": s3.url, "checkpoint": {"filename": "{step}"}}
    with job("sharded.py", 2, s3.env, cases={"case": case}) as started:
        assert started.wait() == [1, 1]
    assert "rank 1 reports: access denied" in started.output(0) and "access denied" in started.output(1)
    assert "step=4.ckpt/latest" in s3.keys() and not [key for key in s3.keys("step=6") if "async_ckpt/" not in key]


STAGES = {
    "capture": None,
    "upload": lambda r: "checkpoint-" in r.key and part_of("rank_1_mp")(r),
    "receipt": lambda r: r.operation == "Put" and r.key.endswith("-2/receipt-1"),
    "manifest": lambda r: r.operation == "Put" and r.key.endswith("-2/async_ckpt_manifest.json"),
    "retention": lambda r: r.operation == "Delete" and r.key.endswith("checkpoint/async_ckpt_manifest.json"),
}


@pytest.mark.parametrize("stage", STAGES)
def test_ranks_killed_during_an_overwrite_leave_a_whole_checkpoint(s3, monkeypatch, stage):
    overwrite = {"filename": "x", "enable_version_counter": False}
    case = {"stage": 3, "plugin": {"grace": 2}, "dirpath": s3.url, "checkpoint": overwrite, "epochs": 2}
    gate = s3.proxy.hold(STAGES[stage] or (lambda request: False), then=Reply(500, "InternalError"))
    with job("sharded.py", 2, s3.env, cases={"case": case | ({"kill_at": 4} if stage == "capture" else {})}) as started:
        eventually(lambda: "x.ckpt/latest" in s3.keys(), 300)
        uploaders = [
            pid for process in started.processes if process.poll() is None for pid in uploaders_of(process.pid)
        ]
        if stage != "capture":
            gate.await_request()
            victim = started.processes[stage in ("upload", "receipt")]
            for pid in (victim.pid, *uploaders_of(victim.pid)):
                os.kill(pid, signal.SIGKILL)
            gate.open()
        assert all(started.wait(120))
    eventually(lambda: all(map(is_gone, uploaders)))
    folder = s3.read("x.ckpt/latest").decode()
    assert json.loads(s3.read(f"x.ckpt/{folder}/async_ckpt_manifest.json"))["step"] == (
        4 if stage == "retention" else 2
    )
    assert main(["verify", str(s3.download("x.ckpt", "copy"))]) == 0


def test_a_plain_engine(s3):
    done = run("plain_deepspeed.py", 2, s3.env, url=s3.url)
    assert done.said("detached") == done.said("weights only") == [True, True]
    for stage in (2, 3):
        assert done.said(f"resumed{stage}", 1) == [[6, True], [2, True], [6, True]]
        assert (
            s3.read(f"{stage}/latest") == b"global_step6"
            and len({key.split("/")[1] for key in s3.keys(f"{stage}/best")}) == 1
        )
        assert s3.load(f"full{stage}.pt")["0.weight"].shape == (128, 128)
        (file,) = (key for key in s3.keys(f"whole{stage}/") if key.endswith(".pt"))
        assert_same(s3.load(file)["module"], s3.load(f"full{stage}.pt"))
    assert done.said("consolidated", 1) == [[8, 10, True, True]] * 2
    samples, goodput = next(Path("monitor").rglob("checkpoint_goodput.csv")).read_text().split()[-1].split(",")
    assert samples == "80" and 0 < float(goodput) < 1
    assert main(["export", str(s3.download("whole3", "copy")), "out.ckpt"]) == 0
    assert_same(dict(torch.load("out.ckpt")["state_dict"]), dict(s3.load("full3.pt")))
    torch.testing.assert_close(dict(s3.load("full3.pt")), dict(s3.load("full2.pt")))


def test_the_toggle_overlaps_deepspeed(s3):
    run(
        "sharded.py",
        2,
        s3.env | {"LIGHTNING_ASYNC_CKPT": f"{s3.url}/run"},
        cases={"case": {"stage": 2, "dirpath": "own"}},
    )
    assert "run/step=6.ckpt/latest" in s3.keys() and not Path("own").exists()

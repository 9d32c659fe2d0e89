"""Real Ray, on two nodes that have separate temporary directories. Workers get no credentials but the run's."""

import json
import os
import shutil
import signal
from itertools import pairwise
from pathlib import Path

import pytest
import ray.train
import torch

from harness.proxy import Reply
from lightning_async_ckpt.cli.main import main
from lightning_async_ckpt.format import catalog
from lightning_async_ckpt.storage.access import Access
from tests import manual
from tests.faults.recovery import newest_whole_step
from tests.support import eventually, is_gone, part_of, run

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]


def notes(key, rank=None):
    lines = Path("notes").read_text().splitlines() if Path("notes").exists() else []
    return [note for note in map(json.loads, lines) if key in note and rank in (None, note["rank"])]


def reports():
    return Path("reports").read_text().splitlines() if Path("reports").exists() else []


def checkpoint_keys(s3, name="run"):
    return [key for key in s3.keys(f"{name}/checkpoint_") if not key.endswith("snapshot.json")]


def test_ray_hears_of_a_checkpoint_only_once_it_is_committed_and_in_order(driver, s3):
    gate = s3.proxy.hold(part_of("000001/checkpoint.ckpt"))
    with driver({"own_metrics": True}) as started:
        eventually(lambda: 5 in [note["step"] for note in notes("step", 0)] or started.processes[0].poll(), 300)
        assert eventually(reports) in (["own 1"], ["own 1", "own 2"]), started.output()
        gate.open()
        (kept,) = started.succeed().said("kept")
    assert reports() == [
        line for step in (2, 4, 6) for line in (f"own {step - 1}", f"own {step}", f"checkpoint {step}")
    ]
    assert [f"{s3.name}/{key}" for key in checkpoint_keys(s3)] == [f"{path}/checkpoint.ckpt" for path, _ in kept]
    for key, (_, metrics) in zip(checkpoint_keys(s3), kept, strict=True):
        step = s3.load(key)["global_step"]
        assert (metrics["step"], metrics["score"]) == (step, (step - 4) ** 2)
    assert len([request for request in s3.proxy.requests if part_of("checkpoint.ckpt")(request)]) == 3
    assert len({note["tmp"] for note in notes("tmp")}) == 2


def test_a_pyarrow_filesystem_with_steps_scores_and_validation(driver, s3):
    keep = {"num_to_keep": 2, "checkpoint_score_attribute": "score", "checkpoint_score_order": "min"}
    case = {"options": {"every_n_train_steps": 1, "validation": True}}
    with driver(case, filesystem="pyarrow", keep=keep, workers=1) as started:
        (kept,) = started.succeed().said("kept")
    steps = {metrics["step"]: metrics["validated"] for _, metrics in kept}
    assert steps[4] == 4 and len(steps) <= 3
    assert sorted(s3.load(key)["global_step"] for key in checkpoint_keys(s3)) == sorted({*steps, 6})  # and the latest


def test_milestones_outlive_num_to_keep_and_a_rollback_goes_back_to_one(driver, s3, monkeypatch):
    def stored():
        found = catalog.find_all(Access(s3.options).store(s3.url), f"{s3.url}/run")
        return sorted((each.url.split("/")[4].partition("_")[0], each.stamp.step) for each in found)

    case = {"stage": 3, "options": {"every_n_train_steps": 1, "keep_every": "1ms for 2ms, 2 steps"}}
    with driver(case, keep={"num_to_keep": 1}, workers=1) as started:
        started.succeed()
    before = stored()
    assert before == [("checkpoint", 6), *(("milestone", step) for step in (2, 4, 5, 6))]
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    assert main(["rollback", f"{s3.url}/run", "--to", "4"]) == 0
    with driver(case, keep={"num_to_keep": 1}, workers=1) as started:
        started.succeed()
    assert [note["start"] for note in notes("start")] == [0, 4]
    assert stored() == sorted([*before, ("checkpoint", 6), ("milestone", 5), ("milestone", 6)])


def test_a_url_with_saves_by_time(driver, s3):
    url = f"{s3.url}?endpoint_override={s3.options['endpoint_url']}&region=us-east-1"
    case = {"options": {"seconds": 4}, "slow_steps": [2, 5]}
    with driver(case, s3.env, filesystem=None, path=url, worker_env=s3.env) as started:
        (kept,) = started.succeed().said("kept")
    saved = [metrics["step"] for _, metrics in kept]
    assert [s3.load(key)["global_step"] for key in checkpoint_keys(s3)] == saved
    assert {2, 5} <= set(saved)
    # A busy machine may make any other step due too, but only once the interval has passed since the last save.
    before = [note["time"] for note in notes("start", 0) + notes("done", 0)]
    after = [note["time"] for note in notes("step", 0) + notes("registered", 0)]
    assert all(after[step] - before[previous] >= 4 for previous, step in pairwise([0, *saved])), saved


def test_a_shared_path_with_consolidated_deepspeed(driver, tmp_path):
    with driver({"stage": 3, "options": {"consolidate": True}}, filesystem=None, path=str(tmp_path)) as started:
        (kept,) = started.succeed().said("kept")
    assert torch.load(f"{kept[-1][0]}/checkpoint.ckpt")["state_dict"]["first.weight"].shape == (128, 128)
    assert [note["registered"] for note in notes("registered")] == [[2, 4, 6]] * 2


@pytest.mark.parametrize("strategy", [{}, {"stage": 3}], ids=["ddp", "zero3"])
def test_a_worker_killed_in_mid_upload_restarts_from_the_last_committed_checkpoint(driver, s3, strategy):
    victim = int(bool(strategy))
    held = part_of("rank_1_mp") if strategy else part_of(".ckpt")
    # It would be retried for longer than this test waits, so the uploader has to give it up of its own accord.
    refused = s3.proxy.spoil(lambda request: "000002/" in request.key and held(request), Reply(500, "InternalError"))
    with driver(strategy | {"epochs": 2, "default_checkpointing": bool(strategy)}, failures=1) as started:
        eventually(lambda: refused, 300)
        eventually(lambda: reports() == ["checkpoint 2"])
        s3.proxy.requests.clear()
        os.kill(notes("start", victim)[0]["pid"], signal.SIGKILL)
        (kept,) = started.succeed().said("kept")
    assert [note["start"] for note in notes("start")] == [0, 0, 2, 2]
    assert [metrics["step"] for _, metrics in kept] == [2, 4]
    uploaders = [pid for note in notes("uploaders") for pid in note["uploaders"]]
    assert len(uploaders) == (4 if strategy else 2)
    eventually(lambda: all(map(is_gone, uploaders)))
    folders = tuple(path.partition("/")[2] for path, _ in kept)
    assert not [key for key in checkpoint_keys(s3) if not key.startswith(folders)] and not s3.uploads()
    assert main(["verify", str(s3.download("run", "copy"))]) == 0
    shards = [r.key for r in s3.proxy.requests if r.operation == "Head" and "zero_pp_rank" in r.key]
    assert len(shards) == len(set(shards)) == (4 if strategy else 0)


@pytest.mark.parametrize(
    ("options", "step"), [({}, 14), ({"every_n_train_steps": 5}, 10), ({}, 21)], ids=["epochs", "steps", "finished"]
)
def test_a_restart_adopts_a_checkpoint_that_ray_never_heard_of_and_continues_exactly(driver, s3, options, step):
    with driver({"options": options, "unreported": step}, failures=1, workers=1, keep={"num_to_keep": 1}) as started:
        (kept,) = started.succeed().said("kept")
    assert [note["start"] for note in notes("start")] == ([0, step] if step < 21 else [0])
    assert f"checkpoint {step}" in reports()
    ((resumed, unbroken),) = (note["weights"] for note in notes("weights"))
    assert resumed == unbroken and [f"{s3.name}/{key}" for key in checkpoint_keys(s3)] == [
        f"{kept[0][0]}/checkpoint.ckpt"
    ]


def test_a_retry_on_other_nodes_resumes_from_a_peers_copy(driver, s3, tmp_path):
    s3.proxy.spoil(part_of("checkpoint.ckpt"), Reply(500, "InternalError"))
    (tiers := tmp_path / "tiers").mkdir()
    case = {"stage": 3, "tiers": str(tiers), "options": {"every_n_train_steps": 4}, "epochs": 3}
    with driver(case, failures=1, load_module=True) as started:
        eventually(lambda: newest_whole_step([tiers / "1"]) or started.processes[0].poll(), 300)
        (tiers / "lost").touch()
        first = notes("start", 0)[0]
        for pid in (*first["uploaders"], first["pid"]):
            os.kill(pid, signal.SIGKILL)
        shutil.rmtree(tiers / "0")
        eventually(lambda: len(notes("start")) == 4 or started.processes[0].poll(), 300)
        assert not [key for key in s3.keys() if key.endswith("latest")], started.output()
        s3.proxy.rule = lambda request: None
        (kept,) = started.succeed().said("kept")
    assert [note["start"] for note in notes("start")] == [0, 0, 4, 4] and [m["step"] for _, m in kept] == [4]
    assert main(["verify", str(s3.download(kept[0][0].partition("/")[2], "copy"))]) == 0
    assert started.said("shape") == [[128, 128]]


def test_a_stored_checkpoint_stays_until_the_newer_one_from_the_tier_is_committed(driver, s3, tmp_path):
    refused = s3.proxy.spoil(part_of("000002/"), Reply(500, "InternalError"))
    options = {"spill_dir": str(tmp_path / "tier"), "every_n_train_steps": 2}
    case = {"options": options, "epochs": 1, "batches": 5, "mute_at_first": True}
    with driver(case, workers=1, failures=1) as started:
        eventually(lambda: refused or started.processes[0].poll(), 300)
        (stored,) = eventually(lambda: checkpoint_keys(s3))
        Path("notes.died").touch()
        (first,) = notes("start")
        for pid in (first["pid"], *first["uploaders"]):
            os.kill(pid, signal.SIGKILL)
        eventually(lambda: "Uploading s3://" in started.output() or started.processes[0].poll(), 300)
        tries = len(refused)
        eventually(lambda: len(refused) > tries + 1)
        assert checkpoint_keys(s3) == [stored]
        s3.proxy.rule = lambda request: None
        (kept,) = started.succeed().said("kept")
    assert [metrics["step"] for _, metrics in kept] == [4]
    assert [f"{s3.name}/{key}" for key in checkpoint_keys(s3)] == [f"{kept[0][0]}/checkpoint.ckpt"]


def test_sigterm_to_one_worker_commits_the_step_and_no_save_splits_an_accumulation(driver, s3):
    # DeepSpeed steps after every second batch, so also across the end of each odd epoch.
    case = {"stage": 2, "accumulate": 2, "batches": 9, "loader_workers": 1, "sigterm_after": 3, "epochs": 3}
    with driver(case, failures=1) as started:
        (kept,) = started.succeed().said("kept")
    assert [note["signalled"] for note in notes("signalled")] == [1] and "has received SIGTERM" in started.output()
    assert [note["start"] for note in notes("start")] == [0, 0, 2, 2]
    assert [note["saved_after"] for note in notes("saved_after", 0)] == [4, 10, 18, 27]
    assert [(metrics["epoch"], metrics["step"]) for _, metrics in kept] == [(0, 2), (1, 4), (1, 8), (2, 12)]
    assert "The process receives a SIGTERM" in started.output(), "Ray's own handler did not end the worker"


def test_a_continuous_checkpoint_in_a_worker_commits_on_sigterm_and_resumes_the_run(driver, s3, tmp_path):
    case = {"continuous": [str(tmp_path / "own")], "batches": 5, "sigterm_after": 2, "epochs": 1}
    with driver(case, failures=1) as started:
        (kept,) = started.succeed().said("kept")
    assert [note["start"] for note in notes("start")] == [0, 0, 3, 3] and [m["step"] for _, m in kept] == [5]
    assert sorted(path.name for path in Path("own").glob("*.ckpt")) == ["continuous-3.ckpt", "continuous-5.ckpt"]


def test_ray_hears_of_each_run_of_a_function_without_lightning(driver, s3, tmp_path):
    for _ in range(2):  # the second start trains nothing
        with driver({"own_url": str(tmp_path / "own")}) as started:
            (kept,) = started.succeed().said("kept")
        assert [note["step"] for note in notes("step", 0)] == [0, 1, 2] * 3
        assert [metrics for _, metrics in kept] == [{"score": 0.5, "step": 3}] * 3
    first, second, pointer = (path.partition("/")[2] for path, _ in kept)
    assert s3.load(f"{first}/checkpoint.ckpt")["global_step"] == 3 and second.startswith("run/fit-2/checkpoint_")
    assert json.loads(s3.read(f"{pointer}/checkpoint.json")) == {"url": f"{tmp_path}/own/continuous-3.ckpt"}


def test_a_callback_that_is_told_not_to_resume_starts_over_and_deletes_nothing(driver, s3):
    for _ in range(2):
        with driver({"options": {"resume": False}, "epochs": 1}, workers=1) as started:
            started.succeed()
    assert [note["start"] for note in notes("start")] == [0, 0] and len(checkpoint_keys(s3)) == 2


def test_a_killed_worker_spares_the_scripts_own_checkpoint_in_the_runs_folder(driver, s3):
    refused = s3.proxy.spoil(part_of("own.ckpt/checkpoint-"), Reply(500, "InternalError"))  # the overwrite
    with driver({"stage": 2, "epochs": 2, "own_path": f"{s3.url}/run/own.ckpt"}, workers=1):
        eventually(lambda: refused and s3.keys("run/own.ckpt/latest"), 300)
        (worker,) = notes("start")
        os.kill(worker["pid"], signal.SIGKILL)
        eventually(lambda: is_gone(worker["pid"]))
        s3.proxy.rule = lambda request: None
        eventually(lambda: all(map(is_gone, worker["uploaders"])))
    assert s3.keys("run/own.ckpt/latest"), "the committed checkpoint is gone"
    folder = s3.read("run/own.ckpt/latest").decode()
    assert s3.load(f"run/own.ckpt/{folder}/mp_rank_00_model_states.pt")["global_step"] == 4


def test_a_failed_save_fails_the_run_and_is_never_registered(driver, s3):
    s3.proxy.spoil(part_of("000002/"), Reply(403, "AccessDenied"))
    with driver(workers=1) as started:
        assert started.wait() == [1]
    assert "access denied" in started.output() and "checkpoint 4" not in reports()
    assert s3.options["secret"] not in started.output()


def test_tune_trials_share_a_node_and_a_stopped_one_leaves_nothing(driver, s3):
    refused = s3.proxy.spoil(
        lambda r: r.key.startswith("trial2/") and r.operation == "UploadPart" and ".ckpt" in r.key,
        Reply(500, "InternalError"),
    )
    stop = Path("stop").absolute()
    with driver({"ballast": 12}, workers=1, trials=3, stopped=2, stop_on=str(stop), linger=600) as started:
        eventually(lambda: refused, 400)
        assert s3.uploads()
        stop.touch()
        started.await_output("@@tuned")
        workers = [note["pid"] for note in notes("start")]
        eventually(lambda: all(map(is_gone, workers)))
        uploaders = [pid for note in notes("uploaders") for pid in note["uploaders"]]
        eventually(lambda: all(map(is_gone, uploaders)))
    assert len(set(uploaders)) == 3 and not checkpoint_keys(s3, "trial2") and not s3.uploads()
    for name in ("trial0", "trial1"):
        assert [s3.load(key)["global_step"] for key in checkpoint_keys(s3, name)] == [2, 4, 6]


@pytest.mark.parametrize("callback", ["stock", "own"])
def test_the_toggle_on_the_driver_reaches_an_unchanged_script(driver, s3, callback):
    gate = s3.proxy.hold(part_of("checkpoint.ckpt"))
    cold = {"cold": True, "worker_env": {"COLD_WORKERS": "1"}} if callback == "own" else {}
    with driver({"callback": callback, "epochs": 2}, {"LIGHTNING_ASYNC_CKPT": "1"}, **cold) as started:
        eventually(lambda: 3 in [note["step"] for note in notes("step", 0)] or started.processes[0].poll(), 300)
        assert not reports(), started.output()
        gate.open()
        (kept,) = started.succeed().said("kept")
    assert [s3.load(key)["global_step"] for key in checkpoint_keys(s3)] == [m["step"] for _, m in kept] == [2, 4]
    assert "LIGHTNING_ASYNC_CKPT is on" in started.output()


@pytest.mark.parametrize("script", ["ray_before.py", "ray_after.py"])
def test_the_examples(cluster, s3, script):
    done = run("example.py", env=cluster | s3.env, script=script, arguments=[f"{s3.name}/runs", "--cpu"])
    assert len([key for key in s3.keys() if key.endswith("/checkpoint.ckpt/latest")]) == 2
    assert ("Committed s3://" in done.output()) == (script == "ray_after.py")


def test_the_manuals_page(cluster, s3):
    manual.run_python("docs/ray.md", s3, cluster)
    assert len([key for key in s3.keys("runs/") if key.endswith("/checkpoint.ckpt")]) == 2


def test_restarted_workers_go_on_with_the_rows_of_ray_data_that_the_epoch_has_not_seen(cluster, tmp_path):
    run("ray_data.py", env=cluster, folder=str(tmp_path))
    workers = [[*map(json.loads, (tmp_path / f"rows{rank}").read_text().splitlines())] for rank in range(2)]
    assert [[is_first for is_first, _ in steps] for steps in workers] == [[True] * 11 + [False] * 5] * 2
    assert sorted(row for steps in workers for _, rows in steps[8:] for row in rows) == list(range(64))


# Last, because a node stays drained.
@pytest.mark.skipif(not hasattr(ray.train, "get_preemption_info"), reason="this Ray gives no notice")
def test_rays_preemption_notice_makes_one_save(driver, s3):
    case = {"options": {"every_n_train_steps": 1000}, "drain_at": 2, "epochs": 15, "step_seconds": 0.5}
    with driver(case) as started:
        (kept,) = started.succeed().said("kept")
    ((_, metrics),) = kept
    assert 2 <= metrics["step"] == s3.load(checkpoint_keys(s3)[0])["global_step"]

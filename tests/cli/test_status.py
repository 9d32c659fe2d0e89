"""`status`, on runs whose records and heartbeats are written here, so that every time is known."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness import ROOT
from lightning_async_ckpt.cli.main import main
from lightning_async_ckpt.lineage import attempts, pulse
from lightning_async_ckpt.lineage.pulse import Pulse
from lightning_async_ckpt.lineage.record import Record
from lightning_async_ckpt.storage.local import LocalStore
from tests.checkpointer.watching.loops import train, training
from tests.support import eventually


def put(path, data, date):
    LocalStore().put(os.path.abspath(path), data)
    os.utime(path, (date, date))


def attempt(number, ago, first, last, saves=(), folder="run", skew=0, **fields):
    """It began `ago` seconds ago, set up for 100 s, and then took 1 s for each step."""
    record, started, seconds = Record(number, f"owner{number}", f"node{number}"), time.time() - ago, 100 + last - first
    put(f"{folder}/{attempts.FOLDER}/{number}.json", record.encode().encode(), started + 100)
    beat = Pulse(
        *(record.host, fields.pop("machine", ""), fields.pop("pid", 0), started + seconds + skew, seconds),
        track=[(100, first, 0), (seconds, last, last - first)],
        saves=[(100 + step - first, step) for step in saves],
        newest=[(f"continuous-{step}.ckpt", step, number) for step in saves],
        **fields,
    )
    put(pulse.url_of(folder, pulse.name_of(record)), beat.encode(), started + seconds)
    for step in saves:
        put(f"{folder}/continuous-{step}.ckpt", b"", started + 100 + step - first)


def three_attempts(skew=0):
    attempt(1, 2000, 0, 500, saves=[200, 400], skew=skew)
    attempt(2, 1300, 400, 450, parent=1, ending="error", error="OutOfMemoryError", skew=-skew)
    attempt(3, 700, 400, 1000, saves=[700, 900], parent=1)


@pytest.mark.parametrize("skew", [0, 7200])
def test_it_counts_only_the_steps_that_were_kept_whatever_the_jobs_clocks_say(command, capsys, skew):
    three_attempts(skew)
    code, found = command(None, "status", "run")
    assert (code, found["state"], found["step"], found["stored_step"]) == (0, "running", 1000, 900)
    assert found["goodput"] == pytest.approx(0.5, abs=0.02) and found["stored_age"] >= 100
    ends = [(each["ended"], each["steps_done_twice"]) for each in found["attempts"]]
    assert ends == [("silent", 100), ("error", 50), (None, 0)]
    assert main(["status", "run"]) == 0 and "error, OutOfMemoryError" in capsys.readouterr().out


def test_a_copy_of_a_run_has_its_goodput(command):
    three_attempts()
    shutil.copytree("run", "copy", copy_function=shutil.copy)
    assert command(None, "status", "copy")[1]["goodput"] == pytest.approx(0.5, abs=0.02)


def test_a_folder_of_runs_gets_a_line_for_each_and_alerts_if_any_needs_its_owner(command, capsys):
    dead = subprocess.Popen(["true"])
    dead.wait()
    runs = {
        "a": ("running", {}),
        "b": ("finished", {"ending": "finished"}),
        "b/fit-2": ("stopped", {"ending": "notice"}),
        "deep/c": ("diverged", {"is_diverged": True, "ending": "finished"}),
        "e": ("hung", {"hung_for": 90}),
        "f": ("silent", {"ago": 200 + pulse.SILENT_AFTER}),
        "g": ("silent" if pulse.machine() else "running", {"machine": pulse.machine(), "pid": dead.pid}),
    }
    for name, (_, fields) in runs.items():
        attempt(1, first=0, last=100, saves=[80], folder=f"all/{name}", **{"ago": 200} | fields)
    code, found = command(None, "status", "all")
    assert code == 1 and [each["state"] for each in found] == [state for state, _ in runs.values()]
    assert [each["goodput"] for each in found[:3]] == pytest.approx([0.5, 0.5, 0.4])
    main(["status", "all"])
    assert len(capsys.readouterr().out.splitlines()) == 1 + len(runs)
    fine = [name for name in runs if command(None, "status", f"all/{name}")[0] == 0]
    assert fine == ["a", *"g" * (not pulse.machine())]  # b has a fold that is stopped
    assert [fold["state"] for fold in command(None, "status", "all/b")[1]["folds"]] == ["stopped"]


def test_a_run_of_an_earlier_release_and_a_damaged_heartbeat_still_show_the_stored_step(command):
    shutil.copytree(ROOT / "tests/compatibility/first-continuous/run", "old")
    with training() as run:
        train(run, 3)
    eventually(lambda: command(None, "status", "run")[0] == 0)
    next(Path("run").rglob("*.pulse")).write_text('{"track": [[1]]}')
    for folder, step in {"old": 9, "run": 3}.items():
        code, found = command(None, "status", folder)
        assert (code, found["state"], found["stored_step"], found["goodput"]) == (1, "silent", step, None)
        assert main(["status", folder]) == 1


def test_it_finds_a_save_that_a_killed_job_never_told_of(command):
    with training() as run:
        train(run, 3, saves=[2])
    eventually(lambda: command(None, "status", "run")[0] == 0)
    shutil.rmtree(f"run/{attempts.FOLDER}")
    attempt(1, 1000, 0, 2, saves=[2])
    _, found = command(None, "status", "run")
    assert (found["state"], found["step"], found["stored_step"]) == ("silent", 3, 3)


def test_a_rollback_is_an_attempt_and_the_steps_that_it_has_left_are_done_twice(command, capsys):
    def rows():
        return [(each["ended"], each["steps_done_twice"]) for each in found["attempts"]]

    with training(keep=9) as run:
        train(run, 6, saves=[2])
    before = eventually(lambda: (found := command(None, "status", "run"))[0] == 0 and found[1])
    assert command(None, "rollback", "run", "--to", 2)[0] == 0
    code, found = command(None, "status", "run")
    assert (code, found["state"], found["step"], found["stored_step"]) == (1, "stopped", 2, 2)
    assert rows() == [("finished", 4), ("rollback", None)] and found["goodput"] < before["goodput"]
    assert main(["status", "run"]) == 1 and "a rollback or a fork has chosen" in capsys.readouterr().out
    with training() as run:
        train(run, 4)
    found = eventually(lambda: (found := command(None, "status", "run"))[0] == 0 and found[1])
    assert (found["step"], found["stored_step"]) == (4, 4)
    assert rows() == [("finished", 4), ("rollback", None), ("finished", 0)]


def test_a_missing_run_is_an_error_that_says_what_is_there(command):
    Path("other").mkdir(), Path("other/best.ckpt").touch()
    for folder, cause in {"nowhere": "There is nothing at", "other": "There is no run in or below"}.items():
        code, found = command(None, "status", folder)
        assert code == 2 and cause in found["error"]
    assert os.listdir() == ["other"]


def test_its_requests_do_not_grow_with_a_runs_files_and_it_goes_by_the_stores_clock(s3, command, monkeypatch):
    monkeypatch.setattr("lightning_async_ckpt.lineage.newest_stored._ONE_PAGE", 5)
    for number in range(60):
        s3.write(f"run/a{number}", b"")
    attempt(1, 200, 0, 100, saves=[80])
    for path in filter(Path.is_file, Path("run").rglob("*")):
        s3.write(str(path), path.read_bytes())
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 600)
    code, found = command(s3, "status", f"{s3.url}/run")
    assert (code, found["state"], found["stored_step"]) == (0, "running", 80) and found["stored_age"] < 300
    lists = [request for request in s3.proxy.requests if request.operation == "List"]
    assert sum(int(r.query.get("max-keys", [60])[0]) for r in lists if r.query["prefix"] == ["run/"]) <= 6
    assert len(s3.proxy.requests) < 12 and {r.operation for r in s3.proxy.requests} == {"List", "Get", "Head"}


def test_the_plot_marks_saves_and_restarts_and_a_bad_file_or_no_matplotlib_is_explained(command, monkeypatch):
    three_attempts()
    assert command(None, "status", "run", "--plot", "run.svg")[0] == 0
    assert all(f"<!-- {label} -->" in Path("run.svg").read_text() for label in ("save", "restart", "steps done twice"))
    code, found = command(None, "status", "run", "--plot", "nowhere/run.png")
    assert code == 2 and "Cannot write the plot" in found["error"]
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "lightning-async-ckpt[plot]" in command(None, "status", "run", "--plot", "run.png")[1]["error"]

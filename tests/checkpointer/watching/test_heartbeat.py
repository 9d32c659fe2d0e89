"""The heartbeat and the figures cost the run nothing, whatever the store does."""

import csv
import threading
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.fabric.loggers import CSVLogger as FabricLogger
from lightning.pytorch.loggers import CSVLogger

from harness.proxy import Reply
from lightning_async_ckpt import AsyncS3CheckpointIO, ContinuousCheckpoint
from lightning_async_ckpt.checkpointer.watching import heartbeat
from lightning_async_ckpt.checkpointer.watching.tally import Tally
from lightning_async_ckpt.cli.main import main
from lightning_async_ckpt.lineage import attempts, pulse
from lightning_async_ckpt.storage.local import LocalStore
from tests.checkpointer.watching.loops import checkpointer, status_of, train, training
from tests.models import fit
from tests.support import eventually


def is_pulse(request):
    return request.key.endswith(".pulse")


def test_a_heartbeat_that_is_stuck_holds_up_no_save_and_no_exit(s3, monkeypatch):
    monkeypatch.setattr(heartbeat, "LAST_WRITE_SECONDS", 0.01)
    gate = s3.proxy.hold(is_pulse)
    with training(s3.url, storage_options=s3.options) as run:
        gate.await_request()
        train(run, 3, saves=[2])
    assert s3.keys("c") == ["continuous-2.ckpt", "continuous-3.ckpt"]
    assert not any(request.is_answered for request in filter(is_pulse, s3.proxy.requests))


def test_a_heartbeat_that_is_refused_fails_nothing_and_is_mentioned(s3, monkeypatch, caplog):
    monkeypatch.setattr(pulse, "PERIOD", 0.01), monkeypatch.setattr(heartbeat, "_LEAST_GAP_SECONDS", 0.01)
    refused = s3.proxy.spoil(is_pulse, Reply(403, "AccessDenied"))
    with training(s3.url, storage_options=s3.options) as run:
        eventually(lambda: len(refused) > 5)
        train(run, 3)
    assert s3.keys("c") == ["continuous-3.ckpt"] and caplog.text.count("Cannot write the run's heartbeat") == 1


def test_a_long_restore_shows_as_running_and_leaves_nothing(monkeypatch):
    monkeypatch.setattr(pulse, "PERIOD", 0.01), monkeypatch.setattr(heartbeat, "_LEAST_GAP_SECONDS", 0.01)
    with checkpointer() as run:
        resume, starting = run.resume_loop, Path(pulse.url_of("run", pulse.STARTING))
        run.resume_loop = lambda: (eventually(starting.exists), seen.append(status_of("run")), resume())
        seen = []
        run.restore()
        eventually(lambda: not starting.exists())
    assert seen[0]["state"] == "running" and "set-up or restore" in seen[0]["detail"]


def test_an_error_is_stored_without_its_text_and_the_commands_leave_the_heartbeat_alone(capsys):
    with pytest.raises(ValueError), training() as run:
        train(run, 3, saves=[2])
        eventually(lambda: status_of("run").get("state") == "running")
        assert pulse.live(LocalStore(), str(Path("run").absolute()))
        raise ValueError("hunter2")
    found = eventually(lambda: (found := status_of("run"))["state"] == "stopped" and found)
    assert [found["attempts"][0][key] for key in ("ended", "error", "steps_done_twice")] == ["error", "ValueError", 1]
    (file,) = Path("run", attempts.FOLDER).glob("*.pulse")
    assert "hunter2" not in file.read_text() and not pulse.live(LocalStore(), str(Path("run").absolute()))
    assert [main([*command, "run"]) for command in (["ls"], ["verify"], ["gc", "--delete"])] == [0, 0, 0]
    assert "pulse" not in capsys.readouterr().out and file.exists()


def test_a_run_that_was_stopped_at_its_last_step_is_finished_once_a_restart_finds_that():
    def loop():
        with checkpointer() as run:
            for _ in run.continuous([0, 1], steps=2):
                if run.step == 1:
                    run.save_and_stop()

    with pytest.raises(SystemExit):
        loop()
    eventually(lambda: status_of("run")["state"] == "stopped")
    loop()
    eventually(lambda: status_of("run")["state"] == "finished")


def test_the_figures_count_what_a_failure_would_lose_and_the_earlier_attempts():
    with training() as run:
        train(run, 2)
    with training() as run:
        train(run, 7, saves=[4])
        assert run.figures["steps_at_risk"] == 3 and run.figures["work_at_risk_s"] > 0
        assert 0 < eventually(lambda: run.figures.get("goodput")) < 1 and run.watch._earlier[1] > 0
    assert run.figures["steps_at_risk"] == 0
    eventually(lambda: not any(t.name in ("async-ckpt-hangs", "async-ckpt-heartbeat") for t in threading.enumerate()))


def test_a_tally_stays_small_and_leaves_out_the_compile_and_the_stalls():
    tally = Tally(5.0, 0)
    for step in range(1, 20_001):
        tally.note_batch(105.0 + step, step, 100.0 if step == 1 else 1.0)
        tally.note_commit(tally.last)
    tally.note_stall(0.5), tally.note_batch(20_106.0, 20_001, 1.0)
    track = tally.track()
    assert (track[0], track[-1], tally.saves[-1][1]) == ((5, 0, 0), (20_106, 20_001, 20_000.5), 20_000)
    for steps in ([point[1] for point in track], [save[1] for save in tally.saves]):
        assert len(steps) < 205 and max(map(int.__sub__, steps[1:], steps)) < 400


def logged(name):
    with open(next(Path().rglob("metrics.csv"))) as file:
        return {int(row["step"]): float(row[name]) for row in csv.DictReader(file) if row[name] and row["step"]}


def test_lightnings_loggers_get_the_figures_and_its_monitors_do_not():
    made = fit(None, ContinuousCheckpoint("run", upload_interval=3600), logger=CSVLogger("."), log_every_n_steps=5)
    assert logged("checkpoint/steps_at_risk").items() >= {5: 5, 10: 10, 12: 0}.items()
    assert 0 < logged("checkpoint/goodput")[10] < 1 and list(made.callback_metrics) == ["score"]


def test_fabrics_loggers_get_the_figures():
    io, net = AsyncS3CheckpointIO("run"), torch.nn.Linear(4, 4)
    fabric = L.Fabric(accelerator="cpu", plugins=[io], loggers=FabricLogger("."))
    net = fabric.setup(net)
    for batch in io.continuous(fabric, {"net": net}, [torch.ones(4)], steps=50, upload_interval=3600):
        fabric.backward(net(batch).sum())
    fabric.logger.finalize("success")
    assert 0 < logged("checkpoint/goodput")[50] < 1

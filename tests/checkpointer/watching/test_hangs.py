"""A job that stands still says where, and with `hang_timeout` makes way for its restart."""

import signal
import sys
import threading

import pytest
import torch

from lightning_async_ckpt.checkpointer.watching import hangs, idleness, progress
from lightning_async_ckpt.checkpointer.watching.idleness import LEAST_SECONDS, PATIENT_SECONDS, Idleness, Reason
from lightning_async_ckpt.checkpointer.watching.stacks import frames
from lightning_async_ckpt.cli.main import main
from tests.checkpointer.watching.loops import status_of, train, training
from tests.models import Hook, fit
from tests.support import eventually, job, part_of
from tests.support import run as run_job


def test_the_limit_follows_the_runs_own_longest_wait():
    idle = Idleness(None)
    assert idle.until_report == LEAST_SECONDS
    idle.note_wait(900, Reason.ONE_OFF), idle.note_progress()  # a compile says nothing about steps
    assert idle.until_report == LEAST_SECONDS
    idle.note_wait(100), idle.note_progress(), idle.note_wait(499)
    assert (idle.until_report, idle.until_exit) == (1, float("inf"))


@pytest.mark.parametrize("why", [Reason.ONE_OFF, Reason.FIRST_OF_ITS_KIND, Reason.OTHER_RANK])
def test_a_wait_with_a_reason_gets_more_time_but_not_for_ever(why):
    idle = Idleness(10)
    idle.note_wait(PATIENT_SECONDS / 2, why), idle.note_wait(9)
    assert idle.until_exit == 1 and (idle.until_report > 0) == (why is not Reason.OTHER_RANK)
    idle.note_wait(PATIENT_SECONDS / 2 + 1, why)
    assert idle.until_exit <= 0 and idle.until_report <= 0


@pytest.fixture
def exits(monkeypatch):
    """In place of the exit, which would end the tests too."""
    monkeypatch.setattr(hangs, "_TICK_SECONDS", 0.01)
    monkeypatch.setattr(hangs.HangWatch, "_tell_watchdog", lambda *_: None)
    monkeypatch.setattr(hangs.HangWatch, "_exit", lambda watch: (found.append(watch.progress), watch._stopped.wait()))
    found = []
    return found


def outlast(checkpointer, seconds):
    eventually(lambda: checkpointer.watch._hangs._idle.seconds > seconds or checkpointer.watch._hangs.hung_for)


def test_a_hang_shows_in_the_log_and_the_status_until_training_goes_on(exits, monkeypatch, caplog):
    monkeypatch.setattr(idleness, "LEAST_SECONDS", 0.2)
    with training() as run:
        outlast(run, 0.4)
        assert "seems to hang" not in caplog.text  # in the first step
        train(run, 2)
        eventually(lambda: status_of("run").get("state") == "hung" and "seems to hang" in caplog.text)
        assert main(["status", "run"]) == 1 and not exits
        assert "which trains" in caplog.text and f"in {sys._getframe().f_code.co_name}" in caplog.text
        monkeypatch.setattr(idleness, "LEAST_SECONDS", 600)
        next(iter(torch.utils.data.DataLoader([0])))  # as the loop's own validation does
        eventually(lambda: status_of("run")["state"] == "running")


@pytest.mark.parametrize("slow", ["steps", "validations"])
def test_a_run_whose_steps_or_validations_always_take_long_is_not_said_to_hang(exits, monkeypatch, caplog, slow):
    monkeypatch.setattr(idleness, "LEAST_SECONDS", 0.1)
    monkeypatch.setattr(idleness, "_TIMES_LONGEST", 1000)  # a loaded machine stretches these short waits
    with training() as run:
        train(run, 2 * (slow == "validations"))
        for _ in range(3):
            run.state["net"].train(slow == "steps")
            outlast(run, 0.3)
            run.state["net"].train()
            run.after_step()
            run.watch._hangs._idle.seconds = 0
    assert "seems to hang" not in caplog.text


def test_a_first_validation_and_the_last_upload_are_no_hang_but_a_later_validation_can_be(exits, s3):
    from lightning_async_ckpt import AsyncS3CheckpointIO, ContinuousCheckpoint

    def in_validation(trainer):
        watch = callback.checkpointer.watch._hangs
        if trainer.current_epoch == 0 and not trainer.sanity_checking:
            watch._idle._timeout = 0.1
            outlast(callback.checkpointer, 0.3)
            assert not exits
            watch._idle._timeout = 600
        elif trainer.current_epoch == 1:
            watch._idle._timeout = 0.1
            eventually(lambda: exits)

    def open_once_the_watch_is_over():
        gate.await_request()
        watching.extend(thread for thread in threading.enumerate() if thread.name == "async-ckpt-hangs")
        gate.open()

    gate, watching = s3.proxy.hold(part_of("continuous-8")), []
    threading.Thread(target=open_once_the_watch_is_over, daemon=True).start()
    callback, io = ContinuousCheckpoint(s3.url, hang_timeout=600), AsyncS3CheckpointIO(storage_options=s3.options)
    fit(io, callback, Hook(on_validation_batch_start=in_validation), max_epochs=2, enable_checkpointing=False)
    assert len(exits) == 1 and gate.reached.is_set() and not watching


def test_waiting_for_a_slow_store_is_no_hang(exits, s3):
    def open_later():
        try:
            eventually(lambda: any(frame.f_code.co_name == "drain" for frame, _ in frames(trainer)))
            eventually(lambda: idle.seconds and not idle._own_fault)
            idle._timeout = 0.1
            outlast(run, idle.seconds + 0.3)
            idle._timeout = 600
        finally:
            gate.open()

    gate, trainer = s3.proxy.hold(part_of("continuous-3")), threading.get_ident()
    with training(s3.url, storage_options=s3.options, hang_timeout=600) as run:
        idle = run.watch._hangs._idle
        train(run, 2)
        run.intervals.is_due = True
        run.after_step()
        (opener := threading.Thread(target=open_later)).start()
        run.wait(), opener.join()
    assert not exits and idle.seconds + idle._longest > 0


def test_a_compile_is_told_by_the_modules_that_run_it():
    seen = set()

    def backend(graph, inputs):
        seen.update(frame.f_globals["__name__"] for frame, _ in frames(threading.get_ident()))
        return graph

    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert seen & set(progress._SLOW_MODULES)


@pytest.mark.slow
def test_when_one_rank_of_two_hangs_both_say_where_and_exit_once_the_pending_save_has_landed(s3):
    gate = s3.proxy.hold(part_of("continuous-2"))
    with job("hang.py", 2, s3.env, url=s3.url, how="wait", timeout=4, rank=1, is_distributed=True) as started:
        for rank in (0, 1):
            started.await_output("once its saves have landed", rank)
        gate.await_request()
        eventually(lambda: status_of(s3.url, s3.options)["state"] == "hung")
        assert [process.poll() for process in started.processes] == [None, None]
        gate.open()
        assert started.wait() == [124, 124]
    assert "in backward" in started.output(0) and "in stand_still" in started.output(1)
    found = status_of(s3.url, s3.options)
    assert (found["state"], found["stored_step"], found["attempts"][0]["ended"]) == ("stopped", 2, "hang")


@pytest.mark.slow
def test_a_rank_that_waits_while_another_validates_alone_does_not_hang():
    done = run_job("hang.py", 2, url="run", how="validate", timeout=5, is_distributed=True)
    assert "seems to hang" not in done.output(0) + done.output(1)


@pytest.mark.slow
def test_a_hang_that_holds_the_gil_is_shown_and_ended_too():
    with job("hang.py", url="run", how="gil", timeout=2) as started:
        assert started.wait(120) == [-signal.SIGKILL]
    assert "holds the GIL" in started.output() and "in stand_still" in started.output()

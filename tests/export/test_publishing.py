"""A run publishes its weights while it trains, and nothing that goes wrong there harms it."""

import json
import logging
import os
import signal
from contextlib import contextmanager

import psutil
import pytest
import safetensors.torch
import torch
import transformers

from harness import warm
from lightning_async_ckpt import Checkpointer, ContinuousCheckpoint
from lightning_async_ckpt.checkpointer import publishing
from lightning_async_ckpt.errors import SettingsError
from tests import models, support
from tests.support import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def publishers(monkeypatch, caplog):
    """They start warm. While `hold` is set, each new one is stopped before it has its order, and is put in `held`."""
    caplog.set_level(logging.INFO, "lightning_async_ckpt")
    popen = publishing.subprocess.Popen

    class Publishers:
        hold, held = False, []

    def start(command, **options):
        if publishing._MODULE not in command:
            return popen(command, **options)
        with warm.python():
            process = popen(command, **options)
        if Publishers.hold:
            process.send_signal(signal.SIGSTOP)
            Publishers.held.append(process)
        return process

    monkeypatch.setattr(publishing.subprocess, "Popen", start)
    yield Publishers
    for process in Publishers.held:
        process.kill()


@contextmanager
def training(url, target, **keywords):
    """Gives the run, and a function that trains a step and commits it. Each weight then equals the step."""
    net = torch.nn.Linear(2, 2)
    with Checkpointer(url, {"net": net}, publish=target, **{"publish_interval": 1e-6} | keywords) as run:
        run.restore()

        def step(value=None):
            for parameter in net.parameters():
                parameter.data.fill_(value or run.step + 1)
            run.intervals.is_due = True
            run.after_step()
            run.wait()

        yield run, step


def published(folder):
    file = folder / "model.safetensors"
    return file.exists() and safetensors.torch.load(file.read_bytes())["bias"][0].item()


def test_weights_appear_while_training_goes_on_and_rotation_spares_their_source(tmp_path, publishers):
    publishers.hold = True
    with training(tmp_path / "run", tmp_path / "model", keep=1, publish_interval="1h") as (_, step):
        for _ in range(4):
            step()
        (process,) = eventually(lambda: publishers.held)
        publishers.hold = False
        process.send_signal(signal.SIGCONT)
        assert eventually(lambda: published(tmp_path / "model")) == 1
        step()
    assert published(tmp_path / "model") == 5
    assert [path.name for path in (tmp_path / "run").glob("*.ckpt")] == ["continuous-5.ckpt"]


def test_an_overflow_is_reported_and_replaces_nothing_and_training_goes_on(s3, tmp_path, caplog):
    options = {"publish_dtype": torch.float16, "storage_options": s3.options}
    with training(tmp_path, f"{s3.url}/model", **options) as (_, step):
        step(1)
        step(1e6)
        eventually(lambda: "Published step 1" in caplog.text)
        step(1e6)
    assert "Could not publish step 3" in caplog.text and "too large for float16" in caplog.text
    bias = safetensors.torch.load(s3.read("model/model.safetensors"))["bias"]
    assert bias.dtype == torch.float16 and bias.tolist() == [1, 1]


def test_a_notice_does_not_wait_for_a_publisher_and_a_finished_run_makes_up_for_it(tmp_path, publishers):
    publishers.hold = True
    with pytest.raises(SystemExit), training(tmp_path / "run", tmp_path / "model") as (run, step):
        step()
        step()
        (process,) = eventually(lambda: publishers.held)
        run.save_and_stop()
        step()
    process.send_signal(signal.SIGCONT)
    eventually(lambda: not psutil.pid_exists(process.pid))
    assert not published(tmp_path / "model")
    publishers.hold = False
    with Checkpointer(tmp_path / "run", {"net": torch.nn.Linear(2, 2)}, publish=tmp_path / "model") as run:
        assert not list(run.continuous([0], steps=3))
    assert published(tmp_path / "model") == 3


def test_an_overtaken_attempt_publishes_nothing_and_a_killed_publisher_is_reported(tmp_path, publishers, caplog):
    publishers.hold = True
    with pytest.raises(KeyboardInterrupt), training(tmp_path / "run", tmp_path / "model") as (_, step):
        step()
        step()
        os.kill(eventually(lambda: publishers.held)[0].pid, signal.SIGKILL)
        eventually(lambda: "its process ended with signal 9" in caplog.text)
        eventually(lambda: step() or len(publishers.held) == 2)
        first = tmp_path / "run/.async_ckpt.attempts/1.json"
        first.with_stem("2").write_text(json.dumps(json.loads(first.read_text()) | {"attempt": 2, "owner": "other"}))
        publishers.held[1].send_signal(signal.SIGCONT)
        eventually(lambda: "has taken over the run" in caplog.text)
        raise KeyboardInterrupt
    assert not published(tmp_path / "model")


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("run", "a folder of its own"),
        ("base", "another program has saved"),
        ("base/model.safetensors", "base/model.safetensors"),
        ("s3://no-such-bucket/model", "no-such-bucket"),
    ],
)
def test_a_bad_target_is_refused_before_the_first_step(s3, tmp_path, monkeypatch, target, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "base").mkdir()
    safetensors.torch.save_file({"bias": torch.ones(1)}, "base/model.safetensors")
    with pytest.raises(SettingsError, match=cause), training("run", target, storage_options=s3.options):
        pytest.fail("it trains")
    assert published(tmp_path / "base") == 1


@pytest.mark.parametrize("kind", ["fsdp", pytest.param("zero3", marks=pytest.mark.xdist_group("deepspeed"))])
def test_a_sharded_model_is_published_whole_for_from_pretrained(kind):
    with warm.python(warm.TRANSFORMERS):
        support.run("publishing.py", 2, kind=kind)
    model, report = transformers.AutoModelForCausalLM.from_pretrained("model", output_loading_info=True)
    assert not (report["missing_keys"] or report["unexpected_keys"])
    trained = {name: value.bfloat16() for name, value in torch.load("weights-0.pt").items()}
    torch.testing.assert_close(dict(model.state_dict()), trained, atol=0, rtol=0)


def test_of_two_runs_in_one_fit_only_one_takes_the_variable(monkeypatch):
    def noted(order, *arguments, publication=publishing._Publication):
        runs.add(order.run)
        return publication(order, *arguments)

    runs = set()
    monkeypatch.setattr(publishing, "_Publication", noted)
    monkeypatch.setenv("LIGHTNING_ASYNC_CKPT_PUBLISH", " 'model' ")
    made = models.fit(None, ContinuousCheckpoint("a"), ContinuousCheckpoint("b"), max_epochs=1)
    assert len(runs) == 1
    torch.testing.assert_close(safetensors.torch.load_file("model/model.safetensors"), made.model.state_dict())

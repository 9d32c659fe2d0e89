"""The Ray examples are run in tests/integrations/ray."""

import os
import subprocess
import sys

import pytest

from examples import demo
from harness import ROOT, warm
from harness.scheduler import Job
from tests.support import eventually, run

pytestmark = pytest.mark.slow
needs_much_memory = pytest.mark.xdist_group("distilgpt2")  # so that no two run at once


@needs_much_memory
def test_the_demo_preempts_and_resumes_a_real_model(tmp_path):
    """It downloads distilgpt2, unless that is in Hugging Face's cache."""
    with (
        warm.python(warm.TRANSFORMERS),
        Job(["-m", "examples.demo", "--steps=2"], ROOT, {}, tmp_path / "output") as job,
    ):
        eventually(job.is_over, 550)
    assert job.status == 0, job.output()
    assert "Every step ran exactly once." in job.output() and "Its weights and losses equal" in job.output()
    status = job.output().partition("$ lightning-async-ckpt status")[2]
    assert "finished: it reached its last step" in status and "notice" in status


@needs_much_memory
def test_the_trainer_example_is_preempted_and_ends_bit_for_bit(tmp_path):
    """It downloads distilgpt2, unless that is in Hugging Face's cache."""
    command = [sys.executable, ROOT / "examples/finetune_trainer.py", tmp_path / "run", "--steps=4"]
    with warm.python(warm.TRANSFORMERS):
        unbroken, expected = demo.train([*command, "--stock"], steps=4)
        stopped, _ = demo.train(command, steps=4, notice_after=1)
        resumed, weights = demo.train(command, steps=4)
    assert [*stopped, *resumed] == [1, 2, 3, 4] and resumed
    assert (stopped | resumed, weights) == (unbroken, expected)


def test_the_zero3_example_resumes(s3):
    for epochs in (1, 2):
        done = run("example.py", 2, s3.env, script="zero3.py", arguments=[s3.url, "--devices=2", f"--epochs={epochs}"])
    assert f"Restored all states from the checkpoint at {s3.url}/last.ckpt" in done.output()
    assert s3.load("weights/full.ckpt")["state_dict"]["net.0.weight"].shape == (256, 256)


def test_the_fabric_example_and_the_cli_config(s3, warm_python):
    config = ["fit", "--config", str(ROOT / "examples/cli.yaml"), "--trainer.plugins.url", f"{s3.url}/cli"]
    for script, arguments in (("fabric_loop.py", [f"{s3.url}/fabric"]), ("cli.py", config)):
        command = [sys.executable, ROOT / "examples" / script, *arguments]
        done = subprocess.run(command, env=os.environ | s3.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    assert {"fabric/continuous-24.ckpt", "fabric/final.ckpt", "cli/continuous-24.ckpt"} <= set(s3.keys())

"""The Ray examples are run in tests/integrations/ray."""

import os
import subprocess
import sys

import pytest

from harness import ROOT, warm
from harness.scheduler import Job
from tests.support import eventually, run

pytestmark = pytest.mark.slow


def test_the_demo_preempts_and_resumes_a_real_model(tmp_path):
    """It downloads distilgpt2, unless that is in Hugging Face's cache."""
    with (
        warm.python(warm.TRANSFORMERS),
        Job(["-m", "examples.demo", "--steps=2"], ROOT, {}, tmp_path / "output") as demo,
    ):
        eventually(demo.is_over, 550)
    assert demo.status == 0, demo.output()
    assert "Every step ran exactly once." in demo.output() and "Its weights and losses equal" in demo.output()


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

"""An unchanged script gets the same from the variables."""

import re
import signal
import sys
from pathlib import Path

import pytest

from harness import free_port, scheduler, warm
from tests.support import eventually

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("script.py")
VARIABLES = {"LIGHTNING_ASYNC_CKPT": "./run", "LIGHTNING_ASYNC_CKPT_CONTINUOUS": "1"}


def started(name, *command, env):
    with warm.python(warm.TRANSFORMERS):
        return scheduler.Job(command, Path.cwd(), env, Path(name).absolute())


def said(job, label):
    eventually(job.is_over, 240)
    assert job.status == 0, job.output()[-4000:]
    return re.findall(rf"@@{label} (.*)", job.output())


def test_a_trainer_under_accelerate_launch_saves_on_a_notice_and_resumes_exactly():
    def launch(name, env):
        launcher = [Path(sys.executable).with_name("accelerate"), "launch", "--multi_gpu", "--num_processes=2"]
        return started(name, *launcher, f"--main_process_port={free_port()}", SCRIPT, "trainer", env=env)

    with launch("stopped", VARIABLES) as job:
        eventually(lambda: job.output().count("@@held") == 2 or job.is_over(), 240)
        job.signal(signal.SIGTERM, [job.pid])
        eventually(lambda: "Saving at the end of this step" in job.output() or job.is_over())
        Path("go").touch()
        eventually(job.is_over, 240)
    assert "Stopping on a notice" in job.output(), job.output()[-4000:]
    assert Path("run/checkpoint-2/rng_state_1.pth").exists() and not list(Path("out").iterdir())
    with launch("resumed", VARIABLES) as resumed:
        assert said(resumed, "steps")[0] in ("[4, 5, 6, 7, 8]", "[5, 6, 7, 8]")
    with launch("stock", {}) as stock:
        assert said(stock, "weights") == said(resumed, "weights")


def test_accelerate_saves_under_the_url_and_skips_batches_only_when_asked():
    with started("output", SCRIPT, "accelerate", env=VARIABLES) as job:
        assert said(job, "batches") == ["[0, 1, 2, 3]", "[2, 3]"]
    assert Path("run/state/optimizer.bin").exists() and not Path("state").exists()
    assert job.output().count("has no effect on a loop of your own") == 1

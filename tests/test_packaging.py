"""The package, outside the checkout, in an environment that has only its dependencies."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from harness import ROOT
from tests.manual import blocks
from tests.support import PROGRAMS, eventually, part_of

pytestmark = pytest.mark.slow

SOURCES = ("lightning_async_ckpt", "lightning_async_ckpt.pth", "pyproject.toml", "README.md", "LICENSE")
STAND_INS = (ROOT / "examples/model.py").read_text() + "\nmodel, loader = Model(), data()"


def call(*command, **env):
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": ""} | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture
def python(tmp_path):
    venv.create("env", symlinks=True)
    (site,) = Path("env").glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "lightning_async_ckpt" not in entry.name and entry.name != "__pycache__":
            (site / entry.name).symlink_to(entry)
    Path("source").mkdir()
    for name in SOURCES:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, Path("source", name))
    return str(tmp_path / "env/bin/python")


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_it_installs_and_runs(python, s3, tmp_path, form):
    if form == "wheel":  # by way of an sdist
        call(sys.executable, "-m", "build", "--no-isolation", "--outdir=dist", "source")
        (target,) = Path("dist").glob("*.whl")
    else:
        git = ("git", "-C", "source", "-c", "user.name=test", "-c", "user.email=test@localhost")
        for arguments in (["init"], ["add", "."], ["commit", "-m", "All"]):
            call(*git, *arguments)
        target = f"git+file://{tmp_path}/source"
    call(python, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", target)
    shutil.rmtree("source")
    call(python, PROGRAMS / "train.py", LIGHTNING_ASYNC_CKPT=s3.url, **s3.env)
    assert f"ok  {s3.url}/last.ckpt" in call("env/bin/lightning-async-ckpt", "verify", s3.url, **s3.env)
    Path("quick_start.py").write_text("\n".join([STAND_INS, *blocks("docs/lightning.md", "python", s3.name)]))
    call(python, "quick_start.py", **s3.env)
    assert "run/last.ckpt" in s3.keys() and call("env/bin/lightning-async-ckpt", "--version").startswith("lightning-")
    hook = call(python, "-c", "import os; print(os.environ['RAY_RUNTIME_ENV_HOOK'])", LIGHTNING_ASYNC_CKPT="1")
    assert hook.startswith("lightning_async_ckpt.") and list(Path("env").glob("lib/*/*/lightning_async_ckpt/py.typed"))


def test_a_copy_that_is_not_installed_still_overlaps(python, s3):
    gate = s3.proxy.hold(part_of(".ckpt"))
    env = os.environ | s3.env | {"PYTHONPATH": "source"}
    command = [python, PROGRAMS / "train.py", f'{{"plugin": {{"url": "{s3.url}"}}}}']
    with open("log", "w") as log, subprocess.Popen(command, env=env, stdout=log, stderr=log) as process:
        try:
            eventually(lambda: "@@step 7" in Path("log").read_text() or process.poll(), 200)
            assert "last.ckpt" not in s3.keys()
        finally:
            gate.open()
    assert process.returncode == 0 and s3.load("last.ckpt")["global_step"] == 8, Path("log").read_text()

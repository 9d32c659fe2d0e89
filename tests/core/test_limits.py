"""Real limits: a full disk, a container's tiny /dev/shm, and a cgroup. They need the rights to set these up."""

import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from tests.support import PROGRAMS, eventually, run

pytestmark = pytest.mark.slow


def with_small_disk(folder, size, **config):
    """Runs limited.py in a mount namespace of its own."""
    enter = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        f'mount -t tmpfs -o size={size} none "$0" && "$@"',
        folder,
    ]
    if sys.platform != "linux" or subprocess.run([*enter, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a mount namespace")
    result = subprocess.run(
        [*enter, sys.executable, PROGRAMS / "limited.py", json.dumps(config)], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return [json.loads(line.partition(" ")[2]) for line in result.stdout.splitlines()]


def test_a_full_disk_fails_the_save_and_keeps_the_old_checkpoint(tmp_path):
    said = with_small_disk(tmp_path, "16m", path=f"{tmp_path}/x.ckpt", saves=[[4, {}], [30, {}], [4, {}]])
    assert "No space left on device. Free some space" in said.pop(2)
    assert said == ["committed", 0, 0, "committed", 2, ["x.ckpt"]]


def test_a_full_spill_disk_loses_nothing(tmp_path):
    (tmp_path / "spill").mkdir()
    said = with_small_disk(
        tmp_path / "spill", "4m", path=f"{tmp_path}/x.ckpt", saves=[[30, {"spill_dir": f"{tmp_path}/spill"}]]
    )
    assert said[:2] == ["committed", 0]


def test_a_full_spill_disk_makes_room_by_evicting_uploaded_copies(tmp_path):
    (tmp_path / "spill").mkdir()
    saves = [[6, {"spill_dir": f"{tmp_path}/spill"}]] * 2
    said = with_small_disk(tmp_path / "spill", "8m", path=f"{tmp_path}/x.ckpt", saves=saves, strict=True)
    assert said[:4] == ["committed", 0, "committed", 1]


def test_a_64_mb_dev_shm_is_no_limit(tmp_path):
    assert with_small_disk("/dev/shm", "64m", path=f"{tmp_path}/x.ckpt", saves=[[200, {}]])[:2] == ["committed", 0]


@pytest.fixture
def cgroup():
    """A child of this process's memory cgroup, limited to 1,400 MiB."""
    lines = (
        [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
        if sys.platform == "linux"
        else []
    )
    old = next((path for _, controllers, path in lines if "memory" in controllers.split(",")), None)
    parent = f"/sys/fs/cgroup/memory{old}" if old else f"/sys/fs/cgroup{lines[-1][2] if lines else ''}"
    folder = Path(parent, f"async-ckpt-test-{uuid.uuid4().hex[:8]}")
    try:
        folder.mkdir()
    except OSError:
        pytest.skip("this user may not make a cgroup")
    try:
        limit = folder / ("memory.limit_in_bytes" if old else "memory.max")
        if not limit.exists():
            pytest.skip("this cgroup may not limit its children's memory")
        limit.write_text(str(1400 << 20))
        yield folder
    finally:
        eventually(lambda: not (folder / "cgroup.procs").read_text())
        os.rmdir(folder)


def test_a_memory_limit_gives_an_error_or_streams_but_never_kills(cgroup, tmp_path):
    saves = [[1, {}], [700, {"memory_budget": "1GiB"}], [700, {"memory_budget": "64MiB"}], [700, {}]]
    done = run("limited.py", env={"CGROUP": str(cgroup)}, cold=True, path=f"{tmp_path}/x.ckpt", saves=saves)
    first, refused, *streamed = done.said("outcome")
    assert "Raise the memory limit, or set a smaller memory_budget" in refused
    assert [first, *streamed] == ["committed"] * 3 and done.said("stored") == [0, 0, 2, 3]

"""A job on three ranks reads each stored byte once."""

import pytest

from tests.support import run

pytestmark = pytest.mark.slow

KINDS = {
    "ddp": {"kind": "ddp"},
    "zero2": {"stage": 2},
    "zero3": {"stage": 3},
    "fsdp": {"kind": "fsdp", "sharded": True},
    "fsdp_full": {"kind": "fsdp", "sharded": False},
}


def test_a_resume_reads_little_more_than_the_checkpoints_size(s3):
    base = {name: case | {"plugin": {}, "width": 768, "ballast": 4, "epochs": 1} for name, case in KINDS.items()}
    saved = run("sharded.py", 2, s3.env, cases={n: case | {"dirpath": f"{s3.url}/{n}"} for n, case in base.items()})
    assert all(saved.said(name) for name in base)
    s3.proxy.requests.clear()
    resumed = {name: case | {"resume": f"{s3.url}/{name}/step=2.ckpt", "epochs": 2} for name, case in base.items()}
    done = run("sharded.py", 3, s3.env, cases=resumed)
    ratios = {name: s3.proxy.bytes_read(f"{name}/") / sum(map(len, map(s3.read, s3.keys(f"{name}/")))) for name in base}
    assert all(0.8 < ratio <= 1.15 for ratio in ratios.values()), ratios
    for name in base:
        assert done.said(name, 0) == done.said(name, 2) and list(done.said(name)[0]["losses"]) == ["2", "3"]

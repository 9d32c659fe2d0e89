"""Record checkpoints of a new format version: `python -m tests.compatibility.record`. Never redo a released one."""

import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from harness import LOOPBACK_ONLY, ROOT
from harness.proxy import RESET, Proxy
from harness.servers import s3_server
from lightning_async_ckpt import CheckpointError
from lightning_async_ckpt.format.stamp import FORMAT_VERSION
from tests.support import Bucket, run, state

CASES = {
    "file": {"kind": "ddp", "width": 8},
    "zero3": {"stage": 3, "width": 8},
    "dcp": {"kind": "parallel", "sharded": True, "width": 8},
}


def main():
    target = Path(__file__).parent / f"v{FORMAT_VERSION}"
    target.mkdir()
    os.environ.update(LOOPBACK_ONLY, PYTHONPATH=str(ROOT))
    with tempfile.TemporaryDirectory() as scratch, s3_server() as server, Proxy(server) as proxy:
        os.chdir(scratch)
        s3, cases = Bucket(server, proxy), {}
        for name, case in CASES.items():
            # The second save overwrites the first, so that the folders have suffixes.
            saving = {"filename": name, "enable_version_counter": False}
            cases[name] = case | {"plugin": {}, "dirpath": f"{s3.url}/run", "checkpoint": saving, "epochs": 2}
            cases[f"{name}/unbroken"] = case
        done = run("sharded.py", 2, s3.env, cases=cases)
        s3.download("run", target)
        for script in target.rglob("*.py"):  # DeepSpeed's own
            script.unlink()
        losses = {name: done.said(f"{name}/unbroken")[0]["losses"] for name in CASES}
        (target / "losses.json").write_text(json.dumps(losses, indent=1))
        proxy.spoil(lambda request: True, RESET)
        with suppress(CheckpointError), s3.saver(spill_dir="tier", retry_timeout=0) as saver:
            saver.save(state(1, 0.001), f"s3://format-v{FORMAT_VERSION}/spilled.ckpt")
        shutil.copytree("tier", target / "tier")


if __name__ == "__main__":
    main()

"""Run the checkpointers one after another, and summarise them."""

import json
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mean, median
from typing import Any

from lightning_async_ckpt.commit import retention
from lightning_async_ckpt.errors import redact
from lightning_async_ckpt.storage import urls
from lightning_async_ckpt.storage.base import Store

PEERS = ("stock", "AsyncCheckpointIO", "dcp-thread", "dcp-process", "s3torchconnector", "ours")
VARIANTS = ("control", "ours-at-step-2", "ours-defer-none", "ours-defer-parameters")


def compare(
    store: Store, folder: str, names: Sequence[str], size: int, saves: int, step: str = "device"
) -> Iterator[dict[str, Any]]:
    """Each writes in a new folder below `folder`, which is then deleted. `step` is "device", "waits" or "cpu"."""
    for name in names:
        url = urls.join(folder, f"bench-{uuid.uuid4().hex[:12]}")
        try:
            yield {"name": name} | _run(name, url, size, saves, step)
        finally:
            retention.remove(store, url)


def _run(name: str, url: str, size: int, saves: int, step: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="async-ckpt-") as scratch:
        result = Path(scratch, "result.json")
        command = [sys.executable, "-m", __package__, name, url, str(size), str(saves), step, str(result)]
        process = subprocess.run(command, capture_output=True, text=True, check=False)
        if not result.exists():
            last_lines = process.stderr.strip().splitlines()[-3:] or [f"status {process.returncode}"]
            return {"failed": redact(" ".join(last_lines))}
        return summarise(json.loads(result.read_text()))


def summarise(figures: dict[str, Any]) -> dict[str, Any]:
    if "pauses" not in figures:
        return figures
    return figures | {
        "first_pause": figures["pauses"][0],
        "later_pause": median(figures["pauses"][1:]),
        "mean_lost": mean(figures["lost"]),
        "mean_busier": mean(figures["busier"]),
        "stored_after": median(figures["until_stored"]),
    }

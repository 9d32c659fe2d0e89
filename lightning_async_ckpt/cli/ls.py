"""`ls`."""

import time
from argparse import Namespace
from typing import Any

from .._util.units import format_duration, format_size
from ..format import catalog, styles
from ..storage import urls
from ..tiers.entry import Spilled
from ..tiers.local import LocalTier
from .output import Result, table
from .target import open_target, require_something


def describe(found: catalog.Checkpoint) -> dict[str, Any]:
    return {
        "url": found.url,
        "tag": styles.tag_of(urls.name(found.folder)) if found.folder and found.has_tags else None,
        "kind": found.kind,
        "state": found.state,
        "step": found.stamp.step if found.stamp else None,
        "size": found.size,
        "taken": found.taken,
        "problem": found.problem,
    }


def _describe_in_tier(entry: Spilled) -> dict[str, Any]:
    kind = f"{entry.shard.style}, rank {entry.rank} of {entry.shard.world_size}" if entry.shard else "file"
    state = ("uploaded" if entry.is_uploaded() else "not uploaded") + ", from a peer" * entry.is_copy
    fields = {"url": entry.url, "tag": entry.shard and entry.shard.tag, "kind": kind, "state": state}
    return fields | {"step": entry.stamp.step, "size": entry.size, "taken": entry.stamp.taken, "problem": None}


def title(entry: dict[str, Any]) -> str:
    return str(
        entry["url"]
        if entry["tag"] in (None, styles.LIGHTNING_TAG, styles.DCP_TAG)
        else f"{entry['url']} ({entry['tag']})"
    )


def run(arguments: Namespace) -> Result:
    store, url = open_target(arguments.url)
    if tier := LocalTier.at(url):
        entries = [_describe_in_tier(entry) for entry in tier.entries()]
    else:
        entries = [describe(found) for found in sorted(catalog.find_all(store, url), key=lambda f: (f.taken, f.url))]
    if not entries:
        require_something(store, url)
    now = time.time()
    rows = [
        (e["step"], format_size(e["size"]), format_duration(now - e["taken"]), e["kind"], e["state"], title(e))
        for e in entries
    ]
    text = table([("STEP", "SIZE", "AGE", "KIND", "STATE", "URL"), *rows])
    return Result(entries, text if rows else f"There are no checkpoints in {url}.")

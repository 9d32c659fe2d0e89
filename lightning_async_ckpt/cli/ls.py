"""`ls`."""

import time
from argparse import Namespace
from typing import Any

from .._util.units import format_duration, format_size
from ..format import catalog, styles
from ..storage import urls
from .output import Result, table
from .target import open_target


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


def title(entry: dict[str, Any]) -> str:
    return str(entry["url"] if entry["tag"] in (None, styles.LIGHTNING_TAG) else f"{entry['url']} ({entry['tag']})")


def run(arguments: Namespace) -> Result:
    store, url = open_target(arguments.url)
    checkpoints = sorted(catalog.find_all(store, url), key=lambda found: (found.taken, found.url))
    entries, now = [describe(found) for found in checkpoints], time.time()
    rows = [
        (e["step"], format_size(e["size"]), format_duration(now - e["taken"]), e["kind"], e["state"], title(e))
        for e in entries
    ]
    text = table([("STEP", "SIZE", "AGE", "KIND", "STATE", "URL"), *rows])
    return Result(entries, text if rows else f"There are no checkpoints in {url}.")

"""`gc`."""

import time
from argparse import Namespace

from .._util.units import format_size
from ..commit import garbage
from ..lineage.listing import set_aside
from ..tiers import leftovers as tier_garbage
from ..tiers.local import LocalTier
from .output import Result, table
from .target import open_store, open_target, require_something


def run(arguments: Namespace) -> Result:
    store, url = open_target(arguments.url)
    kept: list[tuple[str, str]] = []
    if tier := LocalTier.at(url):
        found = list(tier_garbage.find(tier, open_store, arguments.older_than, time.time()))
        for item in found if arguments.delete else ():
            tier.evict(item.url)
    else:
        if not (files := store.walk(url)):
            require_something(store, url)
        found = garbage.find(store, url, arguments.older_than, time.time(), files)
        kept = list(set_aside(store, files))
        if arguments.delete:
            garbage.delete(store, found)
    entries = [{"url": item.url, "reason": item.reason, "size": None if item.upload else item.size} for item in found]
    rows = [(item.reason, None if item.upload else format_size(item.size), item.url) for item in found]
    summary = f"Deleted {len(found)}." if arguments.delete else f"Found {len(found)}. Add --delete to delete them."
    text = f"{table(rows)}\n{summary}" if found else f"Nothing is left over in {url}."
    if kept:
        text += (
            f"\n\nNeither a run nor this command removes these. Delete them once you need them no more:\n{table(kept)}"
        )
    kept_entries = [{"url": path, "reason": reason} for reason, path in kept]
    return Result({"deleted": arguments.delete, "leftovers": entries, "kept": kept_entries}, text)

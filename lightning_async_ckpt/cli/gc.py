"""`gc`."""

import time
from argparse import Namespace

from .._util.units import format_size
from ..commit import garbage
from ..tiers import garbage as tier_garbage
from ..tiers.local import LocalTier
from .output import Result, table
from .target import open_store, open_target


def run(arguments: Namespace) -> Result:
    store, url = open_target(arguments.url)
    if tier := LocalTier.at(url):
        found = list(tier_garbage.find(tier, open_store, arguments.older_than, time.time()))
        for item in found if arguments.delete else ():
            tier.evict(item.url)
    else:
        found = garbage.find(store, url, arguments.older_than, time.time())
        if arguments.delete:
            garbage.delete(store, found)
    entries = [{"url": item.url, "reason": item.reason, "size": None if item.upload else item.size} for item in found]
    rows = [(item.reason, None if item.upload else format_size(item.size), item.url) for item in found]
    summary = f"Deleted {len(found)}." if arguments.delete else f"Found {len(found)}. Add --delete to delete them."
    text = f"{table(rows)}\n{summary}" if found else f"Nothing is left over in {url}."
    return Result({"deleted": arguments.delete, "leftovers": entries}, text)

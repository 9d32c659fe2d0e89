"""`gc`."""

import time
from argparse import Namespace

from .._util.units import format_size
from ..commit import garbage
from .output import Result, table
from .target import open_target


def run(arguments: Namespace) -> Result:
    store, url = open_target(arguments.url)
    found = garbage.find(store, url, arguments.older_than, time.time())
    if arguments.delete:
        garbage.delete(store, found)
    entries = [{"url": item.url, "reason": item.reason, "size": None if item.upload else item.size} for item in found]
    rows = [(item.reason, None if item.upload else format_size(item.size), item.url) for item in found]
    summary = f"Deleted {len(found)}." if arguments.delete else f"Found {len(found)}. Add --delete to delete them."
    text = f"{table(rows)}\n{summary}" if found else f"Nothing is left over in {url}."
    return Result({"deleted": arguments.delete, "leftovers": entries}, text)

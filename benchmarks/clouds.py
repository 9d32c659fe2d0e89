"""Uploads to the emulators of GCS and Azure, beside each library's own `put`."""

import argparse
import logging
import os
from contextlib import ExitStack
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory

import psutil
import torch

from harness.emulators import emulator
from harness.proxy import Proxy
from harness.slow_link import slow_link
from lightning_async_ckpt import Saver, Settings
from lightning_async_ckpt._util.units import MIB, parse_size

from .common import MB, confine, print_table
from .transfer import REPEATS, adamw_state, change, timed

LINKS = {"plain": (0, 0), "11 MB/s a connection": (11 * MB, 100 * MB)}


def private_memory(process):
    memory = process.memory_info()
    return memory.rss - memory.shared


def compare(server, state, path):
    """The seconds of each, and the most memory that the uploader has taken beyond the arena."""
    url, runs, peak = f"{server.scheme}://{server.make_bucket()}", [], 0
    with Saver(Settings.read(storage_options=server.options)) as saver:
        saver.save({}, f"{url}/warm").wait()
        uploader = psutil.Process(*saver.uploader_pids())
        idle = private_memory(uploader)

        def save():
            nonlocal peak
            ended = saver.save(state, f"{url}/ours").ended
            while not ended.wait(0.05):
                peak = max(peak, private_memory(uploader) - idle)
            saver.wait()

        for _ in range(REPEATS):
            change(state)
            runs.append([timed(action)[0] for action in (save, partial(server.filesystem.put, path, f"{url}/put"))])
    return *map(median, zip(*runs, strict=True)), peak


def bytes_sent(size):
    """Of a second checkpoint's weights, one layer in 24 has changed."""
    weights, rows = adamw_state(3 * size)["weights"], []
    for scheme in ("gs", "az"):
        with emulator(scheme) as server, Proxy(server) as proxy:
            url = f"{scheme}://{server.make_bucket()}"
            with Saver(Settings.read(storage_options=server.through(proxy.server).options)) as saver:
                saver.save(weights, f"{url}/first").wait()
                change(weights[-1])
                proxy.requests.clear()
                ticket = saver.save(weights, f"{url}/second")
            rows.append([scheme, f"{sum(request.size for request in proxy.requests) / ticket.size:.3f}"])
    print_table(["Store", "Bytes sent for a second checkpoint, in files"], rows)


def upload(size):
    state, rows = adamw_state(size), []
    for scheme, link in ((scheme, link) for scheme in ("gs", "az") for link in LINKS):
        with ExitStack() as stack:
            torch.save(state, path := os.path.join(stack.enter_context(TemporaryDirectory()), "x.ckpt"))
            server = stack.enter_context(emulator(scheme))
            confine(server.pid)
            if any(LINKS[link]):
                # The GCS emulator serves one request at a time. The proxy takes each body in first.
                server = server.through(stack.enter_context(Proxy(server)).server)
                server = server.through(stack.enter_context(slow_link(server, *LINKS[link])))
            *seconds, memory = compare(server, state, path)
            speeds = [f"{os.path.getsize(path) / each / MB:.0f} MB/s" for each in seconds]
        rows.append([scheme, link, *speeds, f"{memory / MIB:.0f} MiB"])
    print_table(["Store", "Link", "This package", "`put`", "Memory beyond the arena"], rows)


def main():
    parts = {part.__name__: part for part in (upload, bytes_sent)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=parse_size, default="256MiB")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    logging.disable(logging.INFO)
    for name in arguments.only:
        parts[name](arguments.size)


if __name__ == "__main__":
    main()

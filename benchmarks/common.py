import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from unittest import mock

import psutil

from harness.servers import s3_server
from harness.slow_link import slow_link

MB = 1_000_000
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
QUIET["enable_model_summary"] = False
# In memory: the kernel would write a disk back at full priority, on cores that a real store does not share.
SERVER_HOME = "/dev/shm" if os.path.isdir("/dev/shm") else None


def confine(pid):
    """To the last core, and behind everything else: a real store is another machine."""
    for thread in psutil.Process(pid).threads():
        with suppress(AttributeError, ProcessLookupError):  # macOS has no affinity
            os.sched_setaffinity(thread.id, {max(os.sched_getaffinity(0))})
            os.sched_setscheduler(thread.id, os.SCHED_IDLE, os.sched_param(0))


@contextmanager
def store(per_connection=0, total=0, tls=False, home=SERVER_HOME):
    """Yields a bucket's URL and the server, which the AWS_* variables then lead to."""
    with s3_server(tls=tls, home=home) as server, mock.patch.dict(os.environ):
        confine(server.pid)
        url = f"s3://{server.make_bucket()}"
        if not (per_connection or total):
            os.environ.update(server.env)
            yield url, server
            return
        with slow_link(server, per_connection, total) as link:
            confine(link.pid)
            os.environ.update(link.env)
            yield url, link


def alone(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def print_table(header, rows):
    for cells in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    print()


def milliseconds(seconds):
    return f"{seconds * 1000:,.0f} ms"


def plot_bars(panels, unit, path):
    """`panels` has a value for each checkpointer, under each title."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2.8), layout="constrained")
    grid = figure.subplots(1, len(panels), squeeze=False, sharey=True)[0]
    for axes, (title, values) in zip(grid, panels.items(), strict=True):
        names = ["lightning-async-ckpt" if name == "ours" else name for name in values]
        bars = axes.barh(names, values.values(), color=["#1a7f37" if name == "ours" else "#8c959f" for name in values])
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.set(title=title, xlabel=unit, xmargin=0.15)
        axes.yaxis.set_inverted(True)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)

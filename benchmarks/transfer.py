"""Upload speed and CPU, restore speed, memory, and bytes sent, each beside its stock counterpart."""

import argparse
import io
import logging
import os
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory
from unittest import mock

import fsspec
import psutil
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from harness.proxy import Proxy
from harness.servers import s3_server
from lightning_async_ckpt import AsyncS3CheckpointIO, Saver
from lightning_async_ckpt._util.units import GIB, MIB, parse_size
from lightning_async_ckpt.cli.bench.model import Model, tensors_in, width_for
from lightning_async_ckpt.core import lifecycle

from . import bare_upload
from .common import MB, milliseconds, print_table, store

REPEATS = 3
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def adamw_state(size):
    width = width_for(size)
    return {name: [torch.rand(width, width) for _ in range(24)] for name in ("weights", "exp_avg", "exp_avg_sq")}


def change(state):
    for tensor in tensors_in(state):
        tensor.add_(1)


def timed(action, pids=()):
    """Wall seconds, and the CPU seconds of this process and `pids`."""

    def cpu():
        return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in (None, *pids))

    started, used = time.perf_counter(), cpu()
    action()
    return time.perf_counter() - started, cpu() - used


def upload(size):
    state, rows = adamw_state(size), []
    file = io.BytesIO()
    torch.save(state, file)
    data = file.getvalue()
    for link, options in (("plain", {}), ("TLS", {"tls": True}), ("100 MB/s in all", {"total": 100 * MB})):
        with store(**options) as (url, server), Saver() as saver:
            runs = {name: [] for name in ("ours", *(PEERS if "total" not in options else ()))}
            saver.save(state, f"{url}/ours").wait()
            for _ in range(REPEATS):
                change(state)
                ticket = saver.save(state, f"{url}/ours")  # the copy is the trainer's, and counts as its pause
                wall, cpu = timed(saver.wait, saver.uploader_pids())
                runs["ours"].append((wall + ticket.pause, cpu))
                for name in list(runs)[1:]:
                    runs[name].append(timed(partial(PEERS[name], server, f"{url}/peer", data)))
        for name, timings in runs.items():
            wall, cpu = map(median, zip(*timings, strict=True))
            rows.append([link, name, f"{len(data) / wall / MB:.0f} MB/s", f"{cpu / len(data) * GIB:.2f} s"])
    print_table(["Link", "Upload", "Speed", "CPU per GiB"], rows)


def s3fs_pipe(server, url, data):
    fsspec.filesystem("s3", **server.options).pipe(url, data)


def s3_connector(server, url, data):
    from s3torchconnector import S3Checkpoint, S3ClientConfig

    client = S3Checkpoint("us-east-1", server.endpoint, S3ClientConfig(force_path_style=True))
    with client.writer(url) as writer:
        for start in range(0, len(data), 16 * MIB):
            writer.write(data[start : start + 16 * MIB])


def bare_sockets(server, url, data):
    view, size = memoryview(data), bare_upload.PART
    bare_upload.send(bare_upload.signed_urls(server, f"{url}s", len(data)), lambda part: view[part * size :][:size])


PEERS = {"`s3fs.pipe`": s3fs_pipe, "s3torchconnector": s3_connector, "bare sockets": bare_sockets}


@contextmanager
def busy_cores():
    """One process for each core that never waits, as other jobs on the machine would be."""
    loop = [sys.executable, "-c", "import time\nend = time.time() + 900\nwhile time.time() < end: pass"]
    hogs = [subprocess.Popen(loop) for _ in range(os.cpu_count())]
    try:
        yield
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()


def waited(size):
    """A save that the caller waits for, on a busy machine. The server is not held back, or it would never run."""
    state, rows = adamw_state(size), []
    with s3_server() as server, mock.patch.dict(os.environ, server.env), TemporaryDirectory() as folder, busy_cores():
        fsspec.get_filesystem_class("s3").clear_instance_cache()
        for name, place in (("S3", f"s3://{server.make_bucket()}"), ("a local disk", folder)):
            runs = []
            for _ in range(REPEATS):
                change(state)
                lifecycle.close_parked()  # each starts cold, as a script's one save does
                plugins = (AsyncS3CheckpointIO(), TorchCheckpointIO())
                runs.append([timed(partial(p.save_checkpoint, state, f"{place}/x.ckpt"))[0] for p in plugins])
            ours, stock = map(median, zip(*runs, strict=True))
            rows.append([name, f"{ours:.2f} s", f"{stock:.2f} s", f"{ours / stock:.2f}"])
    print_table(["To", "A waited save", "Stock", "Ratio"], rows)


def tiny_fits(size, count=30):
    def fit(place, plugin):
        Trainer(
            accelerator="cpu",
            plugins=[plugin()],
            callbacks=[ModelCheckpoint(f"{place}/{uuid.uuid4().hex}")],
            max_steps=2,
            **QUIET,
        ).fit(Model(1 << 16), range(2))

    logging.disable(logging.INFO)
    rows = []
    with store() as (url, _), TemporaryDirectory() as folder:
        fsspec.get_filesystem_class("s3").clear_instance_cache()
        for name, place in (("a local disk", folder), ("S3", url)):
            plugins = (AsyncS3CheckpointIO, TorchCheckpointIO)
            runs = [[timed(partial(fit, place, plugin))[0] for plugin in plugins] for _ in range(count)]
            ours, stock = map(median, zip(*runs, strict=True))
            rows.append([name, milliseconds(ours), milliseconds(stock), f"{ours / stock:.2f}"])
    print_table(["To", "A tiny fit", "Stock", "Ratio"], rows)


def restore(size):
    rows = []
    for link, cap in (("plain", 0), ("25 MB/s a connection", 25 * MB)):
        with store(per_connection=cap) as (url, _):
            fsspec.get_filesystem_class("s3").clear_instance_cache()
            plugins, path = (AsyncS3CheckpointIO(), TorchCheckpointIO()), f"{url}/x.ckpt"
            plugins[0].save_checkpoint(adamw_state(size), path)
            runs = [[timed(lambda: p.load_checkpoint(path))[0] for p in plugins] for _ in range(1 if cap else 5)]  # noqa: B023
        ours, stock = map(median, zip(*runs, strict=True))
        rows.append([link, f"{ours:.2f} s", f"{stock:.2f} s", f"{stock / ours:.1f}"])
    print_table(["Link", "Restore", "Stock", "Times as fast"], rows)


def memory(size, saves=100):
    def used(pids):
        return sum(psutil.Process(pid).memory_full_info().pss for pid in (None, *pids))

    state = adamw_state(size)
    before, readings = used(()), []
    with store() as (url, _), Saver() as saver:
        for _ in range(saves):
            change(state)
            ticket, peak = saver.save(state, f"{url}/x.ckpt"), 0
            while not ticket.ended.wait(0.5):
                peak = max(peak, used(saver.uploader_pids()))
            readings.append(max(peak, used(saver.uploader_pids())) - before - ticket.size)
    windows = {"1 to 10": readings[:10], f"{saves - 9} to {saves}": readings[-10:], "all": readings}
    print_table(["Saves", "Most memory beyond the arena"], [[k, f"{max(v) / MIB:.0f} MiB"] for k, v in windows.items()])


def bytes_sent(size):
    def fit(model, steps, **checkpoint):
        proxy.requests.clear()
        plugin = AsyncS3CheckpointIO(url, storage_options=proxy.server.options)
        callback = ModelCheckpoint(every_n_train_steps=1, enable_version_counter=False, filename="{step}", **checkpoint)
        Trainer(accelerator="cpu", plugins=[plugin], callbacks=[callback], max_steps=steps, **QUIET).fit(
            model, range(9)
        )
        return plugin.last_ticket.size

    with store() as (url, server), Proxy(server) as proxy:
        file_size = fit(Model(size), 1, save_last=True)
        rows = [["`best` and `last` at one step", f"{proxy.bytes_sent() / file_size:.3f}"]]
        model = Model(3 * size).requires_grad_(False)
        model.layers[-1].requires_grad_(True)
        for weights_only, label in ((False, "with AdamW state"), (True, "weights only")):
            file_size = fit(model, 2, save_weights_only=weights_only)
            second = sum(request.size for request in proxy.requests if "step=2" in request.key)
            rows.append([f"second checkpoint, 23 of 24 layers frozen, {label}", f"{second / file_size:.3f}"])
    print_table(["Case", "Bytes sent, in files"], rows)


def main():
    parts = {part.__name__: part for part in (upload, waited, tiny_fits, restore, memory, bytes_sent)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=parse_size, default="1GiB")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    for name in arguments.only:
        parts[name](arguments.size)


if __name__ == "__main__":
    main()

"""The pause and the restore of a state with many tensors, as a mixture of experts has, at several counts."""

import argparse
import logging
import time
import warnings
from statistics import median
from tempfile import TemporaryDirectory

import fsspec
import psutil
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.plugins import TorchCheckpointIO

from lightning_async_ckpt import Checkpointer
from lightning_async_ckpt._util.units import MIB, parse_size

from .common import milliseconds, print_table, store
from .transfer import timed

_TENSORS_PER_WEIGHT = 4  # itself, AdamW's two moments, and its count of steps
_BYTES_PER_NUMBER = 12
_FORWARD_AND_BACKWARD_SECONDS = 0.5  # for which the host waits on a device


def trained_state(tensors, size):
    count = tensors // _TENSORS_PER_WEIGHT
    numbers = size // _BYTES_PER_NUMBER // count
    experts = (torch.nn.Linear(64, max(1, numbers // 64), bias=False) for _ in range(count))
    model = torch.nn.ModuleList(experts)
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def seconds_of(action):
    return timed(action)[0]


def our_pause(run, optimizer, step):
    """A continuous save with its check for NaN, and the fence in the next step."""
    optimizer.step()
    pause = seconds_of(lambda: run.save_step(step))
    time.sleep(_FORWARD_AND_BACKWARD_SECONDS)
    pause += seconds_of(run.run.guard.fence)
    run.wait()
    return pause


def async_save_pause(state, folder):
    """It writes nothing: the pause ends before the writing begins, and that takes far longer than all else here."""

    class Discarding(dcp.FileSystemWriter):
        def write_data(self, plan, planner):
            (nothing := torch.futures.Future()).set_result([])
            return nothing

        def finish(self, metadata, results):
            pass

    started = time.perf_counter()
    future = dcp.async_save(
        {name: each.state_dict() for name, each in state.items()}, storage_writer=Discarding(folder)
    )
    pause = time.perf_counter() - started
    future.result()
    return pause


def measure(url, tensors, size, repeats):
    state = trained_state(tensors, size)
    with Checkpointer(url, state) as run, TemporaryDirectory() as folder:
        run.restore()
        our_pause(run, state["optimizer"], 1)  # which warms the arena
        pause = median(our_pause(run, state["optimizer"], step) for step in range(2, 2 + repeats))
        memory = psutil.Process(*run.saver.uploader_pids()).memory_info()
        theirs = median(async_save_pause(state, folder) for _ in range(repeats))
        path = run.attempt.newest()[0]
        fsspec.get_filesystem_class("s3").clear_instance_cache()
        loads = (lambda: run.saver.load(path), lambda: TorchCheckpointIO().load_checkpoint(path, weights_only=True))
        restore, stock = map(median, zip(*([*map(seconds_of, loads)] for _ in range(repeats)), strict=True))
    return [
        *(f"{tensors:,}", f"{size / MIB:,.0f} MiB", milliseconds(pause), milliseconds(theirs), f"{pause / theirs:.2f}"),
        *(
            f"{restore:.2f} s",
            f"{stock:.2f} s",
            f"{restore / stock:.2f}",
            f"{(memory.rss - memory.shared) / MIB:.0f} MiB",
        ),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=parse_size, default="1GiB", help="at the largest count; the others are to scale")
    parser.add_argument("--tensors", type=int, nargs="+", default=[2_000, 20_000])
    parser.add_argument("--repeats", type=int, default=3)
    arguments, rows = parser.parse_args(), []
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for tensors in arguments.tensors:
        with store() as (url, _):
            rows.append(measure(url, tensors, arguments.size * tensors // max(arguments.tensors), arguments.repeats))
    header = ["Tensors", "State", "Pause", "`async_save`, thread", "Ratio", "Restore", "Stock", "Ratio"]
    print_table([*header, "The uploader's own memory"], rows)


if __name__ == "__main__":
    main()

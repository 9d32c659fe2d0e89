"""Whether time and memory grow faster than the state: the same save and restore at two sizes, shown per GiB."""

import argparse
import logging
import threading
import time
from contextlib import contextmanager, suppress

import psutil
import torch

from lightning_async_ckpt import Checkpointer, Saver
from lightning_async_ckpt._util.units import GIB, MIB, parse_size
from lightning_async_ckpt.cli.bench.model import nudge, tensors_in

from .common import alone, milliseconds, print_table, store
from .transfer import timed

_TENSORS_PER_GIB = 2_500
_TENSORS_PER_WEIGHT, _BYTES_PER_NUMBER = 4, 12
_FORWARD_AND_BACKWARD_SECONDS_PER_GIB = 0.5


def experts(tensors, size):
    """Without gradients, for which there is no room."""
    count = tensors // _TENSORS_PER_WEIGHT
    width = max(1, size // _BYTES_PER_NUMBER // count // 64)
    model = torch.nn.ModuleList(torch.nn.Linear(64, width, bias=False) for _ in range(count))
    optimizer = torch.optim.AdamW(model.parameters())
    for weight in model.parameters():
        moments = {"exp_avg": weight.detach().clone(), "exp_avg_sq": weight.detach().abs()}
        optimizer.state[weight] = {"step": torch.tensor(1.0), **moments}
    return {"model": model, "optimizer": optimizer}


@contextmanager
def private_memory(pids):
    """Yields a list that ends up with the most by which these processes' own memory rose, shared memory aside."""

    def used():
        return sum((info := psutil.Process(pid).memory_info()).rss - info.shared for pid in pids())

    def watch():
        while not ended.wait(0.2):
            with suppress(psutil.Error):
                rise[0] = max(rise[0], used() - before)

    before, rise, ended = used(), [0], threading.Event()
    threading.Thread(target=watch, daemon=True).start()
    yield rise
    ended.set()


def save(url, tensors, size):
    """The second of two continuous saves. The budget holds one snapshot, which is all that fits."""
    logging.disable(logging.WARNING)
    state = experts(tensors, size)
    with Checkpointer(url, state, memory_budget=size + size // 16 + 16 * MIB, keep=1) as run:
        run.restore()
        with private_memory(lambda: [None, *run.saver.uploader_pids()]) as rise:
            for step in (1, 2):
                nudge([*state["model"].parameters(), *tensors_in(state["optimizer"].state)])
                started = time.perf_counter()
                run.save_step(step)
                pause = time.perf_counter() - started
                cpu = sum(psutil.Process(*run.saver.uploader_pids()).cpu_times()[:2])
                time.sleep(_FORWARD_AND_BACKWARD_SECONDS_PER_GIB * size / GIB)
                pause += timed(run.run.guard.fence)[0]
                run.wait()
                stored_after = time.perf_counter() - started
                cpu = sum(psutil.Process(*run.saver.uploader_pids()).cpu_times()[:2]) - cpu
        return run.attempt.newest()[0], pause, stored_after, cpu, rise[0]


def restore(path, size):
    with Saver() as saver, private_memory(lambda: [None]) as rise:
        loaded = []
        seconds = timed(lambda: loaded.append(saver.load(path)))[0]
        time.sleep(0.5)
    return seconds, rise[0] - size


def measure(size):
    tensors, gib = max(8, _TENSORS_PER_GIB * size // GIB), size / GIB
    with store(home=None) as (url, _):  # on the disk, since the state and its snapshot fill the memory
        path, pause, stored_after, cpu, saving = alone(save, url, tensors, size)
        restored, restoring = alone(restore, path, size)
    seconds = (f"{value / gib:.2f} s" for value in (stored_after, cpu, restored))
    memory = (f"{value / MIB / gib:.0f} MiB" for value in (saving, restoring))
    return [f"{gib:g} GiB", f"{tensors:,}", milliseconds(pause / gib), *seconds, *memory]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=parse_size, nargs="+", default=[GIB, 8 * GIB])
    header = ["State", "Tensors", "Pause", "Stored after", "The uploader's CPU", "Restore"]
    rows = [measure(size) for size in parser.parse_args().sizes]
    print_table([*header, "Other memory to save", "To restore"], rows)


if __name__ == "__main__":
    main()

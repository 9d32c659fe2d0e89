"""`python -m harness.gpu_check.parts NAME FOLDER`: one part, which leaves its result in FOLDER or raises."""

import subprocess
import sys
import time
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import torch

from harness.simulated_device import SimulatedDevice
from lightning_async_ckpt import Ownership, Regions, Saver
from lightning_async_ckpt.cli.bench.runner import compare
from lightning_async_ckpt.storage.local import LocalStore

from . import job

MIB = 1 << 20
IS_REAL = torch.cuda.is_available()
DEVICE, SIZE = ("cuda", 1024 * MIB) if IS_REAL else ("cpu", 96 * MIB)


class MissingError(Exception):
    pass


def need(module):
    if find_spec(module) is None:
        raise MissingError(f"{module} is not installed")


def simulation(**keywords):
    return nullcontext() if IS_REAL else SimulatedDevice(**keywords).installed()


def warmed(saver, folder, size):
    saver.warm(folder, size + MIB, DEVICE)
    saver.operations.channel.arena.await_warm()


def assert_ones(saver, path):
    saver.wait()
    assert all(bool((tensor == 1).all()) for tensor in torch.load(path, map_location="cpu", mmap=True))


def tests(folder):
    file = "tests/snapshot/test_cuda.py" if IS_REAL else "tests/snapshot/test_device_copy.py"
    only = [] if IS_REAL else ["-k", "exact_in_any_order"]
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", file, *only], stdout=subprocess.PIPE, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout.strip().splitlines()[-1]


def lightning(folder):
    return job.check("lightning", f"{folder}/run")


def deepspeed(folder):
    need("deepspeed")
    return job.check("deepspeed", f"{folder}/run")


def capture(folder):
    """Graphs are captured, in torch's default mode, for as long as the arena is being pinned."""
    value, captures = torch.zeros(8, device=DEVICE), 0
    with simulation() as simulated, Saver() as saver:
        saver.warm(folder, SIZE, DEVICE)
        arena, deadline = saver.operations.channel.arena, time.monotonic() + 15
        while not captures or not arena.is_pinned(SIZE - 1):
            assert time.monotonic() < deadline or not IS_REAL, "the arena was not pinned"
            graph = torch.cuda.CUDAGraph() if IS_REAL else None
            with torch.cuda.graph(graph) if IS_REAL else simulated.capturing():
                value.add_(1)
                time.sleep(0.02)
            if IS_REAL:
                graph.replay()
            captures += 1
        assert value[0].item() == captures
    return f"{captures} captures while the arena was pinned, none broken"


def item(folder):
    """How long `.item()` waits behind a snapshot."""
    state, value, waits = torch.ones(SIZE // 4, device=DEVICE), torch.ones(1, device=DEVICE), []
    with simulation() as simulated, Saver() as saver:
        warmed(saver, folder, SIZE)
        for _ in range(3):
            saver.save([state], f"{folder}/x.ckpt", ownership=Ownership(Regions([state])))
            time.sleep(0.002) if IS_REAL else simulated.await_background()
            started = time.perf_counter()
            (value if IS_REAL else simulated).item()
            waits.append(time.perf_counter() - started)
            assert_ones(saver, f"{folder}/x.ckpt")
    if not IS_REAL:
        assert max(simulated.drained) <= SIZE / 2, simulated.drained
        return f"it waited for {max(simulated.drained) // MIB} of {SIZE // MIB} MiB"
    from lightning_async_ckpt.cli.bench.model import copy_seconds

    wait, copy = median(waits), copy_seconds([state])
    assert wait < copy / 4, f"it waited {wait * 1000:.2f} ms, where one pinned copy takes {copy * 1000:.1f} ms"
    return f"it waited {wait * 1000:.2f} ms; one pinned copy takes {copy * 1000:.1f} ms"


def memory(folder):
    """Steps that need 95% of the device, with a save between them, and a logger that resets the peak."""
    total = torch.cuda.mem_get_info()[0] if IS_REAL else 10 * SIZE
    state = torch.ones(int(0.06 * total) // 4, device=DEVICE)  # so that its clone cannot fit beside a step
    with simulation(memory=total) as simulated, Saver() as saver:
        warmed(saver, folder, state.nbytes)
        for step in range(3):
            if IS_REAL:
                torch.empty(int(0.95 * total) - state.nbytes, dtype=torch.uint8, device=DEVICE).zero_()
                torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
            else:
                simulated.use_memory(int(0.95 * total)), simulated.empty_cache()
            if step == 1:
                saver.save([state], f"{folder}/x.ckpt")
        assert_ones(saver, f"{folder}/x.ckpt")
    return "no step ran out of memory"


def benchmark(folder):
    names = ("control", "stock", "dcp-process", "ours")
    runs = list(compare(LocalStore(), folder, names, SIZE if IS_REAL else 2 * MIB, saves=3))
    assert not [run for run in runs if "failed" in run], runs
    runs = [run for run in runs if "lost" in run]
    if not IS_REAL:
        return f"{', '.join(run['name'] for run in runs)} ran on the CPU; their times are not shown"
    return "\n".join(
        f"{run['name']}: {run['mean_lost'] * 1000:.0f} ms lost; pause {run['later_pause'] * 1000:.1f} ms, "
        f"{run['later_pause'] / run['copy']:.2f} of a pinned copy; the first {run['first_pause'] * 1000:.1f} ms"
        for run in runs
    )


if __name__ == "__main__":
    name, folder = sys.argv[1:]
    try:
        result = f"ok:{globals()[name](folder)}"
    except MissingError as error:
        result = f"skipped:{error}"
    Path(folder, "result").write_text(result)

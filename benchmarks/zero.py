"""ZeRO-3 on CPU ranks, beside stock DeepSpeed followed by an upload, and DeepSpeed's own decoupled writer."""

import argparse
import ctypes
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import ROOT, cpu_deepspeed, free_port
from lightning_async_ckpt._util.units import format_size, parse_size
from lightning_async_ckpt.cli.bench.runner import summarise
from lightning_async_ckpt.format.catalog import examine
from lightning_async_ckpt.storage.access import Access

from .common import milliseconds, print_table, store
from .training import LOSS_HEADER, loss_cells

M_MMAP_MAX = -4
NAMES = ("control", "stock, then upload", "decoupled writer, no upload", "ours")


def zero3_config(only_waits):
    """And make this process ready for it. With `only_waits`, the optimizer's step is a GPU's after the first."""
    cpu_deepspeed.allow()
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Stage3

    from lightning_async_ckpt.cli.bench.model import nudge, tensors_in

    def step(self, closure=None):
        if not self.optimizer.state:
            return real_step(self, closure)
        self._pre_step()
        self._partition_all_parameters()
        nudge([*self.fp32_partitioned_groups_flat, *tensors_in(self.optimizer.state)])

    # ZeRO-3 makes buffers of a whole shard in every step. A GPU's allocator would keep them, and so does glibc now.
    ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
    real_step = Stage3.step
    Stage3.step = step if only_waits else real_step
    return {"zero_optimization": {"stage": 3, "reduce_bucket_size": 1e7}, "train_micro_batch_size_per_gpu": 1}


def train(name, url, scratch, size, saves, step):
    import fsspec
    from lightning.pytorch import Trainer
    from lightning.pytorch.strategies import DeepSpeedStrategy

    from lightning_async_ckpt import AsyncS3CheckpointIO
    from lightning_async_ckpt.cli.bench.meter import Meter
    from lightning_async_ckpt.cli.bench.model import Model, copy_seconds, tensors_in
    from lightning_async_ckpt.cli.bench.peers import MAKERS, Peer

    config = zero3_config(only_waits=step == "waits")
    if name.startswith("decoupled"):
        config["checkpoint"] = {"writer": {"type": "python", "decoupled": True, "data_parallel": "replica"}}
    peer = MAKERS[name](url) if name in MAKERS else Peer(None)
    fences = []

    def save(trainer, number):
        if name == "control":
            peer.io.save_checkpoint({}, url)
            return
        if isinstance(peer.io, AsyncS3CheckpointIO):
            trainer.save_checkpoint(f"{url}/{number}.ckpt")
            fences.append((peer.io.last_ticket, peer.io.last_ticket.pause))
            return
        folder = Path(scratch, f"{number}.ckpt")
        trainer.save_checkpoint(folder)
        if name.startswith("stock"):
            for path in folder.rglob(f"*rank_{trainer.global_rank}_mp*"):
                fsspec.filesystem("s3").put_file(str(path), f"{url}/{path.relative_to(scratch)}")
            trainer.strategy.barrier()
            shutil.rmtree(folder, ignore_errors=True)

    meter = Meter(saves, save, peer.is_busy, lambda: fences[-1][0].pause - fences[-1][1] if fences else 0.0)
    trainer = Trainer(
        accelerator="cpu",
        devices=int(os.environ["WORLD_SIZE"]),
        strategy=DeepSpeedStrategy(config=config, process_group_backend="gloo"),
        plugins=[peer.io] if name == "ours" else [],
        callbacks=[meter],
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Model(size, device_bound=True), range(10**9))
    shard = tensors_in(trainer.strategy.deepspeed_engine.optimizer.state_dict())
    figures = meter.figures() | {"copy": copy_seconds(shard)}
    if trainer.is_global_zero:
        Path(scratch, "result").write_text(json.dumps(figures))
    trainer.strategy.deepspeed_engine.destroy()  # or the decoupled writer keeps the process from exiting


def run(name, url, ranks, arguments):
    with tempfile.TemporaryDirectory() as scratch, open(Path(scratch, "log"), "w+") as log:
        given = (name, url, scratch, arguments.size, arguments.saves, arguments.step)
        call = f"from benchmarks.zero import train; train(*{given})"
        shared, processes = {"WORLD_SIZE": str(ranks), "MASTER_PORT": str(free_port()), "GROUP_RANK": "0"}, []
        shared |= {"CROSS_SIZE": "1", "CROSS_RANK": "0"}  # the decoupled writer expects DeepSpeed's launcher
        for rank in map(str, range(ranks)):
            env = os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank}
            processes.append(subprocess.Popen([sys.executable, "-c", call], env=env, cwd=ROOT, stdout=log, stderr=log))
        for process in processes:
            process.wait()
        if not Path(scratch, "result").exists():
            log.seek(0)
            print(f"{name} did not run:\n{log.read()[-1500:]}", file=sys.stderr)
            return [ranks, name, "did not run", *[""] * 6]
        result = summarise(json.loads(Path(scratch, "result").read_text()))
    return [ranks, name, *loss_cells(result), milliseconds(result["copy"])]


def peak_memory(*arguments):
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_maxrss * 1024


def export(url):
    idle, rows = peak_memory("-c", "import lightning_async_ckpt.cli.export"), []
    size = examine(Access().store(url), f"{url}/0.ckpt").size
    for dtype in ("float32", "bfloat16"):
        command = ("export", f"{url}/0.ckpt", f"{url}/full.ckpt", "--dtype", dtype)
        used = peak_memory("-m", "lightning_async_ckpt.cli", *command) - idle
        rows.append([dtype, format_size(size), format_size(used)])
    print_table(["Export", "Checkpoint", "Peak memory beyond torch's own"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=parse_size, default="1GiB")
    parser.add_argument("--saves", type=int, default=4)
    parser.add_argument("--step", choices=("waits", "device"), default="waits", help="`device` runs the real optimizer")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2])
    parser.add_argument("--export", action="store_true", help="also measure the memory of an export")
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    arguments, rows = parser.parse_args(), []
    for ranks in arguments.ranks:
        with store() as (url, _):
            rows += [run(name, f"{url}/{name[:5]}", ranks, arguments) for name in arguments.only]
            if arguments.export and "ours" in arguments.only and ranks == arguments.ranks[-1]:
                export(f"{url}/ours")
    print_table(["Ranks", "Checkpointer", *LOSS_HEADER, "One copy"], rows)


if __name__ == "__main__":
    main()

"""Restores from a node's tier, from a peer and on another number of ranks, and what a peer's copy costs."""

import argparse
import os
import re
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import DeepSpeedStrategy
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector

from harness import cpu_deepspeed, forks
from lightning_async_ckpt import AsyncS3CheckpointIO, ContinuousCheckpoint
from lightning_async_ckpt._util.patching import wrap
from lightning_async_ckpt._util.units import MIB, parse_size
from lightning_async_ckpt.cli.bench.meter import Meter
from lightning_async_ckpt.cli.bench.model import Model, typical_seconds
from lightning_async_ckpt.cli.bench.runner import summarise
from lightning_async_ckpt.integrations.lightning.trainer.resume import ResumeMixin
from lightning_async_ckpt.recovery.left_in_tiers import Recovery

from .common import MB, QUIET, milliseconds, print_table, store
from .nodes import cluster, fit
from .training import lost

REPEATS = 3
RARELY = {"overhead": 1e-6, "upload_interval": 1e6}  # one snapshot at the start, and no upload


def _resident(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def note_restores(connector=ResumeMixin):
    """The search and the check of the tiers, and the load."""

    def timed(original, *arguments, **keywords):
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        started, before = time.perf_counter(), _resident("VmRSS")
        result = original(*arguments, **keywords)
        forks.note(seconds=time.perf_counter() - started, memory=_resident("VmHWM") - before)
        return result

    wrap(Recovery, "survey", timed)
    wrap(connector, "resume_start", timed)


def restore_seconds(job):
    return max(sum(note["seconds"] for note in job.notes("seconds", rank)) for rank in range(len(job.processes)))


def _idle(trainer, *rest):
    forks.note(step=trainer.global_step)
    time.sleep(600)


def _snapshot(tier, url, size):
    continuous, io = ContinuousCheckpoint(url, **RARELY), AsyncS3CheckpointIO(spill_dir=tier, peer_copies=1)

    def stop_once_copied(trainer, *rest):
        if trainer.global_step > 2 and not io.saver.pending() and not io.fit.tiers.is_copying():
            forks.note(copied=True)

    fit(size, [continuous, LambdaCallback(on_train_batch_end=stop_once_copied)], [io])


def _resume(tier, url, size):
    note_restores()
    io = AsyncS3CheckpointIO(spill_dir=tier, peer_copies=1)
    fit(size, [LambdaCallback(on_train_start=_idle), ContinuousCheckpoint(url, **RARELY)], [io])


def _stock_resume(tier, path, size):
    note_restores(_CheckpointConnector)
    fit(size, [LambdaCallback(on_train_start=_idle)], ckpt_path=path)


def _alone(tier, url, size):
    """One rank on node 0's tier, so that nothing shares the memory bus."""
    if os.environ["RANK"] != "0":
        time.sleep(600)
    note_restores()
    os.environ["WORLD_SIZE"] = "1"
    callbacks = [LambdaCallback(on_train_start=_idle), ContinuousCheckpoint(url, **RARELY)]
    fit(size, callbacks, [AsyncS3CheckpointIO(spill_dir=tier)], strategy="auto", num_nodes=1)


def own_tier(arguments):
    restore(arguments, from_peer=False)


def restore(arguments, from_peer=True):
    size, source = arguments.size, torch.ones(arguments.size, dtype=torch.uint8)
    header = ["From", "Restore", "Beside it", "Ratio"]

    def timed(target, place, repeats=REPEATS):
        for _ in range(repeats):
            nodes.start(target, place, size)
            assert nodes.await_note("step")["step"] > 0
            nodes.stop("process killed")
            yield restore_seconds(nodes.job)

    with store(11 * MB, 100 * MB) as (url, _), cluster() as nodes:
        nodes.start(_snapshot, url, size)
        nodes.await_note("copied")
        nodes.stop("process killed")
        copy = typical_seconds(source.clone)
        own = median(timed(_alone, url))
        rows = [["its own tier", f"{own:.2f} s", f"{copy:.2f} s for one copy into fresh memory", f"{own / copy:.2f}"]]
        if not from_peer:
            print_table(header, rows)
            return
        (file,) = Path(nodes.tiers[1]).glob("*.spill/files/checkpoint")  # the peer's copy is a plain file
        io = AsyncS3CheckpointIO()
        io.save_checkpoint(torch.load(file, mmap=True), f"{url}/stock.ckpt")
        io.saver.wait()
        nodes.start(_resume, url, size)
        nodes.await_note("step")
        nodes.stop("node lost", 0)
        peer, (stock,) = median(timed(_resume, url)), timed(_stock_resume, f"{url}/stock.ckpt", 1)
    rows += [["a peer", f"{peer:.2f} s", f"{stock:.1f} s for stock, from the store", f"1/{stock / peer:.0f}"]]
    print_table(header, rows)


def _metered(tier, url, size, copies, saves):
    callback, io = ContinuousCheckpoint(url, **RARELY), AsyncS3CheckpointIO(spill_dir=tier, peer_copies=copies)

    def is_busy():
        return bool(io.saver.pending()) or io.fit.tiers.is_copying()

    def report(trainer, *rest):
        if trainer.should_stop:
            forks.note(figures=meter.figures())
            time.sleep(600)

    meter = Meter(saves, lambda t, _: callback.checkpointer.save_step(t.global_step, for_store=False), is_busy)
    fit(size, [callback, meter, LambdaCallback(on_train_batch_end=report)], [io])


def peer_copy(arguments):
    rows = []
    for copies in (0, 1):
        with store() as (url, _), cluster() as nodes:
            nodes.start(_metered, url, arguments.size, copies, arguments.saves)
            run = summarise(nodes.await_note("figures")["figures"])
            nodes.stop("process killed")
        rows.append([copies, milliseconds(run["later_pause"]), lost(run), f"{run['stored_after']:.1f} s"])
    print_table(["`peer_copies`", "Pause", "Time lost per snapshot", "In the tiers after"], rows)


def _zero3(url, size, resumes):
    cpu_deepspeed.allow()
    note_restores()
    config = {"zero_optimization": {"stage": 3, "reduce_bucket_size": 1e7}, "train_micro_batch_size_per_gpu": 1}
    trainer = Trainer(
        devices=int(os.environ["WORLD_SIZE"]),
        strategy=DeepSpeedStrategy(config=config, process_group_backend="gloo"),
        plugins=[AsyncS3CheckpointIO()],
        max_steps=1,
        **QUIET,
    )
    trainer.fit(Model(size), range(9), ckpt_path=url if resumes else None)
    if not resumes:
        trainer.save_checkpoint(url)


def reshard(arguments):
    def job(count, resumes):
        with forks.ranks(count, folder, dict(os.environ), _zero3, f"{url}/x.ckpt", arguments.size, resumes) as ranks:
            assert ranks.wait(600) == [0] * count, ranks.output()[-4000:]
        return restore_seconds(ranks), max(note["memory"] for note in ranks.notes("memory"))

    with store() as (url, _), TemporaryDirectory() as folder:
        job(2, resumes=False)
        runs = [[job(count, resumes=True) for count in (2, 3)] for _ in range(REPEATS)]
    rows = []
    for count, own in zip((2, 3), zip(*runs, strict=True), strict=True):
        seconds, memory = median(run[0] for run in own), max(run[1] for run in own)
        rows.append([count, f"{seconds:.2f} s", f"{memory / MIB:.0f} MiB", f"{arguments.size / count / MIB:.0f} MiB"])
    print_table(["Ranks", "Resume", "Most memory", "A shard"], rows)


def main():
    parts = {part.__name__: part for part in (restore, peer_copy, reshard)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=parse_size, default="1GiB")
    parser.add_argument("--saves", type=int, default=12)
    parser.add_argument("--only", nargs="+", choices=[*parts, "own_tier"], default=list(parts))
    arguments = parser.parse_args()
    for name in arguments.only:
        parts.get(name, own_tier)(arguments)


if __name__ == "__main__":
    main()

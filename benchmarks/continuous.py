"""What `ContinuousCheckpoint` costs, how soon it lets go on a notice, and how soon it finds its place again."""

import argparse
import logging
import os
import signal
import threading
import time
from statistics import mean, median, stdev
from tempfile import TemporaryDirectory
from unittest import mock

import psutil
import torch
import torch.multiprocessing
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback

from harness import free_port
from lightning_async_ckpt import AsyncS3CheckpointIO, ContinuousCheckpoint
from lightning_async_ckpt._util.patching import wrap
from lightning_async_ckpt._util.units import parse_size
from lightning_async_ckpt.checkpointer.policies.budget import Budget
from lightning_async_ckpt.checkpointer.publishing import Publisher
from lightning_async_ckpt.checkpointer.record.goodness import Goodness
from lightning_async_ckpt.checkpointer.watching.heartbeat import Heartbeat
from lightning_async_ckpt.cli.bench.meter import Meter
from lightning_async_ckpt.cli.bench.model import Model
from lightning_async_ckpt.core import lifecycle
from lightning_async_ckpt.integrations.lightning.trainer.checkpointer import TrainerCheckpointer

from .common import MB, QUIET, milliseconds, print_table, store


def overhead(arguments):
    """Steps that neither a save nor an upload touches are the control."""
    marks, touched, io = [], [], AsyncS3CheckpointIO()

    def mark(trainer, *rest):
        marks.append(time.perf_counter())
        touched.append(bool(io.saver.pending()))
        trainer.should_stop = marks[-1] - marks[0] > arguments.seconds

    with store() as (url, _):
        callbacks = [ContinuousCheckpoint(url, upload_interval=0), LambdaCallback(on_train_batch_end=mark)]
        Trainer(plugins=[io], callbacks=callbacks, max_epochs=1, **QUIET).fit(Model(arguments.size, True), range(10**9))
    # From the second save to the last: whole periods, and the first save has no cost to go by.
    steps = [(marks[at] - marks[at - 1], touched[at] or touched[at - 1]) for at in range(1, len(marks))]
    starts = [at for at in range(1, len(steps)) if steps[at][1] and not steps[at - 1][1]]
    steps = steps[starts[0] : starts[-1]]
    quiet, total = (
        mean(seconds for seconds, is_touched in steps if not is_touched),
        sum(seconds for seconds, _ in steps),
    )
    row = [len(starts) - 1, f"{total / (len(starts) - 1):.0f} s", f"{total / (quiet * len(steps)) - 1:.2%}"]
    print_table(["Saves", "Interval", "Training time lost"], [row])


class Turns:
    """Saves of two kinds, and a control that saves nothing, take turns in one job."""

    def __init__(self, arguments, *kinds):
        self._size, self._kinds = arguments.size, (*kinds, "control")
        # The first round warms up.
        self._turns = [self._kinds[(turn + at) % 3] for turn in range(arguments.saves + 1) for at in range(3)]
        self.kind = None

    def measure(self, is_working=lambda: False, **policy):
        io, due, cpu, pauses = AsyncS3CheckpointIO(), [], [], []

        def helpers_cpu():
            ended = psutil.Process().cpu_times()[2:4]
            return sum(ended) + sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in io.saver.uploader_pids())

        def ask_for_save(trainer, number):
            cpu.append(helpers_cpu())
            self.kind = self._turns[number]
            due.extend([True] * (self.kind != "control"))

        def note_end():
            cpu[-1] = helpers_cpu() - cpu[-1]
            pauses.append(io.last_ticket.pause * (self.kind != "control"))
            return 0.0

        meter = Meter(len(self._turns), ask_for_save, lambda: bool(due or io.saver.pending() or is_working()), note_end)
        with (
            store() as (url, _),
            mock.patch.object(Budget, "is_due", lambda *_: bool(due)),
            mock.patch.object(Budget, "note_save", lambda *_: due.clear()),
        ):
            policy = {name: value.format(url=url) for name, value in policy.items()}
            callbacks = [ContinuousCheckpoint(f"{url}/run", upload_interval=0, **policy), meter]
            Trainer(plugins=[io], callbacks=callbacks, max_epochs=1, **QUIET).fit(Model(self._size, True), range(10**9))
        results, rows = list(zip(self._turns, pauses, meter.figures()["lost"], cpu, strict=True))[3:], []
        for kind in self._kinds:
            pause, lost, spent = zip(*(figures for name, *figures in results if name == kind), strict=True)
            error = stdev(lost) / len(lost) ** 0.5
            rows.append(
                [kind, f"{median(pause) * 1000:.1f} ms", f"{mean(lost):.3f} ± {error:.3f} s", f"{mean(spent):.2f} s"]
            )
        print_table(["Saves", "Pause", "Time lost", "CPU in the background"], rows)


def finite_check(arguments):
    turns, trained = Turns(arguments, "with the check", "without it"), Goodness.tensors
    with mock.patch.object(Goodness, "tensors", lambda self: [] if turns.kind == "without it" else trained(self)):
        turns.measure()


def publishing(arguments):
    """It also times the heartbeat, whose thread is in the training process."""
    turns, publishers, beats = Turns(arguments, "published", "not published"), set(), []

    def follow(publisher, ticket, original=Publisher.follow):
        publishers.add(publisher)
        original(publisher, ticket if turns.kind == "published" else None)

    def write(*rest, original=Heartbeat._write):
        started = time.thread_time()
        original(*rest)
        beats.append(time.thread_time() - started)

    def is_publishing():
        return any(publisher._saves or publisher._hold is not None for publisher in publishers)

    with mock.patch.object(Publisher, "follow", follow), mock.patch.object(Heartbeat, "_write", write):
        turns.measure(is_publishing, publish="{url}/model", publish_interval="1s", publish_dtype="bfloat16")
    print_table(["Heartbeats", "Median CPU of one"], [[len(beats), f"{median(beats) * 1000:.1f} ms"]])


def notice(arguments):
    io, times = AsyncS3CheckpointIO(), {}

    def mark(trainer, *rest):
        times.setdefault("steps", []).append(time.perf_counter())
        if trainer.global_step == 12:
            threading.Timer(0.1, give_notice).start()

    def give_notice():
        times["notice"] = time.perf_counter()
        os.kill(os.getpid(), signal.SIGTERM)

    with store(total=100 * MB) as (url, _):
        callbacks = [ContinuousCheckpoint(url), LambdaCallback(on_train_batch_end=mark)]
        try:
            Trainer(plugins=[io], callbacks=callbacks, max_epochs=1, **QUIET).fit(
                Model(arguments.size, True), range(99)
            )
        except SystemExit:
            seconds = time.perf_counter() - times["notice"]
    step, upload = times["steps"][-1] - times["steps"][-2], io.last_ticket.size / (100 * MB)
    row = [f"{seconds:.1f} s", f"{step:.2f} s", f"{upload:.1f} s", f"{(seconds - step) / upload:.2f}"]
    print_table(["From the notice to the exit", "A step", "An upload at 100 MB/s", "Uploads beyond the step"], [row])


class Tiny(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch, index):
        self.began = time.perf_counter()
        time.sleep(0.01 * (self.trainer.world_size > 1))
        return self.layer(torch.ones(1)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def _idle_rank(rank, port, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", GROUP_RANK="0", MASTER_PORT=str(port))
    logging.disable(logging.INFO)
    spent = {"ours": [], "stock": []}

    def timing(name):
        def timed(original, *arguments, **keywords):
            started = time.perf_counter()
            original(*arguments, **keywords)
            spent[name].append(time.perf_counter() - started)

        return timed

    callback = ContinuousCheckpoint(folder)
    wrap(TrainerCheckpointer, "after_train_batch", timing("ours"))
    Trainer(strategy="ddp", devices=2, callbacks=[callback], max_steps=500, **QUIET).fit(Tiny(), range(10**9))
    os.environ["WORLD_SIZE"] = "2"
    stock = Trainer(strategy="ddp", devices=2, max_steps=500, **QUIET)
    wrap(stock.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", timing("stock"))
    stock.fit(Tiny(), range(10**9))
    if rank == 0:
        rows = [[name, f"{median(times) * 1000:.3f} ms"] for name, times in spent.items()]
        print_table(["A step that saves nothing, on two ranks", "Median"], rows)


def idle_step(arguments):
    """Beside Lightning's own check for SIGTERM, which the callback's vote replaces."""
    with TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_idle_rank, (free_port(), folder), nprocs=2)


def seek(arguments):
    def fit(*callbacks, steps):
        loader = torch.utils.data.DataLoader(range(2_000_000), batch_size=1000, shuffle=True)
        model, began = Tiny(), []
        start = LambdaCallback(on_train_start=lambda *_: began.append(time.perf_counter()))
        stop = LambdaCallback(
            on_train_batch_end=lambda trainer, *_: trainer.global_step == steps and callbacks[0].save_and_stop()
        )
        try:
            Trainer(callbacks=[*callbacks, start, stop], max_epochs=1, **QUIET).fit(model, loader)
        except SystemExit:
            return model.began - began[0]

    with TemporaryDirectory() as folder, TemporaryDirectory() as other:
        fresh = fit(ContinuousCheckpoint(other), steps=1)
        fit(ContinuousCheckpoint(folder), steps=1000)
        rows = [["after 1,000,000 samples", milliseconds(fit(ContinuousCheckpoint(folder), steps=1001))]]
    print_table(["To the first step", "Time"], [*rows, ["in a fresh run", milliseconds(fresh)]])


def main():
    parts = {part.__name__: part for part in (overhead, finite_check, publishing, notice, idle_step, seek)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=parse_size, default="1GiB")
    parser.add_argument("--seconds", type=float, default=150, help="of training, for the overhead")
    parser.add_argument("--saves", type=int, default=16, help="of each kind, for the finite check and publishing")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    for name in arguments.only:
        parts[name](arguments)
        lifecycle.close_parked()


if __name__ == "__main__":
    main()

"""The pause and the training time lost under Hugging Face's Trainer, beside its own saves. Steps are device-bound."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import stdev
from types import SimpleNamespace

from lightning_async_ckpt._util.units import parse_size
from lightning_async_ckpt.cli.bench.runner import summarise

from .common import milliseconds, print_table, store

NAMES = ("control", "stock, local", "stock, local and upload", "ours")


def measure(disk, name, url, size, saves, warm_up):
    import s3fs
    import transformers

    from lightning_async_ckpt.cli.bench.meter import Meter
    from lightning_async_ckpt.cli.bench.model import Model, copy_seconds, tensors_in
    from lightning_async_ckpt.huggingface import attach

    class Pretrained(transformers.PreTrainedModel):
        def __init__(self):
            super().__init__(transformers.PretrainedConfig())
            self.inner, self._steps = Model(size, device_bound=True), 0
            self.post_init()

        def _init_weights(self, module):
            pass

        def forward(self, batch):
            self._steps += 1
            return {"loss": self.inner.training_step(batch, self._steps - 1)}

        def zero_grad(self, set_to_none=True):
            self.inner.optimizer_zero_grad(0, 0, trainer.optimizer)

    class Upload(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            folder = f"checkpoint-{state.global_step}"
            s3fs.S3FileSystem().put(f"{args.output_dir}/{folder}/", f"{url}/{folder}/", recursive=True)

    class Measure(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            meter.on_train_start(None, None)

        def on_step_end(self, args, state, control, model, **_):
            loop.global_step = state.global_step
            meter.on_train_batch_end(loop, model)
            control.should_training_stop = loop.should_stop

    def save(*_):
        """What the Trainer does when a save is due."""
        if name != "control":
            trainer._save_checkpoint(trainer.model, None)
            trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
        tickets.extend((ticket, ticket.pause) for ticket in pending() if ticket.action == "save")

    def pending():
        return checkpoints.saver.pending() if checkpoints else []

    def pause_at_fence():
        return tickets[-1][0].pause - tickets[-1][1] if tickets else 0.0

    tickets, meter = [], Meter(saves, save, lambda: bool(pending()), pause_at_fence, warm_up)
    loop = SimpleNamespace(should_stop=False, strategy=SimpleNamespace(reduce_boolean_decision=lambda vote, all: vote))
    settings = {"max_steps": 10**6, "learning_rate": 1e-5, "max_grad_norm": 0, "save_total_limit": 2}
    settings |= {"save_strategy": "no", "logging_strategy": "no", "report_to": [], "disable_tqdm": True}
    callbacks = [Measure(), *[Upload()] * name.endswith("upload")]
    arguments = transformers.TrainingArguments(disk, dataloader_pin_memory=False, **settings)
    trainer = transformers.Trainer(Pretrained(), arguments, train_dataset=[{"batch": 0}] * 10**6, callbacks=callbacks)
    checkpoints = attach(trainer, url) if name == "ours" else None
    trainer.train()
    state = tensors_in([trainer.model.state_dict(), trainer.optimizer.state_dict()])
    return summarise(meter.figures()) | {"copy": copy_seconds(state)}


def run(name, arguments):
    with store() as (url, _), tempfile.TemporaryDirectory(dir=arguments.disk) as folder:
        given = json.dumps([name, f"{url}/run", arguments.size, arguments.saves, arguments.warm_up])
        command = [sys.executable, "-m", __spec__.name, "--one", given, "--disk", folder]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr[-4000:])
        return json.loads(Path(folder, "result.json").read_text())


def report(runs):
    rows = [
        [
            name,
            *(milliseconds(each[key]) for key in ("first_pause", "later_pause")),
            f"{each['mean_lost']:.3f} ± {stdev(each['lost']) / len(each['lost']) ** 0.5:.3f} s",
            *(milliseconds(each[key]) for key in ("copy", "step")),
        ]
        for name, each in runs.items()
    ]
    print_table(["Trainer", "First pause", "Later pause", "Time lost", "One copy", "Step"], rows)
    ours = runs["ours"]
    shares = [
        [f"Time lost, against {name}", f"{ours['mean_lost'] / runs[name]['mean_lost']:.3f}"] for name in NAMES[2:0:-1]
    ]
    print_table(["Ours", "Ratio"], [*shares, ["Pause, in copies", f"{ours['later_pause'] / ours['copy']:.2f}"]])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=parse_size, default="1GiB")
    parser.add_argument("--saves", type=int, default=4, help="by each Trainer")
    parser.add_argument("--warm-up", type=float, default=10, help="in seconds")
    parser.add_argument("--disk", help="where the stock Trainer saves; by default in the temporary folder")
    parser.add_argument("--one", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        Path(arguments.disk, "result.json").write_text(json.dumps(measure(arguments.disk, *arguments.one)))
    else:
        report({name: run(name, arguments) for name in NAMES})


if __name__ == "__main__":
    main()

"""One rank of a Trainer's or an Accelerator's job. It runs stock, is preempted, and resumes, all in this process."""

from harness import cpu_deepspeed  # noqa: I001

import os
import signal
import threading
from contextlib import suppress

import torch
from accelerate import DeepSpeedPlugin, DistributedType
from accelerate.state import AcceleratorState, PartialState
from common import config, digest, say
from deepspeed import DeepSpeedEngine
from transformers import TrainerCallback

from lightning_async_ckpt._util.patching import wrap
from lightning_async_ckpt.huggingface import attach
from lightning_async_ckpt.integrations.huggingface import callers
from tests.integrations.huggingface.jobs import Steps, Stream, history, language_model, make_trainer, samples
from tests.support import new_process

cpu_deepspeed.prepare()
RANK, URL = int(os.environ["RANK"]), config["url"]
LATE = threading.Event()


def allow_fsdp_on_the_cpu(original, state, *arguments, fsdp_plugin=None, **keywords):
    """Accelerate takes FSDP's plugin only where there is a GPU."""
    original(state, *arguments, fsdp_plugin=fsdp_plugin, **keywords)
    if fsdp_plugin:
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        state.fsdp_plugin = fsdp_plugin


wrap(AcceleratorState, "__init__", allow_fsdp_on_the_cpu)


def notice_on_last_rank():
    if int(os.environ["WORLD_SIZE"]) - 1 == RANK:
        os.kill(os.getpid(), signal.SIGTERM)


def make(output_dir, *callbacks):
    new_process()
    model, arguments = language_model(), {"output_dir": output_dir, "ddp_backend": "gloo"} | config["arguments"]
    if config.get("adapter"):
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    return make_trainer(
        LastWeights(), *callbacks, model=model, data=Stream(16) if config.get("iterable") else samples(30), **arguments
    )


def own_weights(model):
    parts = [getattr(parameter, "ds_tensor", parameter) for parameter in model.parameters()]
    return digest(getattr(part, "to_local", part.detach)() for part in parts)


class LastWeights(TrainerCallback):
    """Those from before the best model is loaded."""

    def on_step_end(self, args, state, control, model, **_):
        LastWeights.digest = own_weights(model)


def outcome(trainer):
    return {"last": LastWeights.digest, "weights": own_weights(trainer.model), "logs": history(trainer)}


def gather_late(original, *arguments, **keywords):
    LATE.set()
    weights = original(*arguments, **keywords)
    LATE.clear()
    return weights


def with_trainer():
    (stock := make("stock")).train()
    say("stock", outcome(stock))
    wrap(DeepSpeedEngine, "_zero3_consolidated_16bit_state_dict", gather_late)
    for steps in (Steps(3, notice_on_last_rank), Steps()):
        attach(trainer := make("out", steps), URL, continuous=True)
        with suppress(SystemExit):
            trainer.train()
        say("steps", steps.seen)
    say("resumed", outcome(trainer))
    trainer.save_model(f"{URL}/final")


def with_accelerator():

    from tests.integrations.huggingface.test_accelerator import Script

    def script():
        return Script(RANK, **({"deepspeed_plugin": DeepSpeedPlugin(config["zero"])} if "zero" in config else {}))

    def train(made, done=0, after=lambda done: None):
        for _ in range(done // len(made.loader), 2):
            for batch in made.loader:
                made.step(batch)
                after(done := done + 1)
        return digest(made.net.parameters())

    checkpoints = attach((first := script()).accelerator, URL)
    say("stock", train(first, after=lambda done: done == 5 and first.accelerator.save_state("all")))
    callers.PATIENCE_SECONDS = 0.1
    if RANK == 0 and "zero" not in config:
        first.accelerator.save_state("alone")
    checkpoints.close()
    torch.distributed.barrier()
    attach((second := script()).accelerator, URL)
    second.accelerator.load_state("all")
    say("resumed", train(second, 5))


with cpu_deepspeed.gathers(are_late=LATE.is_set):
    with_trainer() if "arguments" in config else with_accelerator()

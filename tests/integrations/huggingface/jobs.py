"""Tiny jobs whose weights depend on every random generator and on the order of their data."""

import os
import random
import signal

import numpy as np
import torch
import transformers

from tests.programs.common import digest

VOCABULARY, LENGTH = 48, 6


def language_model(**config):
    transformers.set_seed(0)
    sizes = {"vocab_size": VOCABULARY, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, **config))


def samples(count):
    generator = torch.Generator().manual_seed(count)
    return [{"input_ids": torch.randint(VOCABULARY, (LENGTH + i % 3,), generator=generator)} for i in range(count)]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count=10):
        self.count = count

    def __iter__(self):
        return iter(random.sample(samples(self.count), self.count))


def collate(items):
    tokens = torch.stack([item["input_ids"][:LENGTH] for item in items])
    return {"input_ids": tokens, "labels": tokens}


def collate_with_noise(items):
    batch = collate(items)
    noise = torch.randint(3, batch["labels"].shape) + random.randrange(3) + np.random.randint(3)
    return batch | {"input_ids": (batch["labels"] + noise) % VOCABULARY}


class Steps(transformers.TrainerCallback):
    """Notes each step, and calls `event` at the end of the step `at`."""

    def __init__(self, at=None, event=lambda: os.kill(os.getpid(), signal.SIGTERM)):
        self.seen, self.at, self.event = [], at, event

    def on_step_end(self, args, state, control, **_):
        self.seen.append(state.global_step)
        if state.global_step == self.at:
            self.event()


def make_trainer(
    *callbacks, model=None, data=None, collator=collate_with_noise, kind=transformers.Trainer, **arguments
):
    """An epoch has five batches."""
    usual = {"output_dir": "out", "max_steps": 8, "per_device_train_batch_size": 2, "learning_rate": 0.01}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}
    made = kind(
        model or language_model(),
        transformers.TrainingArguments(**usual | quiet | {"logging_steps": 3, "save_strategy": "no"} | arguments),
        train_dataset=samples(10) if data is None else data,
        eval_dataset=samples(4),
        data_collator=collator,
        callbacks=list(callbacks),
    )
    made.remove_callback(transformers.PrinterCallback)
    return made


def weights(trainer):
    return digest(trainer.model.state_dict().values())


def history(trainer):
    """Without times, and without the summary, which covers only one call of `train`."""
    logs = [log for log in trainer.state.log_history if "train_runtime" not in log]
    return [{key: value for key, value in log.items() if not key.endswith(("runtime", "second"))} for log in logs]

"""A continuous run that changes its number of ranks still trains on each sample once in each epoch."""

import multiprocessing
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import Accelerator

from harness import LOOPBACK_ONLY, forks, warm
from lightning_async_ckpt.huggingface import attach
from tests.integrations.huggingface.jobs import Steps, make_trainer
from tests.noisy import seed

pytestmark = pytest.mark.slow

SIZE = 48


class Numbers(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(SIZE))


class Noting(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, numbers, labels=None):
        forks.note(samples=numbers.tolist())
        return {"loss": super().forward(numbers[:, None].float()).square().mean()}


def _trainer(notice, accumulation, is_stream, arguments):
    class Epochs(transformers.TrainerCallback):
        def on_epoch_end(self, args, state, control, **_):
            forks.note(epoch_end=state.epoch)

        def on_step_end(self, args, state, control, lr_scheduler, **_):
            forks.note(step=state.global_step, rate=lr_scheduler.get_last_lr()[0])

    multiprocessing.set_start_method("fork", force=True)  # as in a script that no harness has started
    arguments |= {"gradient_accumulation_steps": accumulation, "ddp_backend": "gloo", "remove_unused_columns": False}
    data, collate = Numbers() if is_stream else range(SIZE), lambda items: {"numbers": torch.tensor(items)}
    trainer = make_trainer(Steps(notice), Epochs(), model=Noting(), data=data, collator=collate, **arguments)
    attach(trainer, "run", continuous=True)
    trainer.train()


def _accelerate(notice, accumulation):
    seed(0)
    accelerator, net = Accelerator(cpu=True, gradient_accumulation_steps=accumulation), Noting()
    loader = torch.utils.data.DataLoader(range(SIZE), 2, shuffle=True)
    net, optimizer, loader = accelerator.prepare(net, torch.optim.AdamW(net.parameters()), loader)
    checkpoints = attach(accelerator, "run")
    for batch in (batches := checkpoints.continuous(loader, epochs=2)):
        with accelerator.accumulate(net):
            accelerator.backward(net(batch)["loss"])
            optimizer.step(), optimizer.zero_grad()
        if accelerator.sync_gradients:
            forks.note(step=batches.step + 1)
            if batches.step + 1 == notice:
                batches.save_and_stop()
    checkpoints.close()


def train(script, jobs, *arguments):
    """Each job has its ranks, the step after which it stops, and its accumulation. Returns the notes of all."""
    notes = []
    for ranks, stop, accumulation in jobs:
        notice = stop and stop - (ranks > 1)  # several ranks take a step to agree
        with (
            warm.python(warm.TRANSFORMERS),
            forks.ranks(ranks, Path.cwd(), LOOPBACK_ONLY, script, notice, accumulation, *arguments) as job,
        ):
            assert job.wait() == [143 if stop else 0] * ranks, job.output()
            notes += job.notes("rank")
    return notes


def values(notes, key):
    return [note[key] for note in notes if key in note and note["rank"] == 0]


def assert_whole_epochs(notes, epochs=2):
    """The ranks meet in every step, so their notes come step by step."""
    samples = [sample for note in notes for sample in note.get("samples", ())]
    assert Counter(samples) == dict.fromkeys(range(SIZE), epochs) and set(samples[:SIZE]) == set(range(SIZE))
    assert values(notes, "step") == list(range(1, len(values(notes, "step")) + 1))


@pytest.mark.parametrize(
    "jobs",
    [
        pytest.param([(1, 27, 1), (2, None, 1)], id="past the new ranks' last step"),
        pytest.param([(2, 3, 1), (1, 5, 4), (1, 7, 4), (2, None, 1)], id="in the middle of an accumulation"),
        pytest.param([(2, 12, 1), (1, None, 1)], id="at the end of an epoch"),
    ],
)
def test_the_trainer_ends_its_epochs_and_its_schedule_together(jobs):
    notes = train(_trainer, jobs, False, {"max_steps": -1, "num_train_epochs": 2})
    assert_whole_epochs(notes)
    assert values(notes, "epoch_end") == [1, 2]
    assert values(notes, "rate")[-1] == 0 < values(notes, "rate")[-2]


def test_a_second_restart_on_the_new_ranks_keeps_the_steps_of_the_first():
    def steps_with(*stops):
        shutil.rmtree("run", ignore_errors=True)
        notes = train(_trainer, [(2, 3, 1), *((1, stop, 4) for stop in stops)], False, {"max_steps": 9})
        return [note.get("samples", "step") for note in notes if note["rank"] == 0 and {"samples", "step"} & {*note}]

    assert steps_with(5, None) == steps_with(None)


def test_the_trainer_does_the_steps_that_were_asked_for_and_stays_finished():
    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    notes = train(_trainer, [(1, 2, 1), (2, None, 1), (1, None, 1)], False, {"max_steps": 25} | workers)
    assert_whole_epochs(notes)


def test_the_trainer_goes_on_in_a_stream():
    notes = train(_trainer, [(1, 3, 1), (2, 6, 1), (2, 8, 1), (1, None, 1)], True, {"max_steps": 19})
    assert_whole_epochs(notes, epochs=1)


@pytest.mark.parametrize(
    "jobs",
    [
        pytest.param([(2, 3, 1), (1, 6, 2), (3, None, 1)], id="in an epoch"),
        pytest.param([(2, 12, 1), (1, 16, 1), (2, None, 1)], id="at its end, and in the next"),
    ],
)
def test_accelerate_goes_on_with_the_samples_that_are_left(jobs):
    assert_whole_epochs(train(_accelerate, jobs))

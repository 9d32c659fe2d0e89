"""A preempted Trainer ends as the unbroken stock run does."""

import math
import os
import signal
from pathlib import Path

import pytest
import transformers

from lightning_async_ckpt.errors import SettingsError
from lightning_async_ckpt.huggingface import attach
from tests.integrations.huggingface.jobs import Steps, Stream, collate, history, make_trainer, weights
from tests.support import new_process

pytestmark = pytest.mark.slow

BEST = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
BEST |= {"load_best_model_at_end": True, "save_total_limit": 1, "greater_is_better": True}
BY_EPOCH = {"max_steps": -1, "num_train_epochs": 2, "eval_strategy": "epoch", "save_strategy": "epoch"}
PERSISTENT = {"dataloader_num_workers": 2, "dataloader_persistent_workers": True}
# Each has the steps at which it is preempted.
CASES = {
    "a random collator": ({}, (1, 4, 5, 8)),
    "group_by_length": ({"train_sampling_strategy": "group_by_length"}, (7,)),
    "accumulation, and an epoch's evaluation": (BY_EPOCH | {"gradient_accumulation_steps": 2}, (2, 3, 6)),
    "an iterable's second pass": ({"data": Stream(), "gradient_accumulation_steps": 2}, (3, 4)),
    "persistent workers": (PERSISTENT | {"eval_strategy": "steps", "eval_steps": 2}, (3, 5, 6)),
    "the best model": (BEST | {"eval_on_start": True}, (4, 5)),
}


def start(url="run", at=None, resume=None, more=(), policy=None, **arguments):
    """One start of a job. Returns its Trainer, and the steps that it has trained."""
    new_process()
    trainer = make_trainer(steps := Steps(at), *more, **arguments)
    attach(trainer, url, continuous=True, **policy or {})
    if at:
        with pytest.raises(SystemExit, match="143"):
            trainer.train(resume)
    else:
        trainer.train(resume)
    return trainer, steps.seen


def stock(*callbacks, **arguments):
    trainer = make_trainer(*callbacks, **arguments | {"output_dir": "stock"})
    trainer.train()
    return trainer


@pytest.mark.parametrize("case", CASES)
def test_a_preempted_run_ends_with_the_weights_and_logs_of_the_unbroken_one(case):
    arguments, notices = CASES[case]
    unbroken, trained = stock(**arguments), []
    for at in (*notices, None, None):
        trainer, steps = start(at=at, **arguments)
        trained += steps
        if at is None:
            assert (weights(trainer), history(trainer)) == (weights(unbroken), history(unbroken))
    assert trained == [*range(1, unbroken.state.global_step + 1)]
    assert sorted(path.name for path in Path("run").glob("checkpoint-*")) == sorted(os.listdir("stock"))


@pytest.mark.parametrize(("arguments", "step"), [(BEST, 4), (BY_EPOCH, 5), (BY_EPOCH, 10)])
def test_a_notice_cuts_an_evaluation_short_and_the_resumed_job_repeats_it(arguments, step):
    class Notice(transformers.TrainerCallback):
        batches = 0

        def on_prediction_step(self, args, state, control, **_):
            if state.global_step == step:
                self.batches += 1
                os.kill(os.getpid(), signal.SIGTERM)

    arguments = arguments | {"per_device_eval_batch_size": 1}
    with pytest.raises(SystemExit):
        start(more=[notice := Notice()], **arguments)
    trainer, unbroken = start(**arguments)[0], stock(**arguments)
    assert notice.batches == 1 and (weights(trainer), history(trainer)) == (weights(unbroken), history(unbroken))


def test_early_stopping_keeps_its_count_and_a_stopped_run_stays_stopped():
    def stopping():
        return [transformers.EarlyStoppingCallback(2, early_stopping_threshold=10)]

    arguments = BEST | {"max_steps": 20}
    assert stock(*stopping(), **arguments).state.global_step == 6
    assert [start(at=at, more=stopping(), **arguments)[1] for at in (5, None, None)] == [[1, 2, 3, 4, 5], [6], []]


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_a_crashed_run_goes_on_exactly_from_the_scripts_own_newer_checkpoint(strategy):
    arguments = {"save_strategy": strategy, "save_steps": 4, "eval_strategy": "epoch"}
    start(at=2, **arguments)
    with pytest.raises(ZeroDivisionError):
        start(more=[Steps(7, lambda: 1 / 0)], **arguments)
    trainer, steps = start(**arguments)
    assert steps[0] == {"steps": 5, "epoch": 6}[strategy] and weights(trainer) == weights(stock(**arguments))


def test_a_script_that_passes_its_last_checkpoint_does_not_go_back_but_an_older_one_does():
    arguments = {"save_strategy": "steps", "save_steps": 2}
    start("out", at=5, **arguments)
    last = transformers.trainer_utils.get_last_checkpoint("out")
    assert start("out", at=7, resume=last, **arguments)[1] == [6, 7] and last == "out/checkpoint-4"
    assert start("out", resume=last, **arguments)[1] == [8]
    assert start("out", resume="out/checkpoint-2", **arguments)[1] == [3, 4, 5, 6, 7, 8]


def test_a_stock_checkpoint_is_taken_over_only_when_asked_for():
    arguments = {"save_strategy": "steps", "save_steps": 3, "collator": collate}
    with pytest.raises(ZeroDivisionError):
        stock(Steps(5, lambda: 1 / 0), **arguments)
    assert start("other", at=1, output_dir="stock", **arguments)[1] == [1]
    assert start(at=4, resume=True, output_dir="stock", **arguments)[1] == [4]
    assert weights(start(resume=True, output_dir="stock", **arguments)[0]) == weights(stock(**arguments))


def test_a_finished_run_goes_on_when_it_is_given_more_steps():
    arguments = {"lr_scheduler_type": "constant"}
    start(max_steps=3, **arguments)
    trainer, steps = start(**arguments)
    assert steps == [4, 5, 6, 7, 8] and weights(trainer) == weights(stock(**arguments))


def test_diverged_checkpoints_of_the_script_replace_no_good_one():
    trainer = make_trainer(save_strategy="steps", save_steps=2, save_total_limit=1)
    trainer.add_callback(Steps(3, lambda: trainer.model.lm_head.weight.data.fill_(math.nan)))
    attach(trainer, "run", continuous=True)
    trainer.train()
    assert [path.parent.name for path in Path("run").glob("*/trainer_state.json")] == ["checkpoint-2"]


def test_another_learning_rate_is_refused_before_any_step():
    start(at=2)
    with pytest.raises(SettingsError, match="another experiment.*lr"):
        start(learning_rate=0.5)


def test_the_tiers_hold_a_step_that_the_store_has_not_got():
    policy = {"spill_dir": "tier", "overhead": 0.999}

    def once_spilled():
        if list(Path("tier").glob("*.spill")):
            raise ZeroDivisionError
        waiting.at += 1

    arguments = {"max_steps": 2000, "lr_scheduler_type": "constant"}
    with pytest.raises(ZeroDivisionError):
        start(more=[waiting := Steps(2, once_spilled)], policy=policy, **arguments)
    assert not list(Path("run").glob("continuous-*"))
    arguments["max_steps"] = waiting.at + 1
    trainer, steps = start(policy=policy, **arguments)
    assert steps[0] > 1 and weights(trainer) == weights(stock(**arguments))

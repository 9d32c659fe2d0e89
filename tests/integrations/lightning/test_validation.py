"""A notice does not wait for a validation to end, and the restart runs that validation once."""

import os
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from harness import LOOPBACK_ONLY, forks
from lightning_async_ckpt import ContinuousCheckpoint
from lightning_async_ckpt.checkpointer.notices.notice import Notice
from tests.models import Hook, trainer
from tests.noisy import Noisy, Samples, seed, shuffled
from tests.support import assert_same, new_process

pytestmark = pytest.mark.filterwarnings("ignore")


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return map(Samples().__getitem__, range(self.count))


class Validating(Noisy):
    def __init__(self):
        super().__init__()
        self.batches, self.scores = 0, []

    def validation_step(self, batch, index, dataloader_idx=0):
        self.batches += 1
        self.log("score", self.net(batch).mean() + torch.rand(()), sync_dist=True)

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.scores.append([score.item() for score in self.trainer.callback_metrics.values()])


def fit(*callbacks, lengths=(20,), notice_at=None, folder=None, notice=None, **keywords):
    """`notice_at` counts this job's validation batches."""
    seed(0), new_process()
    model, callbacks = Validating(), list(callbacks)
    if folder:
        saving = ContinuousCheckpoint(folder, upload_interval=3600, keep=9)
        saving._notice = notice or saving._notice
        callbacks += [
            saving,
            Hook(on_validation_batch_end=lambda _: model.batches == notice_at and saving.save_and_stop()),
        ]
    made = trainer(None, *callbacks, max_epochs=2, limit_val_batches=1.0, enable_checkpointing=False, **keywords)
    with suppress(SystemExit):
        made.fit(model, shuffled(24), [DataLoader(Stream(length)) for length in lengths])
    return model


def swapping(swaps_back=True):
    def negate(made):
        for parameter in made.lightning_module.parameters():
            parameter.data.neg_()

    return Hook(on_validation_start=negate, on_validation_end=lambda made: swaps_back and negate(made))


@pytest.mark.parametrize("case", ["plain", "swapped", "accumulating"])
def test_a_notice_is_committed_after_the_validation_batch_under_way(case):
    options = {"accumulate_grad_batches": 2, "val_check_interval": 3} if case == "accumulating" else {}
    callbacks = [swapping()] * (case == "swapped")
    unbroken = fit(*callbacks, **options)
    first, second = (fit(*callbacks, folder="run", notice_at=at, **options) for at in (3, None))
    assert first.batches == 3 and first.steps + second.steps == unbroken.steps
    assert first.scores == [] and second.scores == unbroken.scores
    assert_same(second.state_dict(), unbroken.state_dict())


def test_weights_that_stay_swapped_are_never_saved(caplog):
    fit(swapping(swaps_back=False), folder="run", notice_at=3)
    assert not list(Path("run").glob("*.ckpt")) and "A restart goes on from step 0" in caplog.text


def test_a_warning_during_a_validation_is_saved_and_the_validation_goes_on():
    class Warned(Notice):
        asked = 0

        def has_new_warning(self, ranks):
            self.asked += 1
            return self.asked == 6 + 3

    saved_after = []
    counting = Hook(on_save_checkpoint=lambda made: saved_after.append(made.lightning_module.batches))
    warned = fit(counting, folder="run", notice=Warned())
    resumed = Validating()
    made = trainer(None, ContinuousCheckpoint("fork"), max_epochs=2, limit_val_batches=1.0, enable_checkpointing=False)
    made.fit(resumed, shuffled(24), DataLoader(Stream(20)), ckpt_path="run/continuous-6.ckpt")
    assert saved_after == [3, 40] and warned.scores == resumed.scores == fit().scores


def _two_ranks_with_loaders_of_other_lengths():
    rank = int(os.environ["RANK"])
    options = {"devices": 2, "strategy": "ddp", "lengths": [(2, 30), (12, 3)][rank]}
    unbroken = fit(**options)
    # Each time, the other rank has reached the end of that loader.
    notices = [(None, 6)[rank], (2 + 10, None)[rank], None]
    parts = [fit(folder="run", notice_at=at, **options) for at in notices]
    forks.note(batches=[part.batches for part in parts[:2]], steps=[len(part.steps) for part in parts])
    assert parts[2].scores == unbroken.scores
    assert_same(parts[2].state_dict(), unbroken.state_dict())


@pytest.mark.slow
def test_ranks_stop_one_batch_later_though_their_loaders_differ_in_length(tmp_path):
    with forks.ranks(2, tmp_path, LOOPBACK_ONLY, _two_ranks_with_loaders_of_other_lengths) as job:
        assert job.wait() == [0, 0], job.output()
        first, second = (job.notes("batches", rank)[0] for rank in range(2))
    assert (first["batches"], second["batches"]) == ([2, 13], [7, 15]) and first["steps"] == [3, 0, 3]

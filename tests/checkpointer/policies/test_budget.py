import pytest

from lightning_async_ckpt.checkpointer.policies.budget import Budget
from lightning_async_ckpt.checkpointer.policies.policy import Policy


@pytest.mark.parametrize(("upload_interval", "expected"), [(0, 15), (60, 60)])
def test_the_interval_counts_the_pause_and_the_slower_steps_but_no_validation(upload_interval, expected):
    schedule = Budget(Policy(overhead=0.01, upload_interval=upload_interval), now=0)
    for seconds in (1, 1, 30, 1):
        schedule.note_step(seconds, is_uploading=False)
    schedule.note_save(now=100)
    for seconds in (1.02, 1.02, 30, 1.02, 1.02):
        schedule.note_step(seconds, is_uploading=True)
    schedule.note_commit(pause=0.05)
    assert schedule.interval == pytest.approx(expected)
    assert [schedule.is_due(100 + expected + shift) for shift in (-0.1, 0.1)] == [False, True]

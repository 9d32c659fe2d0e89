"""The first trials of the campaign: every fault at least once."""

import pytest

from tests.faults.plan import FAULTS, Plan
from tests.faults.trial import run_trial

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "plan", [Plan.of(seed) for seed in range(len(FAULTS))], ids=lambda plan: f"{plan.name}, {plan.stage}"
)
def test_every_path_holds_a_whole_checkpoint_after(minio, plan):
    outcome = run_trial(plan, minio)
    assert outcome == "completed" or plan.ends_the_job

"""A few trials of the campaign under real launchers: each launcher once, and each kind of fault."""

import pytest

from tests.faults.launchers import Setup
from tests.faults.preemption import Plan, run_trial

pytestmark = pytest.mark.slow

PLANS = [
    Plan(0, Setup("python", "fsdp"), "notice to every process"),
    Plan(1, Setup("torchrun", "zero3", persistent=True), "NaN, then a notice", has_tier=True),
    Plan(2, Setup("deepspeed", "engine"), "notice to the group", is_resumed=True),
    Plan(3, Setup("fabric run", "fabric", 2), "second job, first frozen and preempted"),
    Plan(4, Setup("ddp_spawn", "ddp", persistent=True, start_method="spawn"), "notice to the launcher"),
]


@pytest.mark.parametrize("plan", PLANS, ids=lambda plan: f"{plan.setup.launcher}, {plan.fault}")
def test_a_launched_job_ends_with_the_weights_of_an_unbroken_run(minio, plan):
    run_trial(plan, minio)

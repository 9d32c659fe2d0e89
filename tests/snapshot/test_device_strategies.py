"""DDP, ZeRO and FSDP on two real ranks, each with a simulated device."""

from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from harness.gpu_check import job
from harness.simulated_device import ORDERS
from tests.support import assert_same, run

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("simulated"), pytest.mark.filterwarnings("ignore")]

BATCH = 16 << 10
STRATEGIES = {
    "ddp": {"kind": "ddp"},
    "zero2": {"stage": 2, "precision": "bf16-mixed", "frozen": True, "edit_masters": True},
    "zero3": {"stage": 3, "precision": "bf16-mixed", "frozen": True, "edit_masters": True},
    "fsdp": {"kind": "fsdp", "sharded": True},
    "fsdp_full": {"kind": "fsdp", "sharded": False},
    "fsdp2": {"kind": "parallel", "sharded": True},
}
FENCES = {  # ZeRO-3 writes through the partitions themselves, which pass the fence without its writers too
    "zero2": "sharded.deepspeed.internals.writers",
    "fsdp2": "checkpointer.saving.fence.Guard.fence",
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("simulated"), {}
    for name, strategy in STRATEGIES.items():
        cases[f"{name}/stock"] = strategy
        for order in ORDERS:
            cases[f"{name}/{order}"] = strategy | {"plugin": {}, "device": order}
        if "stage" in strategy:
            cases[f"{name}/paced"] = cases[f"{name}/late"] | {"batch": BATCH}
    # Without a move to the CPU, FSDP gives both of Adam's moments the same buffer.
    cases["fsdp_full/stock"] = STRATEGIES["fsdp_full"] | {"device": "late"}
    cases["fsdp/no_room"] = cases["fsdp/late"] | {"plugin": {"device_clone": False}}
    for name, fence in FENCES.items():
        # In small batches, or DeepSpeed's synchronisation at the start of a step would complete the copy.
        changes = {"plugin": {"on_error": "warn"}, "without": fence, "batch": BATCH}
        cases[f"{name}/unfenced"] = cases[f"{name}/late"] | changes
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield folder, run("sharded.py", 2, cases={name: case | {"dirpath": name} for name, case in cases.items()})


def tensors(value):
    if isinstance(value, dict):
        return [tensor for key in sorted(value, key=str) if key != "callbacks" for tensor in tensors(value[key])]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def contents(path):
    if (path / ".metadata").exists():
        dcp_to_torch_save(path, "whole.pt")
        path = Path("whole.pt")
    return [tensors(torch.load(file, weights_only=False)) for file in sorted(path.rglob("*.pt")) or [path]]


def assert_as_stock(folder, name, run):
    for step in (2, 4, 6):
        assert_same(*(contents(folder / name / each / f"step={step}.ckpt") for each in (run, "stock")))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("name", STRATEGIES)
def test_every_checkpoint_equals_stocks(trained, name, order):
    assert_as_stock(trained[0], name, order)


@pytest.mark.parametrize("name", FENCES)
def test_each_formats_fence_is_missed_when_it_is_taken_away(trained, name):
    with pytest.raises((AssertionError, FileNotFoundError, IsADirectoryError)):  # wrong bytes, or a failed save
        assert_as_stock(trained[0], name, "unfenced")


@pytest.mark.parametrize("name", ["zero2", "zero3"])
def test_deepspeeds_synchronisations_wait_for_little_of_the_snapshot(trained, name):
    (said,) = trained[1].said(f"{name}/paced")
    assert 0 < max(said["drained"]) <= 4 * BATCH
    assert_as_stock(trained[0], name, "paced")


@pytest.mark.parametrize("name", ["zero2", "zero3", "fsdp", "fsdp2"])
def test_no_rank_moves_state_to_the_cpu_with_a_blocking_copy(trained, name):
    moved = [trained[1].said(f"{name}/late", rank)[0]["offloaded"] for rank in (0, 1)]
    assert max(moved) < 10_000  # the pickles of collectives; a rank's state is thirty times that


@pytest.mark.parametrize("case", ["fsdp/no_room", "fsdp_full/late"])
def test_where_fsdp_must_offload_the_arena_is_not_pinned_for_it(trained, case):
    (said,) = trained[1].said(case)
    assert said["offloaded"] > 100_000 and said["registered"] == 0
    assert_as_stock(trained[0], *case.split("/"))


@pytest.mark.parametrize("strategy", ["lightning", "deepspeed"])
def test_a_job_that_saves_to_s3_is_killed_and_resumes_bit_for_bit(s3, strategy, warm_python):
    assert "resumed at step 8" in job.check(strategy, f"{s3.url}/run", s3.env)

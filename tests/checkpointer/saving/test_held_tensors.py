"""The guard on the tensors of real FSDP2 and ZeRO optimizers. test_fence.py has whole jobs with plain ones."""

import os
from importlib.metadata import version

import pytest
import torch
import torch.distributed as dist

from harness import cpu_deepspeed, forks
from lightning_async_ckpt.checkpointer.saving.fence import Guard

pytestmark = pytest.mark.slow


def is_fenced(optimizer, action):
    fences = []
    guard = Guard(lambda: fences.append(1))
    guard.watch([optimizer])
    assert guard.can_guard(optimizer), "its copy would not be deferred"
    guard.arm([optimizer])
    action()
    result = bool(fences)
    guard.close()
    return result


def with_distributed_tensors():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard, distribute_tensor

    dist.init_process_group("gloo")
    weight = torch.nn.Parameter(distribute_tensor(torch.ones(8, 8), init_device_mesh("cpu", (1,)), [Shard(0)]))
    optimizer = torch.optim.AdamW([weight])
    weight.sum().backward()
    optimizer.step()
    moment = optimizer.state[weight]["exp_avg"]
    with torch.no_grad():
        local = moment.to_local()
    assert is_fenced(optimizer, lambda: moment.data.zero_()) and is_fenced(optimizer, lambda: local.data.fill_(2))
    assert not is_fenced(optimizer, lambda: (moment.shape, weight.sum().backward()))
    assert type(moment) is DTensor and moment.full_tensor().eq(2).all()
    alias, guard = moment.data, Guard(lambda: None)
    guard.watch([optimizer])
    assert not guard.can_guard(optimizer), alias


def with_zero():
    import deepspeed

    cpu_deepspeed.prepare()
    for stage, offload in ((2, "none"), (2, "cpu"), (3, "none")):
        model = torch.nn.Linear(8, 8)
        zero = {"stage": stage, "reduce_bucket_size": 1e5, "offload_optimizer": {"device": offload}}
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, "zero_force_ds_cpu_optimizer": False}
        engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
        check_engine(engine)


def check_engine(engine):
    def forward_and_backward():
        engine.backward(engine(torch.ones(1, 8)).sum())

    forward_and_backward()
    engine.step()
    optimizer = engine.optimizer.optimizer
    ((partition, state),) = optimizer.state.items()
    assert is_fenced(optimizer, lambda: partition.data.mul_(0.5))
    assert is_fenced(optimizer, lambda: state["exp_avg"].data.zero_())
    if engine.zero_optimization_stage() == 3 or not version("deepspeed").startswith("0.18."):
        assert not is_fenced(optimizer, forward_and_backward)  # ZeRO-2 of 0.18 reads the optimizer's state there


@pytest.mark.parametrize("program", [with_distributed_tensors, with_zero])
def test_a_write_through_data_passes_the_fence_and_training_does_not(tmp_path, program):
    with forks.ranks(1, tmp_path, dict(os.environ), program) as job:
        assert job.wait() == [0], job.output()[-4000:]

import os
import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist

from harness import forks
from lightning_async_ckpt import Saver
from lightning_async_ckpt._util.patching import wrap
from lightning_async_ckpt._util.torch_internals import rendezvous_store
from lightning_async_ckpt.checkpointer.saving.folders import check_folder
from lightning_async_ckpt.checkpointer.saving.run import TrainingRun
from lightning_async_ckpt.checkpointer.saving.state import TrainingState
from lightning_async_ckpt.distributed import ranks
from lightning_async_ckpt.distributed.ranks import Ranks
from tests.support import run


@pytest.mark.slow
def test_a_slow_save_or_load_outlasts_no_collective():
    assert run("slow_rank.py", 2).said("done", 1) == ["fabric", "load", "attach", "trainer"]


def as_under_nccl():
    def from_the_main_thread(original, *arguments):
        threads.add(threading.current_thread())
        return original(*arguments)

    dist.init_process_group("gloo")
    threads, ranks._BEAT_SECONDS, job = set(), 0.1, Ranks.current()
    dist.get_backend_config = lambda: "cuda:nccl"
    ranks.collective_device = lambda: "cpu"
    wrap(dist, "all_reduce", from_the_main_thread)
    job.barrier()
    keys = job.gather(rendezvous_store().num_keys())[0]
    rendezvous_store().set_timeout(timedelta(seconds=2))
    getattr(dist, "set_timeout", dist.distributed_c10d._set_pg_timeout)(timedelta(seconds=2))
    assert job.from_first(lambda: time.sleep(5) or "slow") == "slow"
    assert threads == {threading.current_thread()}
    assert job.gather(rendezvous_store().num_keys())[0] <= keys + 1  # that of the signs of life
    if job.rank == 0:  # and rank 1 is gone
        with pytest.raises(RuntimeError):
            job.barrier()


@pytest.mark.slow
def test_without_gloo_a_slow_rank_is_awaited_with_no_collective_from_a_thread(tmp_path):
    with forks.ranks(2, tmp_path, dict(os.environ), as_under_nccl) as job:
        assert job.wait() == [0, 0], job.output()


@pytest.mark.parametrize(("is_sharded", "sharers"), [(True, 4), (False, 1)])
def test_only_the_ranks_that_save_share_the_nodes_memory(is_sharded, sharers):
    state = TrainingState(list, list, None)
    state.is_sharded = is_sharded
    with mock.patch.object(Ranks, "gather", lambda ranks, value: [value] * 4):
        assert TrainingRun(Saver(), Ranks(0, 4), state).saver.operations.sharers == sharers


def test_only_rank_0_probes_the_store(s3):
    first = s3.saver()
    first.check(s3.url)
    s3.proxy.requests.clear()
    second = mock.Mock(
        rank=1, count=2, from_first=lambda probe: first.features[s3.url], together=lambda action: action()
    )
    check_folder(saver := s3.saver(), second, s3.url, on_all=True)
    assert [request.operation for request in s3.proxy.requests] == [
        "Put",
        "Delete",
    ] and saver.features == first.features

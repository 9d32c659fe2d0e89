from unittest import mock

import pytest

from lightning_async_ckpt import Saver
from lightning_async_ckpt.training.folders import check_folder
from lightning_async_ckpt.training.ranks import Ranks
from lightning_async_ckpt.training.run import TrainingRun
from lightning_async_ckpt.training.state import TrainingState
from tests.support import run


@pytest.mark.slow
@pytest.mark.xdist_group("deepspeed")
def test_a_slow_save_or_load_outlasts_no_collective():
    assert run("slow_rank.py", 2).said("done", 1) == ["fabric", "load", "attach", "trainer"]


@pytest.mark.parametrize(("is_sharded", "sharers"), [(True, 4), (False, 1)])
def test_only_the_ranks_that_save_share_the_nodes_memory(is_sharded, sharers):
    state = TrainingState(list, list, None)
    state.is_sharded = is_sharded
    with mock.patch.object(Ranks, "gather", lambda ranks, value: [value] * 4):
        assert TrainingRun(Saver(), Ranks(0, 4), state).saver.sharers == sharers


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

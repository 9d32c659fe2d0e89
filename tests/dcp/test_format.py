import dataclasses
import pickle

import pytest
import torch
from torch.distributed.checkpoint import metadata

from lightning_async_ckpt import CheckpointError, Saver, Settings, new_run_id
from lightning_async_ckpt.core.options import SaveOptions
from lightning_async_ckpt.dcp.format import DcpFormat, check_metadata_format, unsharded_keys
from lightning_async_ckpt.dcp.reader import StoreReader
from lightning_async_ckpt.format.catalog import examine
from lightning_async_ckpt.training.ranks import Ranks
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore")


def test_a_torch_that_reorders_its_metadata_gets_an_error(monkeypatch):
    check_metadata_format.__wrapped__()
    swapped = dataclasses.make_dataclass("ChunkStorageMetadata", ["sizes", "offsets"])
    monkeypatch.setattr(metadata, "ChunkStorageMetadata", swapped)
    with pytest.raises(CheckpointError, match="has changed the metadata"):
        check_metadata_format.__wrapped__()


def save(url, states, **settings):
    savers, run_id = [Saver(Settings.read(**settings)) for _ in states], new_run_id()
    for rank, (saver, state) in enumerate(zip(savers, states, strict=True)):
        saver.join_run(run_id)
        files = DcpFormat(list, list, None, True).collect(Ranks(rank, 2), state, {}, unsharded_keys(states[0]))
        saver.submit(files, url, SaveOptions(step=1))
    for saver in savers:
        saver.finish()
    return savers[0]


def test_a_plain_tensor_that_only_one_rank_has_is_saved_and_a_common_one_once(tmp_path):
    common, own = torch.rand(100_000), torch.rand(3)
    save(tmp_path / "x", [{"common": common}, {"common": common, "own": own}])
    loaded = {"common": torch.zeros(100_000), "own": torch.zeros(3)}
    torch.distributed.checkpoint.load(loaded, checkpoint_id=tmp_path / "x")
    assert_same(loaded, {"common": common, "own": own})
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.distcp")) < 1.1 * common.nbytes
    assert len(pickle.loads((tmp_path / "x/.metadata").read_bytes()).storage_data) == 2


@pytest.mark.slow
def test_shards_are_read_from_the_local_tier(s3):
    state, url = {"weights": torch.rand(100_000)}, f"{s3.url}/x"
    sources = save(url, [state, state], storage_options=s3.options, spill_dir="tier").sources(url)
    loaded = {"weights": torch.zeros(100_000)}
    s3.proxy.requests.clear()
    reader = StoreReader(Ranks(), sources, examine(sources.store, url))
    torch.distributed.checkpoint.load(loaded, storage_reader=reader)
    assert_same(loaded, state)
    assert not [request for request in s3.proxy.requests if request.operation == "Get" and ".distcp" in request.key]

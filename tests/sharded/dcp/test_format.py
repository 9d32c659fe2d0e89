import dataclasses
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint import metadata

from lightning_async_ckpt import CheckpointError, Saver, Settings, new_run_id
from lightning_async_ckpt.commit import retention
from lightning_async_ckpt.core.options import SaveOptions
from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.errors import StoreError
from lightning_async_ckpt.format.catalog import examine
from lightning_async_ckpt.sharded.dcp.format import DcpFormat, check_metadata_format, unsharded_keys
from lightning_async_ckpt.sharded.dcp.reader import StoreReader
from lightning_async_ckpt.storage.local import LocalStore
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore")


def test_a_torch_that_reorders_its_metadata_gets_an_error(monkeypatch):
    check_metadata_format.__wrapped__()
    swapped = dataclasses.make_dataclass("ChunkStorageMetadata", ["sizes", "offsets"])
    monkeypatch.setattr(metadata, "ChunkStorageMetadata", swapped)
    with pytest.raises(CheckpointError, match="has changed the metadata"):
        check_metadata_format.__wrapped__()


def save(url, states, extras=None, **settings):
    savers, run_id = [Saver(Settings.read(**settings)) for _ in states], new_run_id()
    for rank, (saver, state) in enumerate(zip(savers, states, strict=True)):
        saver.join_run(run_id)
        files = DcpFormat(list, list, None, True).collect(
            Ranks(rank, 2), state, extras or {}, unsharded_keys(states[0])
        )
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


def steps_in(folder):
    """Of the shards and of `meta.pt`, read as Lightning does."""
    state = {"step": torch.zeros(1)}
    torch.distributed.checkpoint.load(state, checkpoint_id=folder)
    return int(state["step"]), torch.load(Path(folder, "meta.pt"))["step"]


@pytest.mark.slow
@pytest.mark.parametrize("writer", ["ours", "stock"])
def test_no_moment_of_an_overwrite_mixes_two_saves(tmp_path, writer):
    old, new, moments = tmp_path / "old", tmp_path / "new", []
    saver = save(new, [{"step": torch.tensor([2.0])}] * 2, {"step": 2})
    if writer == "ours":
        save(old, [{"step": torch.ones(1)}] * 2, {"step": 1})
    else:
        torch.distributed.checkpoint.save({"step": torch.ones(1)}, checkpoint_id=old)
        torch.save({"step": 1}, old / "meta.pt")

    class Watched(LocalStore):
        refuses_pointer = True

        def put(self, url, *arguments, **keywords):
            moments.append(shutil.copytree(old, tmp_path / f"before{len(moments)}"))
            if url.endswith(".metadata") and Watched.refuses_pointer:
                raise StoreError("access denied")
            super().put(url, *arguments, **keywords)
            moments.append(shutil.copytree(old, tmp_path / f"after{len(moments)}"))

    with pytest.raises(StoreError, match="access denied"):
        retention.copy(Watched(), str(new), str(old))
    assert steps_in(old) == (1, 1)
    Watched.refuses_pointer = False
    retention.copy(Watched(), str(new), str(old))
    assert steps_in(old) == (2, 2) and {path.name for path in old.iterdir() if path.is_file()} == {
        ".metadata",
        "meta.pt",
    }

    found_by_us = set()
    for moment in moments:
        assert not (moment / "meta.pt").exists() or steps_in(moment) in [(1, 1), (2, 2)]
        with DcpFormat(list, list, None, True).restoring(saver, Ranks(), str(moment)) as stand_in:
            found_by_us.add(steps_in(stand_in))
    assert found_by_us == {(1, 1), (2, 2)}

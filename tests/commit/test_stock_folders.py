"""A folder of stock files as a checkpoint, through real uploaders."""

import json
import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from harness.proxy import Reply
from lightning_async_ckpt import Capture, CheckpointError, CorruptCheckpointError
from lightning_async_ckpt.cli.main import main
from lightning_async_ckpt.commit import garbage
from lightning_async_ckpt.core.options import SaveOptions
from lightning_async_ckpt.format import catalog
from lightning_async_ckpt.format.manifest import MANIFEST
from lightning_async_ckpt.restore.files import download_folder
from lightning_async_ckpt.restore.sources import Sources
from lightning_async_ckpt.sharded.dcp.format import plan
from lightning_async_ckpt.snapshot.capture import RankFiles
from lightning_async_ckpt.storage.local import LocalStore
from lightning_async_ckpt.tiers.survey import Held, group
from lightning_async_ckpt.tiers.view import TierView
from tests.support import Ranks, eventually

stock = pytest.importorskip("safetensors.torch")
OURS = {MANIFEST, "async_ckpt_committed"}
DENIED = Reply(403, "AccessDenied")


def names(step):
    return {"model.safetensors", "empty.txt", "latest", "state.json", *(f"step{step}/rank{r}.pt" for r in (0, 1))}


def save(ranks, url, step, only=(0, 1), **options):
    tickets = []
    for rank in only:
        files, last = {f"step{step}/rank{rank}.pt": [Capture.of({"step": step})]}, None
        if rank == 0:
            files["model.safetensors"] = [Capture.safetensors({"w": torch.full((100,), step)})]
            files["empty.txt"] = [Capture.bytes(b"")]
            last = {"latest": f"step{step}".encode(), "state.json": json.dumps(step).encode()}
        folder = RankFiles.folder(files, rank, 2, last)
        tickets.append(ranks.savers[rank].submit(folder, url, SaveOptions(step, **options)))
    return tickets


def commit(ranks, url, step, **options):
    for ticket in save(ranks, url, step, **options):
        ticket.wait(60)


def fail(ranks, url, step, match="denied"):
    for ticket in save(ranks, url, step):
        with pytest.raises(CheckpointError, match=match):
            ticket.wait(60)


def files_in(folder):
    return {str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file()}


def step_in(folder):
    """As stock code reads it."""
    step = json.loads((folder / "state.json").read_text())
    assert stock.load_file(folder / "model.safetensors")["w"].unique().tolist() == [step]
    assert all(torch.load(folder / f"step{step}/rank{rank}.pt") == {"step": step} for rank in (0, 1))
    return step


def downloaded(sources, url, folder):
    download_folder(sources, url, str(folder))
    return step_in(folder)


def collect(store, url):
    garbage.delete(store, garbage.find(store, url, 0, time.time() + 86400))


@pytest.fixture(scope="module")
def local():
    with Ranks(2) as ranks:
        yield ranks


def test_the_files_lie_under_their_own_names_also_after_an_overwrite_and_go_together(local, tmp_path):
    folder = tmp_path / "run/checkpoint-1"
    for step in (1, 2):
        commit(local, folder, step)
        assert step_in(folder) == step and files_in(folder) == names(step) | OURS
        assert {path.name for path in folder.iterdir() if path.is_dir()} == {f"step{step}"}
    [found] = catalog.find_all(LocalStore(), str(tmp_path))
    assert (found.kind, found.state, found.stamp.step, found.folder) == ("folder", "committed", 2, str(folder))
    assert catalog.find_deepspeed(LocalStore(), str(folder), None).folder == str(folder / "step2")
    assert not garbage.find(LocalStore(), str(tmp_path), 0, time.time() + 86400)
    local.savers[0].remove(folder).wait(60)
    assert not folder.exists()


def test_a_first_save_sends_each_file_once_and_the_last_ones_after_the_manifest(s3):
    with Ranks(2, s3.options) as ranks:
        commit(ranks, f"{s3.url}/continuous-1.ckpt", 1)
        puts = [r.key.split(".ckpt/")[-1] for r in s3.proxy.requests if r.operation == "Put" and ".async" not in r.key]
        assert sorted(puts) == sorted(names(1) | OURS)
        assert puts[-4:] == [MANIFEST, "latest", "state.json", "async_ckpt_committed"]
        store = ranks.savers[0].store(s3.url)
        assert [e.url for e in catalog.newest_first(store, s3.url, ".ckpt")] == [f"{s3.url}/continuous-1.ckpt"]
        ranks.savers[0].link(f"{s3.url}/continuous-1.ckpt", f"{s3.url}/last").wait(60)
    assert {key.split("last/")[1] for key in s3.keys() if "last/" in key} == names(1) | OURS


@pytest.mark.parametrize("refused", ["rank1.pt", MANIFEST, "state.json"])
def test_a_half_written_folder_is_no_checkpoint_and_gc_clears_it(s3, tmp_path, refused):
    url = f"{s3.url}/x"
    s3.proxy.spoil(lambda r: r.operation == "Put" and r.key.endswith(refused), DENIED)
    with Ranks(2, s3.options) as ranks:
        fail(ranks, url, 1)
        sources = ranks.savers[0].sources(url)
    assert catalog.examine(sources.store, url).state == "uncommitted"
    assert not any(key.endswith("state.json") for key in s3.keys())
    with pytest.raises(CorruptCheckpointError, match="never committed"):
        downloaded(sources, url, tmp_path)
    collect(sources.store, s3.url)
    assert s3.keys() == []


@pytest.mark.parametrize(
    ("refused", "survivor"), [("2/step2/rank1.pt", 1), ("2/state.json", 1), ("x/step2/rank1.pt", 2), ("x/latest", 2)]
)
def test_a_failed_overwrite_leaves_one_whole_save(s3, tmp_path, refused, survivor):
    url = f"{s3.url}/x"
    with Ranks(2, s3.options) as ranks:
        commit(ranks, url, 1)
        s3.proxy.spoil(lambda r: r.operation in ("Put", "Create") and r.key.endswith(refused), DENIED)
        fail(ranks, url, 2)
        s3.proxy.rule, sources = lambda request: None, ranks.savers[0].sources(url)
        collect(sources.store, s3.url)
        assert downloaded(sources, url, tmp_path / "ours") == survivor
        if survivor == 1:
            assert {key.split("x/", 1)[1] for key in s3.keys()} == names(1) | OURS
        else:  # stock code stops, where it would mix the two
            assert not any(key.endswith("x/state.json") for key in s3.keys())
        commit(ranks, url, 3)
        assert downloaded(sources, url, tmp_path / "ours") == 3
    assert not any("files-" in key for key in s3.keys()) and s3.read("x/state.json") == b"3"


def test_a_stalled_job_does_not_write_over_the_save_that_has_replaced_its_own(local, tmp_path):
    folder = tmp_path / "x"
    with Ranks(2) as stalled:
        [waiting] = save(stalled, folder, 1, only=[1])
        eventually(lambda: list(folder.rglob("receipt-1")))
        commit(local, folder, 2)
        for ticket in (*save(stalled, folder, 1, only=[0]), waiting):
            with pytest.raises(CheckpointError, match=r"taken .* over"):
                ticket.wait(60)
    assert step_in(folder) == 2 and main(["verify", str(folder)]) == 0


def test_a_flipped_bit_in_safetensors_is_found_by_verify_and_by_a_load(local, tmp_path):
    commit(local, folder := tmp_path / "x", 1)
    assert main(["verify", str(folder)]) == 0
    data = bytearray((folder / "model.safetensors").read_bytes())
    data[-1] ^= 1
    (folder / "model.safetensors").write_bytes(data)
    assert main(["verify", str(folder)]) != 0
    for link in (False, True):
        with pytest.raises(CorruptCheckpointError, match=r"model\.safetensors"):
            download_folder(Sources(LocalStore()), str(folder), str(tmp_path / "out"), link=link)
        assert not files_in(tmp_path / "out") & {"model.safetensors", "state.json"}


def test_a_folder_is_read_from_the_tier_whether_or_not_the_store_has_it(s3, tmp_path):
    with Ranks(2, s3.options, spill_dir=str(tmp_path / "tier")) as ranks:
        saver = ranks.savers[0]
        commit(ranks, f"{s3.url}/x", 1)
        s3.proxy.requests.clear()
        assert downloaded(saver.sources(s3.url), f"{s3.url}/x", tmp_path / "stored") == 1
        assert not any(r.reply_size > 1 for r in s3.proxy.requests if r.key.endswith((".safetensors", ".pt")))
        commit(ranks, f"{s3.url}/y", 2, for_store=False)
        view, newest = TierView(), group(Held(entry, 0, False, False) for entry in saver.tier.entries())[-1]
        view.add(newest, lambda copies, name, url: LocalStore().open(copies[0].entry.path(name)))
        assert downloaded(Sources(view.over(saver.store(s3.url))), f"{s3.url}/y", tmp_path / "ahead") == 2


def test_a_model_saved_in_the_runs_own_folder_leaves_its_checkpoints_alone(local, tmp_path):
    commit(local, tmp_path / "checkpoint-1", 1)
    (tmp_path / "README.md").write_text("mine")
    for step in (2, 3):
        commit(local, tmp_path, step)
    collect(LocalStore(), str(tmp_path))
    assert (step_in(tmp_path), step_in(tmp_path / "checkpoint-1")) == (3, 1) and (tmp_path / "README.md").exists()
    assert [found.stamp.step for found in catalog.find_all(LocalStore(), str(tmp_path))] == [3, 1]


def test_a_stock_folder_outlives_a_failed_overwrite(s3, tmp_path):
    s3.write("x/model.safetensors", b"theirs")
    s3.proxy.spoil(lambda r: r.operation == "Put" and r.key.endswith(MANIFEST), DENIED)
    with Ranks(2, s3.options) as ranks:
        fail(ranks, f"{s3.url}/x", 1)
        sources = ranks.savers[0].sources(s3.url)
    assert download_folder(sources, f"{s3.url}/x", str(tmp_path)) == ["model.safetensors"]
    collect(sources.store, s3.url)
    assert len(s3.keys()) == 1 and s3.read("x/model.safetensors") == b"theirs"


def test_gc_spares_what_another_program_wrote_after_our_save_died(tmp_path):
    room = tmp_path / "x/.async_ckpt/0123456789ab-1"
    room.mkdir(parents=True)
    (room / "folder").write_text(".")
    (room.parent / "claim-files").write_text(room.name)
    (theirs := tmp_path / "x/model.safetensors").write_text("theirs")
    os.utime(theirs, (time.time() + 600,) * 2)
    collect(LocalStore(), str(tmp_path))
    assert files_in(tmp_path) == {"x/model.safetensors"}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_stock_dcp_reads_a_subfolder_and_a_rank_may_bring_no_files(local, tmp_path):
    files, items = plan({"model": {"w": torch.arange(5.0)}}, 0)
    first = RankFiles.folder({f"fsdp/{name}": own for name, own in files.items()}, 0, 2, dcp={"fsdp": items})
    shares = zip(local.savers, (first, RankFiles.folder({}, 1, 2)), strict=True)
    for ticket in [saver.submit(share, tmp_path / "x", SaveOptions()) for saver, share in shares]:
        ticket.wait(60)
    dcp.load(loaded := {"model": {"w": torch.zeros(5)}}, checkpoint_id=tmp_path / "x/fsdp")
    assert loaded["model"]["w"].tolist() == [0, 1, 2, 3, 4]


def test_two_ranks_cannot_give_the_same_file(local, tmp_path):
    shares = [RankFiles.folder({"a": [Capture.bytes(b"a")]}, rank, 2) for rank in (0, 1)]
    for ticket in [
        s.submit(share, tmp_path / "x", SaveOptions()) for s, share in zip(local.savers, shares, strict=True)
    ]:
        with pytest.raises(CheckpointError, match="a was given twice"):
            ticket.wait(60)


def test_gc_of_a_dead_save_in_a_runs_folder_spares_the_runs_records(tmp_path):
    room = tmp_path / "x/.async_ckpt/0123456789ab-1"
    kept = {"x/.async_ckpt.attempts/1.json", "x/.async_ckpt.run"}
    for path in (room / "folder", room.parent / "claim-files", tmp_path / "x/a.pt", *map(tmp_path.joinpath, kept)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(".")
    collect(LocalStore(), str(tmp_path))
    assert files_in(tmp_path) == kept


@pytest.mark.parametrize(
    ("overwrites", "operation", "key"),
    [(False, "Put", "x/latest"), (True, "Put", "x/latest"), (True, "Delete", "2/model.safetensors")],
)
def test_an_uploader_that_is_killed_in_the_commit_finishes_it_when_restarted(s3, tmp_path, overwrites, operation, key):
    with Ranks(2, s3.options) as ranks:
        if overwrites:
            commit(ranks, f"{s3.url}/x", 1)
        gate = s3.proxy.hold(lambda r: r.operation == operation and r.key.endswith(key), DENIED)
        tickets = save(ranks, f"{s3.url}/x", 2)
        gate.await_request(30)
        s3.proxy.rule = lambda request: None
        os.kill(ranks.savers[0].uploader_pids()[0], signal.SIGKILL)
        for ticket in tickets:
            ticket.wait(60)
        collect(ranks.savers[0].store(s3.url), s3.url)
    assert {key.split("x/", 1)[1] for key in s3.keys()} == names(2) | OURS and s3.read("x/state.json") == b"2"

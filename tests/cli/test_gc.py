import os
import signal
import time
from pathlib import Path

import pytest

from harness.proxy import Reply
from lightning_async_ckpt.commit import garbage
from tests.support import Ranks, eventually, part_of, state, stock_bytes

DAY = 86400


def collect(s3, after, age=3600):
    store = s3.saver().store(s3.url)
    found = garbage.find(store, s3.url, age, time.time() + after)
    garbage.delete(store, found)
    return found


def kill_uploaders(ranks):
    """As if the machines had lost power."""
    pids = [pid for saver in ranks.savers for pid in saver.uploader_pids()]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    for saver in ranks.savers:
        saver.close()
    for pid in pids:
        os.kill(pid, signal.SIGKILL)


@pytest.mark.slow
def test_it_removes_what_dead_saves_left_and_nothing_else(any_s3):
    s3 = any_s3
    with Ranks(2, s3.options) as ranks, Ranks(1, s3.options) as single:
        single.savers[0].save(state(1), f"{s3.url}/one.ckpt").wait()
        ranks.commit(f"{s3.url}/old", 1, tag="best")
        ranks.commit(f"{s3.url}/old", 2)
        for key in ("old/mine/model.pt", "new/other/model.pt", "x-0123456789ab-1/model.pt", "a.partial"):
            s3.write(key, stock_bytes(state(3)))
        s3.client.create_multipart_upload(Bucket=s3.name, Key="foreign.ckpt")
        before = s3.keys()
        gate = s3.proxy.hold(part_of("one.ckpt"), then=Reply(500, "InternalError"))
        single.savers[0].save(state(2, 12), f"{s3.url}/one.ckpt")
        ranks.save(f"{s3.url}/old", 3, only=[1])
        ranks.save(f"{s3.url}/new", 4, only=[1])
        gate.await_request()
        eventually(lambda: sum("receipt" in key for key in s3.keys()) == 2)
        assert not collect(s3, after=0, age=0)
        kill_uploaders(ranks), kill_uploaders(single)
        gate.open()
    assert s3.uploads() == ["one.ckpt"] and not collect(s3, after=600)
    # Rank 1 would wait half an hour for its commit.
    assert {found.reason for found in collect(s3, after=600, age=0)} == {"abandoned upload", "marker of a dead upload"}
    assert collect(s3, after=DAY) and s3.keys() == before and not s3.uploads()
    assert s3.client.list_multipart_uploads(Bucket=s3.name, Prefix="foreign.ckpt")["Uploads"]


@pytest.mark.slow
def test_it_removes_a_replaced_folder_that_could_not_be_deleted(s3):
    with Ranks(1, s3.options) as ranks:
        ranks.commit(f"{s3.url}/x", 1)
        s3.proxy.spoil(lambda r: r.operation == "Delete" and "x/checkpoint/" in r.key, Reply(403, "AccessDenied"))
        ranks.commit(f"{s3.url}/x", 2)
    s3.proxy.spoil(lambda request: False, None)
    assert {found.url.rpartition("/x/")[2] for found in collect(s3, DAY)} == {
        "checkpoint/rank0.pt",
        "checkpoint/async_ckpt_manifest.json",
    }
    assert s3.load(f"x/{s3.read('x/latest').decode()}/rank0.pt")["seed"] == 200


@pytest.mark.parametrize("damage", ["latest", "checkpoint/async_ckpt_manifest.json"])
def test_it_keeps_off_a_damaged_checkpoint(s3, damage):
    with Ranks(1, s3.options) as ranks:
        ranks.commit(f"{s3.url}/x", 1)
    s3.write(f"x/{damage}", b"../")
    assert not collect(s3, DAY)
    s3.delete(f"x/{damage}")
    assert not collect(s3, DAY)


def test_it_only_lists_unless_told_to_delete(command):
    old, new = Path(f".async_ckpt.{'0' * 32}.partial"), Path(f".async_ckpt.{'1' * 32}.partial")
    old.write_text("old"), new.write_text("new")
    os.utime(old, (time.time() - 7200,) * 2)
    assert command(None, "gc", ".", "--older-than", "3h")[1]["leftovers"] == []
    assert [entry["url"] for entry in command(None, "gc", ".")[1]["leftovers"]] == [
        str(old.absolute())
    ] and old.exists()
    assert command(None, "gc", ".", "--delete", "--older-than", "0")[0] == 0 and not old.exists() and new.exists()

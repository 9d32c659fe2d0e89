"""One contract, held against every kind of store."""

import uuid
import zlib
from contextlib import closing

import pytest
from fsspec.implementations.dirfs import DirFileSystem
from pyarrow.fs import LocalFileSystem, SubTreeFileSystem

from harness import store_rules
from harness.proxy import Proxy
from lightning_async_ckpt import Saver, Settings
from lightning_async_ckpt.storage.base import Part
from lightning_async_ckpt.storage.copying import discard
from tests.support import MIB, Bucket, assert_same, state

NAMES = ["a b.ckpt", "step=1+2%20#x.ckpt", "[0]*?.ckpt", "größe-模型.ckpt", "val/loss=0.1.ckpt"]


RULES = {"express": store_rules.s3_express, "vast": store_rules.without_if_match}
CLOUDS = ["gs", "az", "gs-pyarrow", "az-pyarrow"]
EMULATED = [pytest.param(kind, marks=pytest.mark.slow) for kind in CLOUDS]


@pytest.fixture(params=["minio", "seaweedfs", *RULES, *EMULATED, "local", "memory", "pyarrow", "dirfs"])
def place(request, tmp_path):
    """A saver, and a folder for it."""
    kind = request.param
    if kind in CLOUDS:
        server = request.getfixturevalue(kind[:2])
        access = {"filesystem": server.pyarrow} if "pyarrow" in kind else {"storage_options": server.options}
        with Saver(Settings.read(**access)) as saver:
            yield saver, f"{server.scheme}://{server.make_bucket()}/run"
        return
    if kind in ("minio", "seaweedfs", *RULES):
        server = request.getfixturevalue("minio" if kind in RULES else kind)
        with Proxy(server) as proxy, Bucket(server, proxy) as bucket, bucket.saver() as saver:
            proxy.rule = RULES.get(kind, proxy.rule)
            yield saver, f"{bucket.url}/run"
        return
    filesystem, folder = {
        "local": (None, tmp_path / "run"),
        "memory": (None, f"memory://{uuid.uuid4().hex}/run"),
        "pyarrow": (SubTreeFileSystem(str(tmp_path), LocalFileSystem()), "run"),
        "dirfs": (DirFileSystem(str(tmp_path), target_protocol="file"), "run"),
    }[kind]
    with Saver(Settings.read(filesystem=filesystem)) as saver:
        yield saver, saver.access.locate(folder)


def test_small_files_are_written_listed_and_deleted(place):
    saver, folder = place
    store = saver.store(folder)
    assert store.children(folder) == [] and store.get(f"{folder}/a") is None
    features = store.check(folder)
    assert store.walk(folder) == []
    store.put(f"{folder}/a", b"old")
    store.put(f"{folder}/a", b"new!")
    store.put(f"{folder}/sub/b", b"b")
    assert store.get(f"{folder}/a") == b"new!" and store.stat(f"{folder}/a").size == 4
    assert store.stat(f"{folder}/sub") is None
    assert sorted((e.url, e.is_folder) for e in store.children(folder)) == [
        (f"{folder}/a", False),
        (f"{folder}/sub", True),
    ]
    if features.exclusive_create:
        store.create(f"{folder}/a", b"loser")
        assert store.get(f"{folder}/a") == b"new!"
    store.delete([f"{folder}/a", f"{folder}/missing"])
    assert [entry.url for entry in store.walk(folder)] == [f"{folder}/sub/b"]
    with pytest.raises(FileNotFoundError):
        store.open(f"{folder}/a")


@pytest.mark.parametrize("commit", [True, False])
def test_readers_see_the_old_file_until_the_commit(place, commit):
    saver, folder = place
    store, url, data = saver.store(folder), f"{folder}/x", memoryview(b"n" * (5 * MIB) + b"end")
    store.put(url, b"old")
    upload = store.begin(url, 2, store.check(folder))
    for number, offset in ((1, 0), (2, 5 * MIB)):
        view = data[offset : offset + 5 * MIB]
        upload.write(Part(number, offset, len(view), zlib.crc32(view), [view]), lambda size: None)
    assert store.get(url) == b"old"
    if commit:
        upload.commit()
        with closing(store.open(url)) as reader:
            assert reader.read(5 * MIB - 1, 4) == b"nend"
    else:
        assert discard(store, upload)
        assert store.get(url) == b"old"
    assert [entry.url for entry in store.walk(folder)] == [url] and store.unfinished(url) == []


@pytest.mark.slow
def test_checkpoints_with_awkward_names_are_saved_linked_loaded_and_removed(place):
    saver, folder = place
    for index, name in enumerate(NAMES):
        saver.save(state(index, 11 if index in (1, 3) else 0.1), f"{folder}/{name}")
        saver.link(f"{folder}/{name}", f"{folder}/last.ckpt")
        assert_same(saver.load(f"{folder}/last.ckpt"), state(index, 11 if index in (1, 3) else 0.1))
        assert saver.load(f"{folder}/{name}/")["seed"] == index
    saver.remove(f"{folder}/last.ckpt")
    for index, name in enumerate(NAMES):
        saver.remove(f"{folder}/{name}")
        saver.wait()
        assert sorted(e.url for e in saver.store(folder).walk(folder)) == sorted(
            f"{folder}/{n}" for n in NAMES[index + 1 :]
        )


def test_removing_step_1_never_touches_step_10(place):
    saver, folder = place
    store = saver.store(folder)
    kept = [f"{folder}/step=1.ckpt.bak", f"{folder}/step=10.ckpt/latest", f"{folder}/step=1.ckpt2/latest"]
    for url in [*kept, f"{folder}/step=1.ckpt/latest", *(f"{folder}/step=1.ckpt/checkpoint/{n}.pt" for n in range(12))]:
        store.put(url, b"x")
    saver.remove(f"{folder}/step=1.ckpt").wait()
    assert sorted(entry.url for entry in store.walk(folder)) == sorted(kept)

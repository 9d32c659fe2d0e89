"""URLs as people type them."""

import os
from pathlib import Path

import pyarrow.fs
import pytest

from lightning_async_ckpt import CheckpointError, Saver, Settings
from lightning_async_ckpt.storage.access import Access

UNCLEAN = [
    '"s3://b/x"',
    "'s3://b/x'",
    " s3://b/x",
    "s3://b/x\n",
    '"s3://b/x/" \r\n',
    "S3://b/x",
    "s3a://b//./x",
    "s3:/b/x",
]
MANGLED = ["s3//b/x", "s3:b/x", "=s3://b/x", '"s3://b/x', "url=s3://b/x", "s3 ://b/x", "./s3:/b/x", "gs:b/x"]


@pytest.mark.parametrize("typed", [*UNCLEAN, Path("s3://b/x")], ids=repr)
def test_an_unclean_url_is_the_clean_one(monkeypatch, typed):
    assert Saver().access.locate(typed) == "s3://b/x"
    for name in ("LIGHTNING_ASYNC_CKPT", "LIGHTNING_ASYNC_CKPT_URL"):
        monkeypatch.setenv(name, str(typed))
        assert (saver := Saver()).access.locate(saver.settings.url) == "s3://b/x"


@pytest.mark.parametrize("typed", MANGLED, ids=repr)
def test_a_mangled_url_is_never_a_local_folder(monkeypatch, typed):
    with pytest.raises(CheckpointError, match="mistyped URL"), Saver() as saver:
        saver.save({}, typed)
    monkeypatch.setenv("LIGHTNING_ASYNC_CKPT", typed)
    with pytest.raises(CheckpointError, match="mistyped URL|a URL such as"):
        Saver()
    assert os.listdir() == []


@pytest.mark.parametrize("path", ["s3/b/x", "runs/10:30/x", " spaced ", "az/it's"])
def test_an_odd_path_stays_a_path(path):
    assert Saver(Settings.read()).access.locate(path) == os.path.abspath(path)


def test_a_path_in_the_bucket_of_a_rays_run_lies_in_its_storage():
    filesystem = pyarrow.fs.S3FileSystem(anonymous=True, region="us-east-1", endpoint_override="http://127.0.0.1:1")
    storage, access = Access(filesystem=filesystem), Access()
    access.mount(storage.on_filesystem("bucket/run"), storage)
    assert [access.locate(path) for path in ("bucket/run/x.ckpt", "own/x.ckpt")] == [
        "s3://bucket/run/x.ckpt",
        os.path.abspath("own/x.ckpt"),
    ]

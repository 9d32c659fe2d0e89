"""No option of the user's filesystem is dropped in silence."""

import json

import botocore
import pyarrow.fs
import pytest
from fsspec.implementations.arrow import ArrowFSWrapper
from packaging.version import Version

from harness.servers import KEY, SECRET
from lightning_async_ckpt import CheckpointError, Saver, Settings
from lightning_async_ckpt.storage.filesystems import say_unused
from tests.support import assert_same, part_of, state


def arrow(s3, **options):
    keys = {} if "role_arn" in options else {"access_key": KEY, "secret_key": SECRET}
    options = {"endpoint_override": s3.options["endpoint_url"], "region": "us-east-1"} | keys | options
    return pyarrow.fs.S3FileSystem(**options)


def make_public(s3):
    resources = [f"arn:aws:s3:::{s3.name}", f"arn:aws:s3:::{s3.name}/*"]
    statement = {"Effect": "Allow", "Principal": "*", "Action": "s3:*", "Resource": resources}
    s3.client.put_bucket_policy(Bucket=s3.name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [statement]}))


def save_and_load(place, **settings):
    with Saver(Settings.read(**settings)) as saver:
        saver.save(state(1, 11), place)
        assert_same(saver.load(place), state(1, 11))
        assert saver.access.spec(saver.access.locate(place)).kind == "s3"


@pytest.mark.slow
def test_wrappers_around_pyarrow_take_the_s3_path(s3):
    inner = pyarrow.fs.SubTreeFileSystem(f"{s3.name}/a", arrow(s3))
    save_and_load(f"{s3.name}/wrapped.ckpt", filesystem=ArrowFSWrapper(arrow(s3)))
    save_and_load("x.ckpt", filesystem=ArrowFSWrapper(pyarrow.fs.SubTreeFileSystem("b", inner)))
    save_and_load("subtree://y.ckpt", filesystem=inner)
    assert s3.keys() == ["a/b/x.ckpt", "a/y.ckpt", "wrapped.ckpt"]


@pytest.mark.skipif(
    Version(pyarrow.__version__) < Version("27"), reason="this pyarrow would ask Amazon's STS, not AWS_ENDPOINT_URL"
)
def test_pyarrows_role_is_assumed(s3, monkeypatch):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    save_and_load(f"{s3.name}/x.ckpt", filesystem=arrow(s3, role_arn="arn:aws:iam::0:role/training"))
    assert all("x-amz-security-token" in request.headers for request in s3.proxy.requests if request.key)


def test_pyarrows_proxy_and_metadata_are_used(s3, caplog):
    metadata = {"Content-Type": "model/torch", "Colour": "blue"}
    proxied = {"endpoint_override": "http://127.0.0.1:1", "proxy_options": s3.options["endpoint_url"]}
    save_and_load(f"{s3.name}/x.ckpt", filesystem=arrow(s3, default_metadata=metadata, **proxied))
    assert s3.client.head_object(Bucket=s3.name, Key="x.ckpt")["ContentType"] == "model/torch"
    assert "no effect on checkpoints: default_metadata['Colour']" in caplog.text


def test_options_without_an_effect_are_named_once(s3, caplog):
    say_unused.cache_clear()
    config = {"retries": {"max_attempts": 9}, "connector_args": {}, "user_agent_extra": "team/7"}
    options = {"config_kwargs": config, "s3_additional_kwargs": {"StorageKlass": "x"}}
    save_and_load(f"{s3.url}/x.ckpt", storage_options=s3.options | options)
    assert caplog.text.count("StorageKlass, connector_args, retries (set retry_timeout).") == 1
    assert all("team/7" in request.headers["user-agent"] for request in s3.proxy.requests)


def test_unsigned_requests_reach_a_public_bucket(s3):
    make_public(s3)
    options = {"endpoint_url": s3.options["endpoint_url"], "config_kwargs": {"signature_version": botocore.UNSIGNED}}
    save_and_load(f"{s3.url}/x.ckpt", storage_options=options)
    assert not any("authorization" in request.headers for request in s3.proxy.requests)


def test_an_access_point_is_a_bucket(s3):
    # MinIO has none, and takes the key's first name for the bucket. Only the proxy is ever connected to.
    options = s3.options | {"endpoint_url": "http://localhost:1", "client_kwargs": {"region_name": "us-east-1"}}
    options["config_kwargs"] = {"proxies": {"http": s3.options["endpoint_url"]}}
    save_and_load(f"s3://arn:aws:s3:us-east-1:123456789012:accesspoint/team/{s3.name}/x.ckpt", storage_options=options)
    assert {request.headers["host"] for request in s3.proxy.requests} == {"team-123456789012.localhost:1"}
    assert s3.keys() == ["x.ckpt"]


def test_version_aware_reads_the_version_in_the_url(s3):
    s3.client.put_bucket_versioning(Bucket=s3.name, VersioningConfiguration={"Status": "Enabled"})
    with Saver(Settings.read(storage_options=s3.options | {"version_aware": True})) as saver:
        saver.save(state(1), f"{s3.url}/x.ckpt").wait()
        first = f"{s3.url}/x.ckpt?versionId={s3.client.head_object(Bucket=s3.name, Key='x.ckpt')['VersionId']}"
        saver.save(state(2), f"{s3.url}/x.ckpt").wait()
        assert [saver.load(url)["seed"] for url in (first, f"{s3.url}/x.ckpt")] == [1, 2]
        with pytest.raises(CheckpointError, match="cannot be written"):
            saver.save(state(3), first)
            saver.wait()


@pytest.mark.parametrize("is_link", [False, True])
def test_a_part_that_the_server_copies_wrongly_is_sent_instead(s3, is_link):
    def copy_other_bytes(request):
        if request.operation == "UploadPartCopy":
            # The range is not signed for a client without credentials.
            request.headers["x-amz-copy-source-range"] = f"bytes=1-{5 << 20}"

    make_public(s3)
    s3.proxy.rule = copy_other_bytes
    with Saver(Settings.read(storage_options={"endpoint_url": s3.options["endpoint_url"], "anon": True})) as saver:
        saver.save(state(1, 16), f"{s3.url}/a.ckpt")
        saver.link(f"{s3.url}/a.ckpt", f"{s3.url}/b.ckpt") if is_link else saver.save(state(1, 16), f"{s3.url}/b.ckpt")
    assert any(r.operation == "UploadPartCopy" for r in s3.proxy.requests) and any(
        map(part_of("b.ckpt"), s3.proxy.requests)
    )
    assert_same(s3.load("b.ckpt"), state(1, 16))

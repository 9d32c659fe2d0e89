import json
import zlib
from pathlib import Path

import aiobotocore.session
import fsspec.config
import psutil
import pyarrow.fs
import pytest
import s3fs

from harness.proxy import CORRUPT_BODY, LOSE_REPLY, RESET, Reply
from harness.servers import KEY, SECRET
from lightning_async_ckpt import CheckpointError, Saver, Settings
from lightning_async_ckpt.storage.base import Features, Part
from lightning_async_ckpt.storage.parts import choose_part_size
from tests.support import MIB, assert_same, part_of, state


def _profile(name="default"):
    Path("credentials").write_text(f"[{name}]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}\n")
    return {"AWS_SHARED_CREDENTIALS_FILE": str(Path("credentials").absolute())}


def _process():
    Path("keys.json").write_text(json.dumps({"Version": 1, "AccessKeyId": KEY, "SecretAccessKey": SECRET}))
    Path("config").write_text(f"[default]\ncredential_process = cat {Path('keys.json').absolute()}\n")
    return {"AWS_CONFIG_FILE": str(Path("config").absolute())}


def _session():
    session = aiobotocore.session.AioSession()
    session.set_credentials(KEY, SECRET)
    return session


def _arrow(at):
    return pyarrow.fs.S3FileSystem(access_key=KEY, secret_key=SECRET, endpoint_override=at, region="us-east-1")


def _s3fs(at):
    return s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=at)


SOURCES = {
    "username": lambda at: ({"storage_options": {"username": KEY, "password": SECRET, "endpoint_url": at}}, {}),
    "client_kwargs": lambda at: (
        {
            "storage_options": {
                "client_kwargs": {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "endpoint_url": at}
            }
        },
        {},
    ),
    "variables": lambda at: ({}, {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_ENDPOINT_URL": at}),
    "profile": lambda at: ({"storage_options": {"profile": "team", "endpoint_url": at}}, _profile("team")),
    "process": lambda at: ({"storage_options": {"endpoint_url": at}}, _process()),
    "session": lambda at: ({"storage_options": {"session": _session(), "endpoint_url": at}}, {}),
    "s3fs": lambda at: ({"filesystem": _s3fs(at)}, {}),
    "pyarrow": lambda at: ({"filesystem": _arrow(at)}, {}),
    "wrapped": lambda at: ({"filesystem": pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(_s3fs(at)))}, {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("source", SOURCES)
def test_every_source_of_credentials_reaches_the_uploader(s3, monkeypatch, caplog, source):
    arguments, variables = SOURCES[source](s3.options["endpoint_url"])
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with Saver(Settings.read(**arguments)) as saver:
        assert saver.access.spec(s3.url).kind == "s3"
        saver.save(state(1), f"s3a://{s3.name}/x.ckpt").wait()
        assert SECRET not in " ".join(psutil.Process(saver.uploader_pids()[0]).cmdline())
        assert_same(saver.load(f"{s3.url}/x.ckpt"), state(1))
    assert SECRET not in caplog.text and SECRET.encode() not in s3.read("x.ckpt")


def test_fsspec_configuration_is_honoured(s3, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", s3.options)
    with Saver() as saver:
        saver.save(state(1), f"{s3.url}/x.ckpt")
    assert s3.keys() == ["x.ckpt"]


@pytest.mark.parametrize("mib", [1, 11])
def test_encryption_storage_class_and_requester_pays_are_sent(s3, mib):
    extra = {"ServerSideEncryption": "AES256", "StorageClass": "REDUCED_REDUNDANCY", "Metadata": {"team": "nlp"}}
    options = s3.options | {"s3_additional_kwargs": extra, "requester_pays": True}
    with Saver(Settings.read(storage_options=options)) as saver:
        saver.save(state(1, mib), f"{s3.url}/x.ckpt")
        assert_same(saver.load(f"{s3.url}/x.ckpt"), state(1, mib))
    head = s3.client.head_object(Bucket=s3.name, Key="x.ckpt")
    assert (head["ServerSideEncryption"], head["StorageClass"]) == ("AES256", "REDUCED_REDUNDANCY")
    assert {name.lower(): value for name, value in head["Metadata"].items()}["team"] == "nlp"
    assert all(request.headers["x-amz-request-payer"] == "requester" for request in s3.proxy.requests)


def test_parts_are_even_and_each_has_a_checksum(any_s3):
    with any_s3.saver() as saver:
        saver.save(state(1, 23, tensors=7), f"{any_s3.url}/x.ckpt")
    parts = [r for r in any_s3.proxy.requests if r.operation == "UploadPart" and r.key == "x.ckpt"]
    sizes = [r.size for r in sorted(parts, key=lambda r: int(r.query["partNumber"][0]))]
    assert sizes[:-1] == [5 * MIB] * 4 and sizes[-1] <= 5 * MIB
    assert all({"x-amz-checksum-crc32", "content-md5"} & set(r.headers) for r in parts)
    assert_same(any_s3.load("x.ckpt"), state(1, 23, tensors=7))


def test_complete_lists_the_checksum_of_every_part(s3):
    # MinIO itself refuses a Complete that omits one, given that the upload declared CRC32.
    with s3.saver() as saver:
        saver.save(state(1, 11), f"{s3.url}/x.ckpt")
    (create,) = [r for r in s3.proxy.requests if r.operation == "Create" and r.key == "x.ckpt"]
    assert create.headers["x-amz-checksum-algorithm"] == "CRC32"
    assert s3.client.head_object(Bucket=s3.name, Key="x.ckpt", ChecksumMode="ENABLED")["ChecksumCRC32"].endswith("-3")


@pytest.mark.parametrize("size", [1, 200 << 20, 1 << 30, 200 << 30, 1 << 40, 5 << 40])
def test_any_file_fits_the_limits_of_s3(size):
    part = choose_part_size(size, 16 * MIB)
    assert 5 * MIB <= part <= 5 << 30 and size <= part * 10_000


@pytest.mark.parametrize("fault", [Reply(400, "InvalidArgument"), Reply(501, "NotImplemented")], ids=str)
def test_a_store_that_rejects_checksum_headers_gets_md5(s3, fault):
    s3.proxy.spoil(lambda r: any(name.startswith("x-amz-checksum") for name in r.headers), fault)
    with s3.saver() as saver:
        saver.check(s3.url)
        saver.save(state(1, 11), f"{s3.url}/x.ckpt")
    assert all("content-md5" in r.headers for r in s3.proxy.requests if part_of("x.ckpt")(r))
    assert_same(s3.load("x.ckpt"), state(1, 11))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("operation", "fault"),
    [
        ("Create", Reply(500, "InternalError")),
        ("UploadPart", Reply(503, "SlowDown")),
        ("UploadPart", RESET),
        ("UploadPart", CORRUPT_BODY),
        ("UploadPart", LOSE_REPLY),
        ("UploadPart", Reply(404, "NoSuchUpload")),
        ("Complete", Reply(200, "InternalError")),
        ("Complete", LOSE_REPLY),
    ],
    ids=str,
)
def test_a_passing_fault_is_survived(any_s3, operation, fault):
    spoiled = any_s3.proxy.spoil(lambda r: r.operation == operation and r.key == "x.ckpt", fault, times=2)
    with any_s3.saver() as saver:
        saver.save(state(1, 11), f"{any_s3.url}/x.ckpt")
    assert spoiled and any_s3.keys() == ["x.ckpt"] and any_s3.uploads() == []
    assert_same(any_s3.load("x.ckpt"), state(1, 11))


def test_a_lost_reply_to_create_leaves_no_upload_behind(s3):
    s3.proxy.spoil(lambda r: r.operation == "Create" and r.key == "x.ckpt", LOSE_REPLY, times=1)
    with s3.saver() as saver:
        saver.save(state(1, 11), f"{s3.url}/x.ckpt")
    # The first upload's id never arrived, so its marker stays for `gc`.
    assert s3.uploads() == ["x.ckpt"] and any(key.endswith(".running") for key in s3.keys())


@pytest.mark.slow
def test_a_stalled_part_is_sent_again(s3):
    held = []
    gate = s3.proxy.hold(lambda r: part_of("x.ckpt")(r) and not held and not held.append(r), then=RESET)
    with Saver(Settings.read(storage_options=s3.options | {"config_kwargs": {"read_timeout": 3}})) as saver:
        saver.save(state(1, 11), f"{s3.url}/x.ckpt")
    assert gate.reached.is_set()
    assert_same(s3.load("x.ckpt"), state(1, 11))


def test_credentials_that_expire_are_read_again(s3, monkeypatch):
    monkeypatch.setenv(*next(iter(_profile().items())))
    renewed = Path("credentials").read_text()
    Path("credentials").write_text(renewed.replace(KEY, "expired-key"))

    def expire(request):
        if "expired-key" in request.headers["authorization"]:
            Path("credentials.new").write_text(renewed)
            Path("credentials.new").replace("credentials")
            return Reply(400, "ExpiredToken")

    s3.proxy.rule = expire
    with Saver(Settings.read(storage_options={"endpoint_url": s3.options["endpoint_url"]})) as saver:
        saver.save(state(1), f"{s3.url}/x.ckpt")
    assert "expired-key" in s3.proxy.requests[0].headers["authorization"] and s3.keys() == ["x.ckpt"]


def test_a_failed_part_is_reported_with_its_own_cause_and_the_old_file_stays(s3):
    saver = s3.saver()
    saver.save(state(1, 21), f"{s3.url}/x.ckpt").wait()
    s3.proxy.spoil(lambda r: r.query.get("partNumber") == ["3"], Reply(403, "AccessDenied"))
    with (
        pytest.raises(
            CheckpointError, match=f"{s3.url}/x.ckpt: access denied.*UploadPart.*s3:PutObject.*last committed"
        ),
        saver,
    ):
        saver.save(state(2, 21), f"{s3.url}/x.ckpt")
    assert_same(s3.load("x.ckpt"), state(1, 21))
    assert s3.keys() == ["x.ckpt"] and s3.uploads() == []


@pytest.mark.slow
def test_an_outage_ends_in_an_error_after_retry_timeout(s3):
    s3.proxy.spoil(part_of("x.ckpt"), Reply(503, "SlowDown"))
    with pytest.raises(CheckpointError, match="SlowDown.*kept failing for 1 s"), s3.saver(retry_timeout=1) as saver:
        saver.save(state(1, 11), f"{s3.url}/x.ckpt")


def test_an_unknown_storage_option_is_named(s3):
    with pytest.raises(CheckpointError, match="region, which s3fs does not take"):
        Saver(Settings.read(storage_options={"region": "x"})).check(s3.url)


def test_a_part_that_has_been_sent_whole_is_awaited_despite_a_cancellation(s3):
    """Or the abort could overtake it, and the store would keep the upload."""
    store, data, sent = s3.saver().store(s3.url), bytes(MIB), []

    def cancel_at_the_end(size):
        if sum(sent) == len(data):
            raise CheckpointError("it was cancelled.")
        sent.append(size)

    upload = store.begin(f"{s3.url}/x", 2, Features("crc32"))
    upload.write(Part(1, 0, len(data), zlib.crc32(data), [memoryview(data)]), cancel_at_the_end)
    assert s3.client.list_parts(Bucket=s3.name, Key="x", UploadId=upload.unfinished.token)["Parts"]

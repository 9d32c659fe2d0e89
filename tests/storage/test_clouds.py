"""GCS and Azure, on their emulators. tests/storage/test_contract.py holds them to what every store must do."""

import io
import itertools
import json
import os
import pickle
import signal
import threading
import zlib
from contextlib import closing

import fsspec
import pytest
import torch
from azure.storage.blob import BlobServiceClient, generate_container_sas
from lightning.pytorch.callbacks import ModelCheckpoint

from harness.emulators import ACCOUNT, KEY
from harness.proxy import CORRUPT_BODY, LOSE_REPLY, RESET, Proxy, Reply
from lightning_async_ckpt import AsyncS3CheckpointIO, CheckpointError, Saver, Settings
from lightning_async_ckpt.cli.main import main
from lightning_async_ckpt.commit import garbage
from lightning_async_ckpt.storage.base import Features, Part
from lightning_async_ckpt.storage.copying import copy_file
from tests import models
from tests.support import Ranks, assert_same, eventually, job, run, state

pytestmark = pytest.mark.slow


class Cloud:
    def __init__(self, server, proxy):
        self.server, self.proxy, self.front = server, proxy, server.through(proxy.server)
        self.url = f"{server.scheme}://{server.make_bucket()}"

    def saver(self, **settings):
        return Saver(Settings.read(storage_options=self.front.options, **settings))

    def names(self):
        return sorted(path.partition("/")[2] for path in self.server.filesystem.find(self.url))

    def load(self, name):
        return torch.load(io.BytesIO(self.server.filesystem.cat_file(f"{self.url}/{name}")), weights_only=False)


@pytest.fixture(params=["gs", "az"])
def cloud(request):
    server = request.getfixturevalue(request.param)
    with Proxy(server) as proxy:
        yield Cloud(server, proxy)


def is_part(request):
    return request.size > 100_000


def is_commit(request):
    return request.key.endswith("/compose") or request.query.get("comp") == ["blocklist"]


@pytest.mark.parametrize("mib", [1, 11])
def test_passing_faults_are_survived(cloud, mib):
    faults, lock = (
        {is_part: [Reply(503, "Busy"), RESET, CORRUPT_BODY, LOSE_REPLY], is_commit: [LOSE_REPLY]},
        threading.Lock(),
    )

    def rule(request):
        with lock:
            return next((left.pop() for matches, left in faults.items() if left and matches(request)), None)

    cloud.proxy.rule = rule
    with cloud.saver() as saver:
        saver.save(state(1, mib), f"{cloud.url}/x.ckpt")
    assert not faults[is_part] and bool(faults[is_commit]) == (mib == 1) and cloud.names() == ["x.ckpt"]
    assert_same(cloud.load("x.ckpt"), state(1, mib))


@pytest.mark.parametrize(
    ("fault", "message"), [(Reply(503, "Busy"), "kept failing for 1 s"), (Reply(403, "Denied"), "access denied.*grant")]
)
def test_a_failed_save_says_why_and_leaves_the_old_file(cloud, fault, message):
    with pytest.raises(CheckpointError, match=message), cloud.saver(retry_timeout=1) as saver:
        saver.save(state(1, 11), f"{cloud.url}/x.ckpt").wait()
        counter = itertools.count()
        cloud.proxy.spoil(lambda request: is_part(request) and next(counter) > 0, fault)
        saver.save(state(2, 11), f"{cloud.url}/x.ckpt")
    assert cloud.names() == ["x.ckpt"] and cloud.load("x.ckpt")["seed"] == 1


def test_a_state_beyond_the_budget_streams_and_loads_in_ranges(cloud):
    with cloud.saver(memory_budget="16MiB") as saver:
        saver.save(state(1, 30), f"{cloud.url}/x.ckpt").wait()
        cloud.proxy.requests.clear()
        spoiled = cloud.proxy.spoil(lambda request: request.operation == "Get", RESET, times=3)
        assert_same(saver.load(f"{cloud.url}/x.ckpt"), state(1, 30))
    assert spoiled and len(cloud.proxy.requests) > 20 and cloud.proxy.bytes_read() < 32 << 20


def test_more_parts_than_one_request_can_join(cloud):
    store, url = cloud.saver().store(cloud.url), f"{cloud.url}/x"
    upload = store.begin(url, 70, Features("md5"))
    for index in reversed(range(70)):
        upload.write(
            Part(index + 1, index, 1, zlib.crc32(data := bytes([index])), [memoryview(data)]), lambda size: None
        )
    upload.commit()
    assert store.get(url) == bytes(range(70)) and cloud.names() == ["x"]


def test_a_reader_notices_that_its_file_was_replaced(cloud):
    store, url = cloud.saver().store(cloud.url), f"{cloud.url}/x"
    store.put(url, b"the first")
    with closing(store.open(url)) as reader, pytest.raises(CheckpointError, match="replaced"):
        store.put(url, b"second")
        reader.read(0, reader.size)


def test_sharded_saves_commit_and_the_commands_work(cloud, monkeypatch, capsys):
    with Ranks(2, cloud.front.options) as ranks:
        for seed in (1, 2):
            ranks.commit(f"{cloud.url}/run/x.ckpt", seed, mib=6)
        store = ranks.savers[0].store(cloud.url)
    for name, value in cloud.front.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("fsspec.config.conf", {"gs": {"token": "anon"}})
    assert [main([command, f"{cloud.url}/run", "--json"]) for command in ("verify", "ls")] == [0, 0]
    assert [entry["step"] for entry in json.loads("[" + capsys.readouterr().out.rpartition("[")[2])] == [2]
    shards = [name for name in cloud.names() if name.endswith(".pt")]
    assert [cloud.load(name)["seed"] for name in shards] == [200, 201]
    store.put(litter := f"{cloud.url}/run/.async_ckpt.dead.1.partial", b"part")
    assert [found.url for found in garbage.find(store, cloud.url, 60, store.stat(litter).modified + 61)] == [litter]
    store.put(f"{cloud.url}/{shards[0]}", bytes(store.stat(f"{cloud.url}/{shards[0]}").size))
    assert main(["verify", f"{cloud.url}/run"]) == 1 and main(["ls", f"{cloud.url}/nothing"]) == 2


def with_sas(cloud):
    """A container's. Azurite cannot copy a block with an account's."""
    rights = {"account_key": KEY, "permission": "rwdl", "expiry": "2100-01-01T00:00:00Z"}
    signature = generate_container_sas(ACCOUNT, cloud.url.removeprefix("az://"), **rights)
    return {"connection_string": f"BlobEndpoint={cloud.front.endpoint}/{ACCOUNT};SharedAccessSignature={signature}"}


def refuse_copies(cloud):
    def is_copy(request):
        return "/rewriteTo/" in request.key or ("blockid" in request.query and not request.size)

    cloud.proxy.spoil(is_copy, Reply(403 if cloud.server.scheme == "az" else 400, "Refused"))


BETWEEN_SAVES = {
    "key": lambda cloud: None,
    "sas": lambda cloud: None,
    "gone": lambda cloud: cloud.server.filesystem.rm(f"{cloud.url}/a.ckpt"),
    "replaced": lambda cloud: cloud.server.filesystem.pipe_file(f"{cloud.url}/a.ckpt", bytes(12 << 20)),
    "refused": refuse_copies,
}


@pytest.mark.parametrize("case", BETWEEN_SAVES)
@pytest.mark.parametrize("cloud", ["az"], indirect=True)
def test_azure_copies_unchanged_parts_where_it_can(cloud, case):
    value = {"frozen": torch.rand(11 << 18), "step": 1}
    options = with_sas(cloud) if case == "sas" else cloud.front.options
    with Saver(Settings.read(storage_options=options)) as saver:
        saver.save(value, f"{cloud.url}/a.ckpt").wait()
        BETWEEN_SAVES[case](cloud)
        cloud.proxy.requests.clear()
        saver.save(value | {"step": 2}, f"{cloud.url}/b.ckpt")
        saver.remove(f"{cloud.url}/a.ckpt")
    assert_same(cloud.load("b.ckpt"), value | {"step": 2})
    assert sum(request.size for request in cloud.proxy.requests) >> 20 == (1 if case in ("key", "sas") else 11)


@pytest.mark.parametrize("is_refused", [False, True])
def test_the_server_copies_a_file_where_it_can(cloud, is_refused):
    store, data = cloud.saver().store(cloud.url), os.urandom(11 << 20)
    cloud.server.filesystem.pipe_file(f"{cloud.url}/run 1/a", data)
    if is_refused:
        refuse_copies(cloud)
    copy_file(store, f"{cloud.url}/run 1/a", f"{cloud.url}/run 2/b")
    assert cloud.server.filesystem.cat_file(f"{cloud.url}/run 2/b") == data
    assert cloud.proxy.bytes_read() >> 20 == 11 * is_refused


@pytest.mark.parametrize("cloud", ["az"], indirect=True)
def test_a_file_that_is_replaced_while_azure_copies_its_blocks_is_not_copied(cloud):
    def replace_source(request):
        if "blockid" in request.query and next(counter) == 1:
            cloud.server.filesystem.pipe_file(f"{cloud.url}/a", bytes(11 << 20))

    store, counter = cloud.saver().store(cloud.url), itertools.count()
    cloud.server.filesystem.pipe_file(f"{cloud.url}/a", os.urandom(11 << 20))
    cloud.proxy.rule = replace_source
    with pytest.raises(CheckpointError, match="replaced"):
        copy_file(store, f"{cloud.url}/a", f"{cloud.url}/b")
    assert cloud.names() == ["a"]


def test_wrong_settings_are_named_at_the_start(cloud):
    with pytest.raises(CheckpointError, match="'missing' does not exist"):
        cloud.saver().check(f"{cloud.server.scheme}://missing/run")
    cloud.proxy.spoil(lambda request: True, RESET)
    with pytest.raises(CheckpointError, match="no answer from"):
        cloud.saver().check(cloud.url)


def test_azure_without_the_right_credentials_says_what_to_pass(az):
    fsspec.get_filesystem_class("az").clear_instance_cache()  # an earlier test's came from the variables
    with pytest.raises(CheckpointError, match="Pass connection_string"):
        Saver().check("az://container/run")
    wrong = {"connection_string": az.options["connection_string"].replace("AccountKey=a", "AccountKey=b")}
    with pytest.raises(CheckpointError, match="access denied.*storage_options") as caught:
        Saver(Settings.read(storage_options=wrong)).check(f"az://{az.make_bucket()}")
    assert "AccountKey" not in str(caught.value)


@pytest.mark.filterwarnings("ignore")
def test_credentials_that_only_the_plugin_has_serve_model_checkpoint(cloud):
    for epochs in (1, 2):
        callback = pickle.loads(pickle.dumps(ModelCheckpoint(f"{cloud.url}/run", save_last=True)))
        plugin = AsyncS3CheckpointIO(storage_options=cloud.front.options)
        made = models.fit(plugin, callback, max_epochs=epochs, ckpt_path="last")
    assert made.ckpt_path == f"{cloud.url}/run/last.ckpt" and "run/epoch=1-step=8.ckpt" in cloud.names()
    assert_same(plugin.load_module(models.Model, callback.best_model_path).state_dict(), made.model.state_dict())


def test_a_killed_job_resumes_and_ends_as_an_unbroken_one(cloud):
    config, env = (
        {"dirpath": "own", "ckpt_path": "last"},
        cloud.front.env | {"LIGHTNING_ASYNC_CKPT": f"{cloud.url}/run"},
    )
    with job("train.py", env=env, dawdle_from=4, trainer={"max_epochs": 999}, **config) as started:
        eventually(lambda: "run/last.ckpt" in cloud.names() or started.processes[0].poll(), 200)
        started.processes[0].send_signal(signal.SIGKILL)
        assert started.wait() == [-9], started.output()
    limits = {"max_epochs": max(started.said("step")) // 4 + 3}
    resumed = run("train.py", env=env, trainer=limits, **config)
    assert resumed.said("step")[0] >= 4 and resumed.said("weights") == run("train.py", trainer=limits).said("weights")


@pytest.mark.parametrize("cloud", ["az"], indirect=True)
def test_an_archived_blob_is_named_as_such(cloud):
    with cloud.saver() as saver:
        saver.save(state(1), url := f"{cloud.url}/a.ckpt").wait()
        service = BlobServiceClient.from_connection_string(cloud.server.options["connection_string"])
        service.get_blob_client(cloud.url.removeprefix("az://"), "a.ckpt").set_standard_blob_tier("Archive")
        with pytest.raises(CheckpointError, match="is archived.*Rehydrate"):
            saver.load(url)

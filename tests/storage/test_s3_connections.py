from unittest import mock

from botocore.loaders import JSONFileLoader

from lightning_async_ckpt.storage.access import Access
from lightning_async_ckpt.storage.s3.client import Client


def test_a_process_parses_the_description_of_s3_once(s3):
    Access(s3.options).store(s3.url).children(s3.url)
    other = s3.options | {"config_kwargs": {"read_timeout": 61}}
    with mock.patch.object(JSONFileLoader, "load_file", autospec=True, side_effect=JSONFileLoader.load_file) as read:
        assert Access(other).store(s3.url).children(s3.url) == []
    assert [call.args[1] for call in read.call_args_list if call.args[1].endswith(("service-2", "endpoints"))] == []


def test_an_empty_file_does_not_stall_the_next_request(s3):
    direct = s3.server.options | {"config_kwargs": {"read_timeout": 20}}  # the proxy would hide it
    store, files = Access(direct).store(s3.url), {"a": b"", "b": b"x" * 3000, "c": b"", "d": b"y" * 3000}
    with mock.patch.object(Client, "call", autospec=True, side_effect=Client.call) as call:
        for name, data in files.items():
            store.put(f"{s3.url}/{name}", data)
    assert call.call_count == len(files) and {name: s3.read(name) for name in files} == files

from unittest import mock

from botocore.loaders import JSONFileLoader

from lightning_async_ckpt.storage.access import Access


def test_a_process_parses_the_description_of_s3_once(s3):
    Access(s3.options).store(s3.url).children(s3.url)
    other = s3.options | {"config_kwargs": {"read_timeout": 61}}
    with mock.patch.object(JSONFileLoader, "load_file", autospec=True, side_effect=JSONFileLoader.load_file) as read:
        assert Access(other).store(s3.url).children(s3.url) == []
    assert [call.args[1] for call in read.call_args_list if call.args[1].endswith(("service-2", "endpoints"))] == []

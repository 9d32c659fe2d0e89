import os
from contextlib import closing

import psutil
import pytest

from lightning_async_ckpt.storage.s3 import internals

DATA = os.urandom(600_000)


@pytest.fixture
def download(minio):
    where = {"Bucket": minio.make_bucket(), "Key": "data"}
    minio.client.put_object(**where, Body=DATA)
    return lambda: closing(minio.client.get_object(**where)["Body"])


def test_botocore_still_exposes_the_socket_stream(download):
    with download() as body:
        assert internals.socket_stream(body).read() == DATA


@pytest.mark.parametrize("moved", [False, True])
def test_a_body_fills_its_views_and_keeps_its_connection(minio, download, moved, monkeypatch):
    def connections():
        own = (c for c in psutil.net_connections() if c.pid == os.getpid())
        return {c.laddr for c in own if c.raddr and str(c.raddr.port) in minio.endpoint}

    if moved:
        monkeypatch.setattr(internals, "socket_stream", lambda body: None)
    buffers = [bytearray(7), bytearray(0), bytearray(len(DATA) - 7)]
    with download() as body:
        in_use = connections()
        assert internals.fill(body, map(memoryview, buffers))
    assert b"".join(buffers) == DATA
    assert in_use and connections() >= in_use
    with download() as body:
        assert not internals.fill(body, [memoryview(bytearray(len(DATA) + 1))])

"""Unchanged bytes stay on the server."""

import fsspec
import pytest
import torch

from harness.proxy import Reply
from lightning_async_ckpt.snapshot.ownership import Ownership, Regions
from tests.support import MIB, assert_same, state


def save_twice(bucket, between=lambda: None, second="b.ckpt", **settings):
    value = state(1, 60, tensors=20)
    # Trained tensors lie between the frozen ones, and are no smaller.
    ownership = Ownership(frozen=Regions(tensor for name, tensor in value.items() if name not in ("seed", "w7")))
    with bucket.saver(**settings) as saver:
        saver.save(value, f"{bucket.url}/a.ckpt", ownership=ownership).wait()
        between()
        value["w7"].add_(1)
        bucket.proxy.requests.clear()
        saver.save(value | {"grown": "x" * 999}, f"{bucket.url}/{second}", ownership=ownership)
        if second != "a.ckpt":
            saver.remove(f"{bucket.url}/a.ckpt")
    assert bucket.keys() == [second] and bucket.uploads() == []
    assert_same(bucket.load(second), value | {"grown": "x" * 999})
    return bucket.proxy.bytes_sent() / (60 * MIB)


@pytest.mark.parametrize("second", ["b.ckpt", "a.ckpt"])
def test_frozen_weights_are_not_sent_again_and_the_file_stands_alone(any_s3, second):
    assert save_twice(any_s3, second=second) < 0.15


def test_stock_torch_reads_a_file_from_the_store_without_seeking_back_and_forth(s3):
    value = [{"step": torch.tensor(1.0), "exp_avg": torch.rand(50_000 + 1000 * (n % 3))} for n in range(30)]
    with s3.saver() as saver:
        ticket = saver.save(value, f"{s3.url}/a.ckpt")
    with fsspec.filesystem("s3", **s3.options).open(f"{s3.url}/a.ckpt", block_size=MIB) as file:
        assert_same(torch.load(file), value)
    assert s3.proxy.bytes_read() < 2 * ticket.size  # each seek costs a block


@pytest.mark.slow
def test_it_can_be_turned_off(s3):
    assert save_twice(s3, reuse=False) > 1


@pytest.mark.slow
def test_a_source_that_is_gone_is_uploaded(any_s3):
    assert save_twice(any_s3, lambda: any_s3.delete("a.ckpt")) > 1


@pytest.mark.slow
def test_a_source_that_was_replaced_is_not_copied_from(any_s3):
    assert save_twice(any_s3, lambda: any_s3.write("a.ckpt", bytes(61 * MIB))) > 1


@pytest.mark.slow
@pytest.mark.parametrize("fault", [Reply(501, "NotImplemented"), Reply(403, "AccessDenied")], ids=str)
def test_a_server_that_cannot_copy_gets_the_bytes(s3, fault):
    assert save_twice(s3, lambda: s3.proxy.spoil(lambda r: r.operation == "UploadPartCopy", fault)) > 1

"""Files in each layout, saved through a real uploader and compared with what stock writers make."""

import pytest
import torch

from lightning_async_ckpt import Capture, CheckpointError, Saver, Settings
from lightning_async_ckpt.core.options import SaveOptions
from lightning_async_ckpt.errors import NotFiniteError
from lightning_async_ckpt.format.files.layout import PlainBytes
from lightning_async_ckpt.format.files.safetensors import DTYPES
from lightning_async_ckpt.snapshot.capture import RankFiles
from lightning_async_ckpt.snapshot.ownership import Ownership, Regions
from lightning_async_ckpt.storage.retry import Retry
from lightning_async_ckpt.uploader.messages import Feed, File
from lightning_async_ckpt.uploader.sources import Ring, in_ring

stock = pytest.importorskip("safetensors.torch")


@pytest.fixture(scope="module")
def saver():
    with Saver(Settings.read(memory_budget=16 << 20)) as made:
        yield made


def saved(saver, path, capture, **options):
    saver.submit(RankFiles({"": [capture]}), path, SaveOptions(**options)).wait(60)
    return path.read_bytes()


def _stock_can_write(name):
    try:
        stock.save({"a": torch.zeros(8, dtype=torch.uint8).view(getattr(torch, name))})
    except Exception:  # an older torch or safetensors
        return False
    return True


@pytest.mark.parametrize("metadata", [None, {"format": 'p"t\n\u00e9\x7f\x01'}])
def test_safetensors_are_the_stock_bytes_for_every_type(saver, tmp_path, metadata):
    noise = torch.randint(0, 2, (3, 16), dtype=torch.uint8)
    types = [getattr(torch, name) for name in DTYPES if _stock_can_write(name)]
    tensors = {
        f"{letter}.{index}": noise.clone().view(kind) for index, kind in enumerate(types) for letter in "z\u00e9A"
    }
    tensors |= {"scalar": torch.tensor(1.5), "empty": torch.empty(0, 3), "parameter": torch.nn.Parameter(torch.ones(2))}
    assert len(types) >= 10
    assert saved(saver, tmp_path / "a", Capture.safetensors(tensors, metadata)) == stock.save(tensors, metadata)


def test_views_are_saved_from_their_own_memory_and_without_their_neighbours(saver, tmp_path):
    flat = torch.randn(1000)
    views = {"a": flat[10:30].view(4, 5), "b": flat[500:], "tied": flat[500:]}
    capture = Capture.safetensors(views)
    assert [(s.data_ptr(), s.nbytes()) for s in capture.storages] == [(v.data_ptr(), v.nbytes) for v in views.values()]
    views["turned"] = flat.view(10, 100).t()
    expected = stock.save({name: view.clone().contiguous() for name, view in views.items()})
    assert saved(saver, tmp_path / "a", Capture.safetensors(views)) == expected


def test_a_deferred_view_is_saved_as_it_was_at_the_fence(saver, tmp_path):
    flat = torch.randn(1 << 20)
    views, options = {"a": flat[7:500_000], "b": flat[500_000:]}, SaveOptions(ownership=Ownership(Regions([flat])))
    expected = stock.save({name: view.clone() for name, view in views.items()})
    capture = Capture.safetensors(views)
    assert all(map(options.ownership.deferrable.covers, capture.storages))
    ticket = saver.submit(RankFiles({"": [capture]}), tmp_path / "a", options)
    saver.fence()
    flat.zero_()
    ticket.wait(60)
    assert (tmp_path / "a").read_bytes() == expected


def test_safetensors_larger_than_the_memory_budget_stream_through_it(saver, tmp_path):
    tensors = {"a": torch.randn(3 << 20), "b": torch.randn(7), "c": torch.randn(3 << 20).bfloat16()}
    assert saved(saver, tmp_path / "a", Capture.safetensors(tensors)) == stock.save(tensors)


@pytest.mark.parametrize("name", ["view", "turned"])
def test_a_nan_in_trained_safetensors_is_refused_and_one_beside_them_is_not(saver, tmp_path, name):
    flat = torch.randn(100)
    flat[:10] = torch.nan
    tensors = {"buffer": flat[:10].clone(), "view": flat[10:40], "turned": flat[40:].view(6, 10).t()}
    trained = Regions([tensors["view"], tensors["turned"]])
    saved(saver, tmp_path / "good", Capture.safetensors(tensors, trained=trained), must_be="finite")
    tensors[name][3] = torch.nan
    with pytest.raises(NotFiniteError):
        saved(saver, tmp_path / "bad", Capture.safetensors(tensors, trained=trained), must_be="finite")
    assert not (tmp_path / "bad").exists()


def test_unchanged_parts_of_safetensors_stay_on_the_server(s3):
    tensors = {"a.frozen": torch.randn(3 << 20), "b.trained": torch.randn(10)}
    with s3.saver() as saver:
        for name in "xy":
            tensors["b.trained"] += 1
            before = s3.proxy.bytes_sent()
            saver.submit(RankFiles({"": [Capture.safetensors(tensors)]}), f"{s3.url}/{name}", SaveOptions()).wait(60)
    assert s3.proxy.bytes_sent() - before < 6 << 20 and s3.read("y") == stock.save(tensors)


@pytest.mark.parametrize("data", [b"", b"{}\n"])
def test_plain_bytes_are_stored_as_they_are(saver, tmp_path, data):
    assert saved(saver, tmp_path / "a", Capture.bytes(data)) == data


@pytest.mark.parametrize(
    "value", [3, torch.ones(2).to_sparse(), torch.ones(2, device="meta"), torch.ones(2, dtype=torch.complex128)]
)
def test_what_safetensors_cannot_hold_is_named(value):
    with pytest.raises(CheckpointError, match=r"odd .* safetensors cannot hold it"):
        Capture.safetensors({"fine": torch.ones(1), "odd": value})


def test_the_ring_keeps_a_part_until_it_is_sent_also_in_a_later_file():
    released = []
    ring = Ring(memoryview(bytes(4)), 4, released.append)
    ring.feed(Feed(1, 0, 4))
    file = File("", (PlainBytes((2,)),))
    for content, before in zip(in_ring([file, file], ring), ([], [1, 2]), strict=True):
        first, second = ring.tracking(content.cut(1, Retry(1)))
        ring.part_is_sent(second.number)
        assert released == before
        ring.part_is_sent(first.number)
    assert released == [1, 2, 3, 4]

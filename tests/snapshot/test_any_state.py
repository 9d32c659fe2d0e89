"""Whatever `torch.save` accepts comes back the same, through our reader and through torch's."""

import collections
import threading
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing._internal.two_tensor import TwoTensor

from lightning_async_ckpt import Saver, Settings
from tests.support import assert_same, stock_bytes


class Tagged(torch.Tensor):
    pass


def _storable(dtype):
    try:
        return bool(stock_bytes(torch.zeros(16, dtype=torch.uint8).view(dtype)))
    except (RuntimeError, KeyError):
        return False


DTYPES = sorted({v for v in vars(torch).values() if isinstance(v, torch.dtype) and "torch.q" not in str(v)}, key=str)
DTYPES = [dtype for dtype in DTYPES if _storable(dtype)]


@st.composite
def dense(draw, dtypes=tuple(d for d in DTYPES if "bits" not in str(d) and "x2" not in str(d))):
    dtype, shape = draw(st.sampled_from(dtypes)), draw(st.lists(st.integers(0, 40), max_size=3))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    count = torch.Size(shape).numel() * dtype.itemsize
    raw = torch.randint(2 if dtype is torch.bool else 256, (count + 16,), dtype=torch.uint8, generator=generator)
    return raw[:count].clone().view(dtype).reshape(shape) if count else torch.empty(shape, dtype=dtype)


def _with_attribute(tensor):
    tensor.note = "kept"
    return tensor


floats = st.builds(
    lambda n, seed: torch.rand(n, 6, generator=torch.Generator().manual_seed(seed)),
    st.integers(1, 30),
    st.integers(0, 9),
)
leaves = st.one_of(
    dense(),
    dense().map(lambda t: [t, t, t.reshape(-1)[1::2], t.permute(tuple(reversed(range(t.ndim))))]),
    floats.map(torch.nn.Parameter),
    floats.map(lambda t: t.requires_grad_()),
    floats.map(lambda t: t.as_subclass(Tagged)),
    floats.map(_with_attribute),
    floats.map(lambda t: t[:1].expand(5, 6)),
    floats.map(lambda t: torch.complex(t, t).conj()),
    floats.map(lambda t: torch.complex(t, t).conj().imag),
    floats.map(lambda t: (t - 0.7).relu().to_sparse()),
    floats.map(lambda t: (t - 0.7).relu().to_sparse_csr()),
    floats.map(lambda t: torch.quantize_per_tensor(t, 0.1, 3, torch.quint8)),
    floats.map(
        lambda t: torch.quantize_per_channel(t, torch.full((6,), 0.1), torch.zeros(6, dtype=int), 1, torch.qint8)
    ),
    floats.map(lambda t: t.numpy()),
    st.sampled_from([None, torch.float16, torch.Size([2]), np.float32(1.5), range(3), {1, 2}, torch.device("cpu")]),
    st.integers() | st.floats() | st.text() | st.binary() | st.booleans(),
)
states = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=5)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text(max_size=4) | st.integers(), inner, max_size=5).map(collections.OrderedDict)
    ),
    max_leaves=20,
)


@pytest.fixture(scope="module")
def saver():
    with Saver() as saver:
        yield saver


def round_trips(saver, value, path="x.ckpt"):
    saver.save(value, path).wait()
    return saver.load(path, weights_only=False), torch.load(path, weights_only=False)


def layouts(value, seen):
    """The strides and offsets of all dense tensors, and which of them share memory."""
    if isinstance(value, dict | list | tuple):
        return [layouts(item, seen) for item in (value.values() if isinstance(value, dict) else value)]
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and value.numel():
        return (
            value.stride(),
            value.storage_offset(),
            vars(value),
            seen.setdefault(value.untyped_storage().data_ptr(), len(seen)),
        )
    return None


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@settings(max_examples=300)
@given(value=states)
def test_any_state_comes_back_the_same(saver, value):
    for loaded in round_trips(saver, value):
        assert_same(loaded, value)
        assert layouts(loaded, {}) == layouts(value, {})
    with zipfile.ZipFile("x.ckpt") as archive:
        assert archive.testzip() is None


def test_every_dtype(saver):
    assert len(DTYPES) > 20
    raw = torch.arange(64, dtype=torch.uint8)
    for loaded in round_trips(saver, [raw.clone().view(dtype) for dtype in DTYPES]):
        assert [tensor.dtype for tensor in loaded] == DTYPES
        assert all(torch.equal(tensor.view(torch.uint8), raw) for tensor in loaded)


@pytest.mark.filterwarnings("ignore")
def test_wrapper_subclasses_nested_and_meta_tensors_modules_and_storages(saver):
    a, b = torch.rand(3), torch.rand(2)
    value = [
        TwoTensor(a, a + 1),
        torch.nested.nested_tensor([a, b]),
        torch.empty(3, device="meta"),
        torch.nn.Linear(2, 2),
    ]
    for two, nested, meta, module, storage in round_trips(saver, [*value, torch.arange(3).untyped_storage()]):
        assert_same([two.a, two.b, *nested.unbind(), module.state_dict()], [a, a + 1, a, b, value[3].state_dict()])
        assert meta.is_meta and meta.shape == (3,)
        assert storage.untyped().tolist() == torch.arange(3).untyped_storage().tolist()


@pytest.mark.slow
def test_a_hundred_thousand_tensors(saver):
    for loaded in round_trips(saver, [torch.tensor([index]) for index in range(100_000)]):
        assert torch.equal(torch.cat(loaded), torch.arange(100_000))


@pytest.mark.slow
def test_a_tensor_over_4_gib(tmp_path):
    huge = torch.empty((4 << 30) + 4097, dtype=torch.uint8)  # untouched pages cost no memory
    marks = torch.tensor([0, 1 << 31, (1 << 32) - 1, 1 << 32, len(huge) - 1])
    huge[marks] = torch.arange(1, 6, dtype=torch.uint8)
    with Saver(Settings.read(memory_budget="256MiB")) as saver:
        saver.save({"huge": huge, "after": torch.arange(3)}, "x.ckpt")
        for load in (lambda: saver.load("x.ckpt"), lambda: torch.load("x.ckpt", mmap=True)):
            loaded = load()
            assert torch.equal(loaded["huge"], huge) and loaded["after"].tolist() == [0, 1, 2]
            del loaded
    (tmp_path / "x.ckpt").unlink()


@pytest.mark.parametrize("bad", [threading.Lock(), (lambda t: [t, t.view(torch.int32)])(torch.ones(2))])
def test_what_torch_refuses_is_refused_at_once_and_harms_nothing(saver, bad):
    saver.save({"good": 1}, "x.ckpt")
    with pytest.raises((TypeError, RuntimeError)) as stock:
        torch.save(bad, "stock.ckpt")
    with pytest.raises(stock.type):
        saver.save(bad, "x.ckpt")
    assert saver.load("x.ckpt") == {"good": 1}

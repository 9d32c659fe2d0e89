"""The quick unpickler gives what torch's gives, and takes nothing that `weights_only` would refuse."""

import copyreg
import io
import pickle
import zipfile
from collections import Counter

import pytest
import torch

from lightning_async_ckpt import Checkpointer, Saver
from lightning_async_ckpt._util.plain_pickles import is_plain
from lightning_async_ckpt._util.torch_internals import pickle_state
from tests.support import assert_same, stock_bytes

TENSOR = bytes(pickle_state(torch.ones(2))[0])[2:-1]  # without the protocol and the STOP
REBUILD = b"ctorch._utils\n_rebuild_tensor_v2\n"


def loaded(tmp_path, data, *arguments):
    (tmp_path / "x.pt").write_bytes(data)
    with Saver() as saver:
        return saver.load(tmp_path / "x.pt", *arguments, weights_only=True)


@pytest.mark.parametrize("map_location", [None, "cpu", "meta", {"cpu": "meta"}, lambda storage, device: storage])
def test_plain_state_loads_as_in_torch_without_its_unpickler(tmp_path, monkeypatch, map_location):
    base, dtypes = torch.arange(24.0).view(4, 6), (torch.bfloat16, torch.float16, torch.int64, torch.bool)
    tensors = [base, base[1:, ::2], torch.ones(0), torch.ones((), requires_grad=True), *map(base.to, dtypes)]
    others = [b"\xff", {1}, Counter("aab"), base.shape, base.device, 1 << 70, None]
    data = stock_bytes({"tensors": tensors, "others": others, "module": torch.nn.Linear(1, 1).state_dict()})
    stock = torch.load(io.BytesIO(data), map_location, weights_only=True)
    monkeypatch.delattr(torch.serialization, "_load")
    ours = loaded(tmp_path, data, map_location)
    assert ours["others"] == others and ours["module"]._metadata == stock["module"]._metadata
    for own, theirs in zip(ours["tensors"], stock["tensors"], strict=True):
        assert repr(own) == repr(theirs) and own.stride() == theirs.stride()
    assert ours["tensors"][0].untyped_storage() is ours["tensors"][1].untyped_storage()


def test_a_runs_own_checkpoint_is_plain(tmp_path):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    with Checkpointer(tmp_path / "run", {"model": model, "optimizer": optimizer}) as run:
        for _ in run.continuous(range(1), epochs=1):
            model(torch.ones(1)).backward()
            optimizer.step()
    with zipfile.ZipFile(next(tmp_path.glob("run/*.ckpt"))) as archive:
        assert is_plain(archive.read("archive/data.pkl"))


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_what_is_not_plain_is_left_to_torch(tmp_path):
    state = {"p": torch.nn.Parameter(torch.ones(2)), "c": torch.ones(2, dtype=torch.complex64).conj()}
    assert_same(loaded(tmp_path, stock_bytes(state)), state)
    assert loaded(tmp_path, stock_bytes(torch.ones(2).storage())).tolist() == [1, 1]
    with pytest.raises(pickle.UnpicklingError, match="Weights only load failed"):
        loaded(tmp_path, stock_bytes([torch.ones(2), range(3)]))


@pytest.mark.parametrize(
    "body",
    [
        b"cbuiltins\nlen\n",
        b"ccollections\nOrderedDict.fromkeys\n",
        TENSOR + b"K\x00K\x01s",
        TENSOR + b"Nb",
        TENSOR + b"K\x00a",
        TENSOR + b")R",
        REBUILD + b"N}X\x01\x00\x00\x00aK\x01s\x86b",
        b"ccollections\nCounter\nN}X\x01\x00\x00\x00aK\x01s\x86b",
        b"ccollections\nOrderedDict\nN}X\x01\x00\x00\x00aK\x01s\x86b",
        b"ctorch\nSize\n)\x81",
        b"K\x01Q",
    ],
    ids=[
        *("another global", "an attribute", "a tensor's item", "a tensor's state", "append", "call of a tensor"),
        *("a function's state", "a class's state", "OrderedDict's state", "__new__", "another persistent id"),
    ],
)
def test_a_pickle_that_does_more_than_place_values_is_not_plain(body):
    assert is_plain(b"\x80\x02" + TENSOR + b".") and not is_plain(b"\x80\x02" + body + b".")


def test_an_extension_code_does_not_get_past_the_check():
    copyreg.add_extension("builtins", "len", 240)
    try:
        data = pickle.dumps(len, 2, fix_imports=False)
        assert pickle.loads(data) is len and not is_plain(data)
    finally:
        copyreg.remove_extension("builtins", "len", 240)

"""Damaged archives and manifests: the right state or an error that names the file, never anything else."""

import json
import struct
import tracemalloc
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_async_ckpt import CorruptCheckpointError, Saver
from lightning_async_ckpt.format.manifest import Manifest, StoredFile
from lightning_async_ckpt.format.stamp import Stamp
from lightning_async_ckpt.format.styles import DEEPSPEED
from lightning_async_ckpt.restore import loader
from lightning_async_ckpt.restore.sources import Sources
from lightning_async_ckpt.storage.local import LocalStore
from tests.support import assert_same

pytestmark = pytest.mark.slow

STATE = {"small": torch.arange(5.0), "large": torch.arange(17_000.0), "step": 3}
MANIFEST = Manifest(Stamp("0123456789ab-1", 3, 1.0), "deepspeed", "checkpoint", 2, {"a.pt": StoredFile(1, 2)}).encode()
EXTREMES = [struct.pack("<Q", value) for value in (0, 1, 0xFFFF, 0xFFFFFFFF, 1 << 40, (1 << 63) - 1, (1 << 64) - 1)]

edits = st.lists(
    st.tuples(
        st.integers(-1200, 300),  # the structure lies at the two ends
        st.binary(max_size=4) | st.sampled_from(EXTREMES) | st.sampled_from(EXTREMES).map(lambda value: value[:4]),
        st.sampled_from(["overwrite"] * 6 + ["insert", "cut", "truncate"]),
    ),
    min_size=1,
    max_size=3,
)


def edited(data, changes):
    for position, patch, how in changes:
        at = position % max(1, len(data))
        rest = {
            "overwrite": patch + data[at + len(patch) :],
            "insert": patch + data[at:],
            "cut": data[at + len(patch) :],
        }
        data = data[:at] + rest.get(how, b"")
    return data


@pytest.fixture(scope="module", params=["ours", "torch"])
def archive(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("fuzz") / "x.ckpt"
    if request.param == "torch":
        torch.save(STATE, path)
    else:
        with Saver() as saver:
            saver.save(STATE, path)
    return path


@settings(max_examples=2500)
@given(changes=edits)
def test_a_damaged_archive_loads_exactly_or_is_refused(archive, changes):
    path = Path("x.ckpt").absolute()
    path.write_bytes(edited(archive.read_bytes(), changes))
    try:
        loaded = loader.load(Sources(LocalStore(), concurrency=1), str(path))
    except CorruptCheckpointError as error:
        assert str(path) in str(error)
    else:
        assert_same(loaded, STATE)


def test_a_claimed_size_takes_no_memory(archive):
    archive = archive.read_bytes()
    at = archive.rindex(b"PK\x01\x02") + 20
    Path("x.ckpt").write_bytes(archive[:at] + struct.pack("<II", *[0xF0000000] * 2) + archive[at + 8 :])
    tracemalloc.start()
    with pytest.raises(CorruptCheckpointError, match="does not fit its place"):
        loader.load(Sources(LocalStore()), str(Path("x.ckpt").absolute()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 << 20


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["size", "crc32", "..", "a"]), inner),
    max_leaves=6,
)
manifests = edits.map(lambda changes: edited(MANIFEST, changes)) | st.builds(
    lambda key, value: json.dumps(json.loads(MANIFEST) | {key: value}).encode(),
    st.sampled_from(list(json.loads(MANIFEST))),
    values,
)


@settings(max_examples=2500)
@given(data=manifests)
def test_a_damaged_manifest_is_sane_or_refused(data):
    try:
        manifest = Manifest.decode(data, "the/manifest")
    except CorruptCheckpointError as error:
        assert "the/manifest" in str(error)
    else:
        assert Manifest.decode(manifest.encode(), "") == manifest
        assert all(Path("/in", name).resolve().is_relative_to("/in") for name in manifest.files)


@pytest.mark.parametrize("name", ["../x", "/etc/passwd", "a/../../x", "a\\b", "", "a\0b"])
def test_names_cannot_leave_the_directory(tmp_path, name):
    with pytest.raises(CorruptCheckpointError, match="leaves the checkpoint's directory"):
        Manifest.decode(MANIFEST.replace(b'"a.pt"', json.dumps(name).encode()), "manifest")
    (tmp_path / "latest").write_text(name)
    with pytest.raises(CorruptCheckpointError, match="does not name a folder inside"):
        DEEPSPEED.current_folder(LocalStore(), str(tmp_path))


def test_a_newer_manifest_asks_for_an_upgrade():
    with pytest.raises(CorruptCheckpointError, match="format version 2.*Upgrade"):
        Manifest.decode(MANIFEST.replace(b'"format": 1', b'"format": 2'), "manifest")

"""The model out of a folder of stock files."""

import tempfile

import pytest
import safetensors.torch
import torch

from lightning_async_ckpt import Capture, Saver
from lightning_async_ckpt.cli.main import main
from lightning_async_ckpt.core.options import SaveOptions
from lightning_async_ckpt.sharded.dcp.format import plan
from lightning_async_ckpt.snapshot.capture import RankFiles

WEIGHTS = {"a": torch.arange(6.0).view(2, 3), "b": torch.arange(4.0) + 10}
EXPECTED = safetensors.torch.save(WEIGHTS, {"format": "pt"})


def zero_2(tag):
    """The least of what DeepSpeed saves on one rank."""
    model = {"module": {}, "param_shapes": [{name: weight.shape for name, weight in WEIGHTS.items()}]}
    flat = torch.cat([weight.flatten() for weight in WEIGHTS.values()])
    optimizer = {"optimizer_state_dict": {"partition_count": [1], "single_partition_of_fp32_groups": [flat]}}
    return {
        f"{tag}/mp_rank_00_model_states.pt": [Capture.of(model)],
        f"{tag}/zero_pp_rank_0_mp_rank_00_optim_states.pt": [Capture.of(optimizer)],
    }


def fsdp():
    files, items = plan({"model": WEIGHTS}, 0)
    sub = "pytorch_model_fsdp_0"
    return RankFiles.folder({f"{sub}/{name}": own for name, own in files.items()}, dcp={sub: items})


FOLDERS = {
    "one file": lambda: RankFiles.folder({"model.safetensors": [Capture.safetensors(WEIGHTS)]}),
    "several": lambda: RankFiles.folder(
        {f"model-0000{n}-of-00002.safetensors": [Capture.safetensors({k: WEIGHTS[k]})] for n, k in enumerate("ab", 1)}
    ),
    "torch adapter": lambda: RankFiles.folder({"adapter_model.bin": [Capture.of(WEIGHTS)]}),
    "deepspeed": lambda: RankFiles.folder(zero_2("global_step3"), last={"latest": b"global_step3"}),
    "fsdp": fsdp,
}


@pytest.fixture(scope="module")
def save():
    with Saver() as saver:
        yield lambda files, place: saver.submit(files, place, SaveOptions(3)).wait(60)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", FOLDERS)
def test_the_weights_of_each_kind_of_folder_are_exported(save, tmp_path, kind):
    save(FOLDERS[kind](), tmp_path / "checkpoint-3")
    assert main(["export", str(tmp_path / "checkpoint-3"), str(tmp_path / "out.safetensors")]) == 0
    assert (tmp_path / "out.safetensors").read_bytes() == EXPECTED
    assert main(["export", str(tmp_path), f"{tmp_path}/out/"]) == 0
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "out/model.safetensors"), WEIGHTS)


def test_a_tag_selects_deepspeeds_own_weights_and_a_url_needs_no_temporary_file(save, s3, tmp_path, monkeypatch):
    rounded = [Capture.safetensors({name: weight.bfloat16() for name, weight in WEIGHTS.items()})]
    save(RankFiles.folder(zero_2("t") | {"model.safetensors": rounded}, last={"latest": b"t"}), tmp_path / "x")
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "no such folder"))
    assert main(["export", str(tmp_path / "x"), f"{s3.url}/out.safetensors", "--tag", "t"]) == 0
    assert s3.read("out.safetensors") == EXPECTED


def test_damaged_safetensors_are_not_exported(save, tmp_path, capsys):
    save(FOLDERS["one file"](), tmp_path / "x")
    file = tmp_path / "x/model.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    assert main(["export", str(tmp_path / "x"), str(tmp_path / "out.ckpt")]) != 0
    assert "checksum" in capsys.readouterr().err and not (tmp_path / "out.ckpt").exists()

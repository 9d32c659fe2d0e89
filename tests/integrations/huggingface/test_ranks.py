"""Jobs of several real ranks on the CPU, against the stock ones."""

import pytest
import transformers
from safetensors.torch import load_file

from harness import cpu_torch, warm
from lightning_async_ckpt.cli.main import main
from lightning_async_ckpt.format.manifest import MANIFEST
from lightning_async_ckpt.format.styles import FOLDER
from tests.support import assert_same, run

pytestmark = pytest.mark.slow

SAVING = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 2, "max_steps": 6}
BEST = SAVING | {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}


def zero(stage, **more):
    sizes = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}
    buckets = {"reduce_bucket_size": 1e4, "allgather_bucket_size": 1e4, "stage3_prefetch_bucket_size": 1e4}
    return sizes | {"zero_optimization": {"stage": stage} | buckets | more}


def fsdp(kind):
    return {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": kind, "cpu_ram_efficient_loading": False}}


GATHERED = zero(3, stage3_gather_16bit_weights_on_model_save=True)
JOBS = {
    "DDP": (3, {"arguments": BEST | {"gradient_accumulation_steps": 2, "ddp_find_unused_parameters": False}}),
    "DDP with an iterable": (2, {"arguments": SAVING, "iterable": True}),
    "ZeRO-2": (2, {"arguments": BEST | {"deepspeed": zero(2)}}),
    "ZeRO-3": (2, {"arguments": SAVING | {"deepspeed": zero(3)}}),
    "ZeRO-3 with an adapter": (2, {"arguments": SAVING | {"deepspeed": GATHERED}, "adapter": True}),
    "FSDP2, sharded": (2, {"arguments": BEST | fsdp("SHARDED_STATE_DICT")}),
    "FSDP2, full": (2, {"arguments": SAVING | fsdp("FULL_STATE_DICT")}),
}


def run_job(ranks, s3, **config):
    with warm.python(warm.TRANSFORMERS):
        return run("huggingface.py", ranks, s3.env, url=f"{s3.url}/run", **config)


def names_in(folder):
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {str(name) for name in names if name.name not in (MANIFEST, FOLDER.pointer) and "position" not in name.name}


@pytest.mark.parametrize("name", JOBS)
def test_a_notice_to_one_rank_loses_nothing_and_the_folders_are_stocks(name, s3, tmp_path):
    if "FSDP2" in name and cpu_torch.IS_OLD:
        pytest.skip("Accelerate's FSDP2 needs a newer torch")
    ranks, config = JOBS[name]
    done = run_job(ranks, s3, **config)
    for rank in range(ranks):
        first, second = done.said("steps", rank)
        assert first + second == [1, 2, 3, 4, 5, 6] and second
        assert done.said("resumed", rank) == done.said("stock", rank)
    stored = s3.download("run", "copy")
    for path in (tmp_path / "stock").glob("checkpoint-*"):
        assert names_in(stored / path.name) == names_in(path)
        for file in path.glob("*.safetensors"):
            assert (stored / path.name / file.name).read_bytes() == file.read_bytes()
    assert len(list(stored.glob("checkpoint-*"))) == 2 and bool(names_in(stored / "final")) != ("sharded" in name)
    for folder in (stored / "continuous-6.ckpt", stored / "checkpoint-6"):
        assert main(["verify", str(folder)]) == 0
        assert main(["export", str(folder), f"{folder.name}.safetensors"]) == 0
        assert any("attn.c_attn" in key for key in load_file(f"{folder.name}.safetensors"))
    if name == "ZeRO-2":
        load = transformers.GPT2LMHeadModel.from_pretrained
        best = min((tmp_path / "stock").glob("checkpoint-*"))
        assert_same(load(stored / "final").state_dict(), load(best).state_dict())


@pytest.mark.parametrize("config", [{}, {"zero": zero(2) | {"gradient_accumulation_steps": 1}}], ids=["DDP", "ZeRO-2"])
def test_accelerate_resumes_exactly_and_rank_0_may_save_alone(config, s3):
    done = run_job(2, s3, **config)
    assert done.said("resumed") == done.said("stock") != [] and "run/all/random_states_1.pkl" in s3.keys()
    assert config or ("run/alone/model.safetensors" in s3.keys() and "only rank 0's RNG state" in done.output())

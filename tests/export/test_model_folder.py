"""`export` of a run's folder, and into a folder that `from_pretrained` loads."""

import json
import math
import os
import weakref

import lightning.pytorch as pl
import peft
import pytest
import safetensors.torch
import torch
import transformers

from lightning_async_ckpt import Checkpointer, ContinuousCheckpoint
from lightning_async_ckpt.cli.main import main
from lightning_async_ckpt.export import folder, streams, weights
from tests import models

TOKENS = torch.arange(8).view(2, 4)


def gpt(**more):
    config = {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 2, "n_head": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**config, bos_token_id=1, eos_token_id=1, **more))


def load(path):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(path, output_loading_info=True)
    assert not report["missing_keys"]
    return model, set(report["unexpected_keys"])


def logits(model):
    return model.eval()(TOKENS).logits


def train(url, state, steps=1, **keywords):
    """Each step is stored, and adds one to each trained weight."""
    modules = torch.nn.ModuleList(thing for thing in state.values() if isinstance(thing, torch.nn.Module))
    with Checkpointer(url, state, keep=9, **keywords) as run:
        for _ in range(run.restore(), steps):
            for parameter in modules.parameters():
                parameter.data += parameter.requires_grad
            run.intervals.is_due = True
            run.after_step()
            run.wait()


def counter():
    net = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
    for parameter in net.parameters():
        parameter.data.zero_()
    return {"net": net}


def exported(run, *options):
    assert main(["export", str(run), f"{run}.safetensors", *options]) == 0
    return safetensors.torch.load_file(f"{run}.safetensors")["0.bias"][0]


def test_a_runs_folder_means_the_newest_good_checkpoint_of_its_line(tmp_path, monkeypatch):
    train(run := tmp_path / "run", counter(), 4)
    assert exported(run) == 4
    train(run, counter(), 3, start=run / "continuous-1.ckpt")
    os.utime(run / "continuous-4.ckpt")
    assert exported(run) == 3
    data = (newest := run / "continuous-3-v2.ckpt").read_bytes()
    newest.write_bytes(data.replace(torch.tensor([3.0]).numpy().tobytes(), b"ruin", 1))
    assert exported(run) == 2

    def rotate_first(store, found, wanted, read=weights.read):
        if (run / "continuous-2-v2.ckpt").exists():
            newest.write_bytes(data)
            (run / "continuous-2-v2.ckpt").unlink()
        return read(store, found, wanted)

    newest.unlink()
    monkeypatch.setattr(weights, "read", rotate_first)
    assert exported(run) == 3


class Module(pl.LightningModule):
    def __init__(self, note):
        super().__init__()
        self.save_hyperparameters()
        self.teacher, self.head = gpt().requires_grad_(False), torch.nn.Linear(16, 1)
        self.student = torch.compile(gpt(hf_token="hf_SECRET", source="https://user:SECRET@host/x"))

    def training_step(self, batch):
        return self.head(self.student._orig_mod(batch).logits).sum()

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.1)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)

    def __deepcopy__(self, memo):
        return self


def test_the_model_in_a_lightning_module_loads_with_from_pretrained_and_has_no_secret(tmp_path):
    module = Module(Trap(str(tmp_path / "trap")))
    made = models.trainer(None, ContinuousCheckpoint(tmp_path / "run"), max_steps=2, enable_checkpointing=False)
    made.fit(module, torch.utils.data.DataLoader(TOKENS))
    assert main(["export", str(tmp_path / "run"), f"{tmp_path}/out/"]) == 0
    model, unexpected = load(tmp_path / "out")
    assert torch.equal(logits(model), logits(module.student._orig_mod))
    assert model.lm_head.weight is model.transformer.wte.weight
    assert unexpected == {"outside.head.weight", "outside.head.bias"} and not (tmp_path / "trap").exists()
    assert not any(b"SECRET" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_is_what_peft_itself_would_save(tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], modules_to_save=["ln_f"])
    torch.manual_seed(0)
    train(
        tmp_path / "run",
        {"reference": gpt().requires_grad_(False), "policy": (model := peft.get_peft_model(gpt(), config))},
    )
    assert main(["export", str(tmp_path / "run"), f"{tmp_path}/out/"]) == 0
    ours = safetensors.torch.load_file(tmp_path / "out/adapter_model.safetensors")
    torch.testing.assert_close(ours, peft.get_peft_model_state_dict(model, save_embedding_layers=False), atol=0, rtol=0)
    torch.manual_seed(0)
    base = [gpt(), gpt()][1]
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base, tmp_path / "out")), logits(model))


def test_a_reader_of_shards_finds_one_whole_version_whatever_happens_to_the_next(tmp_path, monkeypatch):
    def export(step, *options):
        return main(["export", f"{tmp_path}/run/continuous-{step}.ckpt", f"{tmp_path}/out/", *options])

    def index():
        return set(json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["weight_map"].values())

    def shards():
        return {path.name for path in (tmp_path / "out").glob("*.safetensors")}

    train(tmp_path / "run", {"model": (model := gpt())}, 3)
    assert export(1, "--dtype", "bfloat16") == 0 and shards() == {"model.safetensors"}
    monkeypatch.setattr(folder, "SHARD_SIZE", 3000)
    versions = [export(step, "--dtype", "bfloat16") or index() for step in (1, 2, 3)]
    assert len(versions[0]) > 1 and shards() == set.union(*versions)
    monkeypatch.setattr(folder, "READING_SECONDS", 0)
    assert export(3, "--dtype", "bfloat16") == 0 and shards() == versions[2] | index()
    before, weight = (shards(), index()), model.lm_head.weight.bfloat16()
    model.transformer.ln_f.bias.requires_grad_(False).data[0] = math.nan
    train(tmp_path / "other", {"model": model})
    assert main(["export", str(tmp_path / "other"), f"{tmp_path}/out/"]) == 2 and (shards(), index()) == before
    loaded, unexpected = load(tmp_path / "out")
    assert not unexpected and torch.equal(loaded.lm_head.weight, weight)


def test_no_more_than_a_shard_of_the_model_is_in_memory(tmp_path, monkeypatch):
    def counted(*arguments, one_by_one=streams.one_by_one):
        for name, tensor in one_by_one(*arguments):
            seen.append(weakref.ref(tensor))
            alive.append(sum(reference() is not None for reference in seen))
            yield name, tensor

    seen, alive = [], []
    train(tmp_path / "run", counter())
    monkeypatch.setattr(folder, "SHARD_SIZE", 80)
    monkeypatch.setattr(streams, "one_by_one", counted)
    assert main(["export", str(tmp_path / "run"), f"{tmp_path}/out/"]) == 0
    assert len(alive) == 6 and max(alive) == 3

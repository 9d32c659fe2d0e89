"""Seeded scripts leave the same files, tensors, best model and resumed step as under the stock Trainer."""

import json
import os
import random
from functools import partial
from pathlib import Path

import peft
import pytest
import torch

from lightning_async_ckpt.format.manifest import MANIFEST
from lightning_async_ckpt.format.styles import FOLDER
from lightning_async_ckpt.huggingface import attach
from tests.integrations.huggingface.jobs import Steps, language_model, make_trainer, weights
from tests.support import assert_same, new_process

pytestmark = pytest.mark.slow


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("--scripts")))


def model_of(kind):
    if kind == "adapter":
        return peft.get_peft_model(language_model(), peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    model = language_model(tie_word_embeddings=kind == "tied")
    if kind == "several files":
        model.save_pretrained = partial(model.save_pretrained, max_shard_size="6KB")
    return model


def draw(seed):
    choose = random.Random(seed).choice
    strategy, has_best = choose(["steps", "steps", "epoch", "best"]), choose([False, True])
    arguments = {"save_strategy": strategy, "save_steps": choose([2, 3]), "max_steps": choose([11, 12])}
    arguments |= {"save_total_limit": choose([None, 1, 2]), "save_only_model": choose([False, False, True])}
    if has_best or strategy == "best":
        arguments |= {"eval_strategy": "epoch" if strategy == "epoch" else "steps", "eval_steps": 1}
        arguments |= {"metric_for_best_model": "loss", "greater_is_better": choose([False, True])}
    arguments |= {"load_best_model_at_end": has_best, "gradient_accumulation_steps": choose([1, 2])}
    return ["tied", "untied", "several files", "adapter"][seed % 4], arguments, choose([7, 8, 10])


def run_script(folder, seed, url, is_attached):
    """It crashes, and is started again. Returns what the script sees, and what it leaves."""
    kind, arguments, crash = draw(seed)
    folder.mkdir(), os.chdir(folder), new_process()
    for steps in (Steps(crash, lambda: 1 / 0), Steps()):
        trainer = make_trainer(steps, model=model_of(kind), **arguments)
        if is_attached:
            attach(trainer, url)
        if steps.at:
            with pytest.raises(ZeroDivisionError):
                trainer.train()
        else:
            trainer.train(resume_from_checkpoint=True)
    trainer.save_model("out/final")
    best = trainer.state.best_model_checkpoint
    root = Path(url or "out")
    files = {str(p.relative_to(root)): content(p) for p in sorted(root.rglob("*")) if p.is_file() and not is_ours(p)}
    return {"steps": steps.seen, "weights": weights(trainer), "best": best and Path(best).name, "files": files}


def is_ours(path):
    return path.name in (MANIFEST, FOLDER.pointer)


def content(path):
    if path.name == "trainer_state.json":
        state = json.loads(path.read_text())
        logs = [{k: v for k, v in log.items() if not k.endswith(("runtime", "second"))} for log in state["log_history"]]
        best = state["best_model_checkpoint"]
        return state | {"log_history": logs, "best_model_checkpoint": best and Path(best).name}
    if path.name == "training_args.bin":
        return torch.load(path, weights_only=False).to_json_string()
    return torch.load(path, weights_only=False) if path.suffix in (".pt", ".pth") else path.read_bytes()


def test_a_script_cannot_tell_the_difference(seed, tmp_path):
    expected = run_script(tmp_path / "stock", seed, None, is_attached=False)
    assert_same(run_script(tmp_path / "ours", seed, "store" if seed % 3 else None, is_attached=True), expected)
    has_several_files = any("model.safetensors.index.json" in name for name in expected["files"])
    assert has_several_files == (draw(seed)[0] == "several files") and expected["steps"][0] > 1

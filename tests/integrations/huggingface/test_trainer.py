"""The script's own saves and loads keep their meaning."""

import json
import os
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file

from lightning_async_ckpt.cli.main import main
from lightning_async_ckpt.core.ticket import Ticket
from lightning_async_ckpt.errors import CheckpointError, CorruptCheckpointError, SettingsError
from lightning_async_ckpt.huggingface import attach
from lightning_async_ckpt.integrations.huggingface.folders import NumberedFolders
from tests.integrations.huggingface.jobs import VOCABULARY, Steps, collate, language_model, make_trainer, weights
from tests.support import assert_same, new_process, part_of

pytestmark = pytest.mark.slow

saving = partial(make_trainer, save_strategy="steps", save_steps=2, collator=collate)


def trained(trainer, *url, resume=None, **settings):
    new_process()
    attach(trainer, *url, **settings)
    trainer.train(resume)
    return trainer


def flip_bit(path):
    data = bytearray(Path(path).read_bytes())
    data[-9] ^= 1
    Path(path).write_bytes(data)


def test_a_url_as_output_dir_gets_folders_that_stock_code_loads_and_our_commands_know(s3, monkeypatch, capsys):
    url = f"{s3.url}/run"
    trainer = trained(saving(output_dir=url, save_total_limit=2), storage_options=s3.options)
    trainer.save_model(), trainer.save_metrics("train", {"loss": 1})
    assert [path.name for path in Path("s3:").rglob("*") if path.is_file() and path.suffix != ".json"] == []
    local = s3.download("run", "copy")
    assert sorted(path.name for path in local.glob("checkpoint-*")) == ["checkpoint-6", "checkpoint-8"]
    assert json.loads((local / "train_results.json").read_text()) == {"loss": 1}
    for folder in (local, local / "checkpoint-8"):
        assert_same(transformers.GPT2LMHeadModel.from_pretrained(folder).state_dict(), trainer.model.state_dict())
    (stock := saving()).train(str(local / "checkpoint-6"))
    assert weights(stock) == weights(trainer)
    assert torch.load(local / "checkpoint-8/training_args.bin", weights_only=False).output_dir == url

    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    assert [main([command, url]) for command in ("ls", "verify", "gc")] == [0, 0, 0]
    assert "checkpoint-6" in capsys.readouterr().out
    assert main(["export", f"{url}/checkpoint-8", "weights.safetensors"]) == 0
    assert load_file("weights.safetensors").keys() == load_file(local / "model.safetensors").keys()

    again = trained(saving(steps := Steps(), output_dir=url), resume=f"{url}/checkpoint-6", storage_options=s3.options)
    again.save_model()
    assert steps.seen == [7, 8] and weights(again) == weights(trainer)
    assert "run/checkpoint-6/optimizer.pt" in s3.keys()


def test_training_goes_on_during_an_upload_and_nothing_is_rotated_before_its_commit(s3):
    seen, gate = [], s3.proxy.hold(part_of("checkpoint-4/optimizer.pt"))

    def look():
        gate.await_request()
        seen.extend(key for key in s3.keys() if key.endswith("trainer_state.json"))
        gate.open()

    trained(saving(Steps(5, look), max_steps=6, save_total_limit=1), s3.url, storage_options=s3.options)
    assert seen == ["checkpoint-2/trainer_state.json"]
    assert [key for key in s3.keys() if key.endswith("trainer_state.json")] == ["checkpoint-6/trainer_state.json"]


def test_rotation_follows_the_order_of_the_saves_and_spares_the_last_best_one_that_is_stored():
    removed = []
    folders = NumberedFolders(SimpleNamespace(remove=removed.append), "/run", "checkpoint-", "")
    tickets = {step: Ticket(step, "save", folders.url(step)) for step in (2, 4, 6, 8)}
    for step, best in ((2, 2), (4, 2), (6, 6), (8, 6)):
        folders.follow(tickets[step], 1, folders.url(best))
    for step, state in ((2, "committed"), (8, "committed"), (6, "failed"), (4, "committed")):
        tickets[step].state = state
        tickets[step].callbacks.pop()(tickets[step])
    assert removed == ["/run/checkpoint-4"]


def test_a_failed_save_ends_the_training_and_removes_nothing():
    with pytest.raises(CheckpointError, match="checkpoint-4"):
        trained(saving(Steps(3, Path("out/checkpoint-4").touch), max_steps=4, save_total_limit=1))
    assert Path("out/checkpoint-2/trainer_state.json").exists()


def test_a_folder_that_is_not_whole_is_never_resumed():
    unbroken = weights(trained(saving(max_steps=10)))
    flip_bit("out/checkpoint-10/model.safetensors")
    os.remove("out/checkpoint-8/scheduler.pt")
    stock = saving(output_dir="stock", max_steps=10)
    stock.train()
    for name, lost in (("checkpoint-6", "optimizer.pt"), ("checkpoint-4", "trainer_state.json")):
        shutil.rmtree(f"out/{name}")
        os.remove(shutil.copytree(f"stock/{name}", f"out/{name}") + f"/{lost}")
    with pytest.raises(CorruptCheckpointError, match="checkpoint-10/model.safetensors"):
        trained(saving(), resume="out/checkpoint-10")
    again = trained(make_trainer(steps := Steps(), max_steps=10, collator=collate), resume=True)
    assert steps.seen[0] == 3 and weights(again) == unbroken


def test_a_last_folder_whose_save_never_ended_means_the_one_before():
    trained(saving(max_steps=4))
    Path("out/checkpoint-6").mkdir(), Path("out/checkpoint-6/config.json").write_text("{}")
    trained(make_trainer(steps := Steps()), resume=transformers.trainer_utils.get_last_checkpoint("out"))
    assert steps.seen[0] == 5


def test_resuming_from_nothing_is_an_error_as_in_stock():
    with pytest.raises(ValueError, match="No valid checkpoint"):
        trained(saving(), "run", resume=True)


@pytest.mark.parametrize("url", [None, "elsewhere"])
def test_a_callback_finds_the_whole_folder_in_on_save(url):
    class Reader(transformers.TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            folder = f"{args.output_dir}/checkpoint-{state.global_step}"
            assert_same(transformers.GPT2LMHeadModel.from_pretrained(folder).state_dict(), model.state_dict())
            read.append(state.global_step)

    read = []
    trained(saving(Reader(), max_steps=4, save_total_limit=1), url)
    assert read == [2, 4] and Path(url or "out", "checkpoint-4/optimizer.pt").exists()


def test_weights_that_a_subclass_swaps_in_for_the_save_are_the_ones_stored():
    class Averaging(transformers.Trainer):
        def _save(self, output_dir, state_dict=None):
            kept = self.model.lm_head.weight.data.clone()
            self.model.lm_head.weight.data.fill_(7)
            super()._save(output_dir, state_dict)
            self.model.lm_head.weight.data.copy_(kept)

    trained(saving(kind=Averaging, max_steps=2))
    assert load_file("out/checkpoint-2/model.safetensors")["transformer.wte.weight"].unique().tolist() == [7]


def test_save_model_writes_a_local_path_in_output_dir_and_its_place_in_the_store():
    attach(trainer := make_trainer(), "run")
    trainer.save_model("out/final"), trainer.save_model("other")
    found = sorted(str(path.parent) for path in Path().rglob("model.safetensors"))
    assert found == ["other", "out/final", "run/final"]


def test_a_model_that_is_saved_under_other_names_gets_all_its_weights_back():
    def experts():
        transformers.set_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_local_experts": 2}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
        return transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=VOCABULARY, **sizes, **heads))

    unbroken = trained(saving(model=experts(), max_steps=4))
    again = trained(make_trainer(model=experts(), max_steps=4, collator=collate), resume="out/checkpoint-2")
    assert weights(again) == weights(unbroken)


def test_trls_trainer_with_an_adapter_resumes_exactly():
    import datasets
    import peft
    import tokenizers
    import trl

    def sft(*callbacks):
        words = tokenizers.models.WordLevel({str(word): word for word in range(VOCABULARY)}, unk_token="1")
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), eos_token="0")
        data = datasets.Dataset.from_dict({"input_ids": [[2 + i, 3, 4 + i, 0] for i in range(8)]})
        usual = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.01}
        config = trl.SFTConfig("out", use_cpu=True, bf16=False, report_to=[], disable_tqdm=True, **usual)
        adapter = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.2, fan_in_fan_out=True)
        keywords = {"processing_class": tokenizer, "peft_config": adapter, "callbacks": list(callbacks)}
        return trl.SFTTrainer(language_model(), config, train_dataset=data, **keywords)

    (stock := sft()).train()
    expected = set(os.listdir("out/checkpoint-4"))
    shutil.rmtree("out")
    with pytest.raises(SystemExit):
        trained(sft(Steps(3)), "run", continuous=True)
    assert weights(trained(sft(steps := Steps()), "run", continuous=True)) == weights(stock) and steps.seen == [4]
    assert {"adapter_model.safetensors", "tokenizer.json"} <= expected <= set(os.listdir("run/checkpoint-4"))
    assert expected <= set(os.listdir("run/continuous-4.ckpt"))
    assert os.listdir("out") == ["README.md"]


@pytest.mark.parametrize("argument", ["save_on_each_node", "enable_jit_checkpoint", "auto_find_batch_size"])
def test_a_set_up_that_is_not_served_is_refused_before_the_first_step(argument):
    trainer = make_trainer(steps := Steps())
    setattr(trainer.args, argument, True)
    with pytest.raises(SettingsError, match=argument):
        trained(trainer, continuous=True)
    assert steps.seen == []


def test_a_subclass_with_a_loop_of_its_own_is_refused_a_continuous_run():
    class OwnLoop(transformers.Trainer):
        def train(self):
            self.training_step(self.model, next(iter(self.get_train_dataloader())))

    attach(trainer := make_trainer(kind=OwnLoop), continuous=True)
    with pytest.raises(SettingsError, match="OwnLoop has a training loop of its own"):
        trainer.train()


def test_continuous_checkpoints_in_output_dir_are_never_pushed_to_the_hub():
    attach(trainer := make_trainer(), continuous=True)
    with pytest.raises(SettingsError, match="to the Hub"):
        trainer.push_to_hub()
    trainer.args.push_to_hub = True
    with pytest.raises(SettingsError, match="to the Hub"):
        trainer.train()


def test_bad_arguments_name_their_cure():
    with pytest.raises(SettingsError, match="takes a transformers.Trainer"):
        attach(language_model())
    with pytest.raises(SettingsError, match="need continuous=True"):
        attach(make_trainer(), keep=5)

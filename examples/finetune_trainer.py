"""Fine-tune distilgpt2 with Hugging Face's Trainer, as a job that may be preempted at any time.

    python examples/finetune_trainer.py s3://my-bucket/gpt

It also runs under `torchrun` and `accelerate launch`. Run it again after any failure, and it continues. The line marked
`# <-` is all that this package adds.
"""

import argparse
import hashlib
import json
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

from lightning_async_ckpt.huggingface import attach

MODEL, LENGTH = "distilbert/distilgpt2", 32


class Report(TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        if state.is_world_process_zero and "loss" in logs:
            print(json.dumps({"step": state.global_step, "loss": logs["loss"]}), flush=True)

    def on_train_end(self, args, state, control, model, **_):
        if state.is_world_process_zero:
            digest = hashlib.sha256()
            for weight in model.parameters():
                digest.update(weight.detach().cpu().numpy())
            print(json.dumps({"weights": digest.hexdigest(), "device": model.device.type}), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--stock", action="store_true", help="leave the package out, and save nothing")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    tokens = torch.tensor(tokenizer(" ".join(" ".join(topics.values()).split()), verbose=False).input_ids)
    data = [{"input_ids": sequence, "labels": sequence} for sequence in tokens.split(LENGTH)[:-1]]
    settings = TrainingArguments(
        max_steps=arguments.steps,
        per_device_train_batch_size=1,
        save_strategy="no",
        logging_steps=1,
        disable_tqdm=True,
        report_to=[],
        use_cpu=not torch.cuda.is_available(),
        full_determinism=True,  # or two unbroken runs on a GPU would differ
    )
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    trainer = Trainer(model, settings, train_dataset=data, processing_class=tokenizer, callbacks=[Report()])
    if not arguments.stock:
        attach(trainer, arguments.url, continuous=True)  # <-
    trainer.train()


if __name__ == "__main__":
    main()

"""Fine-tune distilgpt2 on Python's reference manual, as a job that may be preempted at any time.

    python examples/finetune.py s3://my-bucket/gpt

Run it again after any failure, and it continues. The line marked `# <-` is all that this package adds.
"""

import argparse
import json
from pydoc_data.topics import topics

import lightning as L
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_async_ckpt import ContinuousCheckpoint

MODEL, BATCH, LENGTH = "distilbert/distilgpt2", 2, 48


class LanguageModel(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(MODEL).train()

    def training_step(self, tokens, index):
        return self.model(tokens, labels=tokens).loss

    def on_train_batch_end(self, outputs, tokens, index):
        print(json.dumps({"step": self.global_step, "loss": outputs["loss"].item()}), flush=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-5, fused=True)


def batches(count):
    tokens = AutoTokenizer.from_pretrained(MODEL)(" ".join(" ".join(topics.values()).split()), verbose=False).input_ids
    sequences = torch.tensor(tokens).split(LENGTH)[:-1]
    return torch.utils.data.DataLoader(
        [sequences[i % len(sequences)] for i in range(count * BATCH)], BATCH, shuffle=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--steps", type=int, default=12, help="in an epoch")
    parser.add_argument("--stock", action="store_true", help="leave the package out, and save nothing")
    arguments = parser.parse_args()
    L.seed_everything(0)
    trainer = L.Trainer(
        callbacks=[] if arguments.stock else [ContinuousCheckpoint(arguments.url)],  # <-
        enable_checkpointing=False,
        max_epochs=arguments.epochs,
        devices=1,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(LanguageModel(), batches(arguments.steps))


if __name__ == "__main__":
    main()

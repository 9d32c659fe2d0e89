"""Fine-tune distilgpt2 on Python's reference manual, with a checkpoint after every epoch.

    python examples/finetune.py s3://my-bucket/gpt

Run it again after a crash, and it resumes. The line marked `# <-` is all that this package adds.
"""

import argparse
import json
import time
from pydoc_data.topics import topics

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_async_ckpt import AsyncS3CheckpointIO

MODEL, BATCH, LENGTH = "distilbert/distilgpt2", 2, 48


class LanguageModel(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(MODEL).train()

    def training_step(self, tokens, index):
        torch.manual_seed(self.global_step)  # a checkpoint holds no random state, and dropout needs one
        return self.model(tokens, labels=tokens).loss

    def on_train_batch_end(self, outputs, tokens, index):
        print(json.dumps({"step": self.global_step, "loss": outputs["loss"].item(), "time": time.time()}), flush=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-5, fused=True)


def batches(count):
    tokens = AutoTokenizer.from_pretrained(MODEL)(" ".join(" ".join(topics.values()).split()), verbose=False).input_ids
    sequences = torch.tensor(tokens).split(LENGTH)[:-1]
    return torch.utils.data.DataLoader([sequences[i % len(sequences)] for i in range(count * BATCH)], batch_size=BATCH)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--steps", type=int, default=12, help="in an epoch")
    parser.add_argument("--stock", action="store_true", help="leave the plugin out")
    arguments = parser.parse_args()
    trainer = L.Trainer(
        plugins=[] if arguments.stock else [AsyncS3CheckpointIO()],  # <-
        callbacks=[ModelCheckpoint(arguments.url, filename="last", enable_version_counter=False)],
        max_epochs=arguments.epochs,
        devices=1,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(LanguageModel(), batches(arguments.steps), ckpt_path="last")


if __name__ == "__main__":
    main()

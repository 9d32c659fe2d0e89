"""Train a sharded Hugging Face model that is published, and then write down what its weights are."""

import torch
import transformers
from common import config
from torch.distributed.fsdp import fully_shard

from harness import cpu_deepspeed
from lightning_async_ckpt import Checkpointer
from lightning_async_ckpt.deepspeed import attach

torch.manual_seed(0)
sizes = {"vocab_size": 15, "n_positions": 8, "n_embd": 6, "n_layer": 2, "n_head": 2}
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=1))
batches, policy = list(torch.randint(15, (3, 2, 4))), {"publish": "model", "publish_dtype": "bf16"}


def fsdp():
    torch.distributed.init_process_group("gloo")
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    for part in (*model.transformer.h, model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    with Checkpointer("run", {"gpt": model, "optimizer": optimizer}, **policy) as run:
        for batch in run.continuous(batches, epochs=1):
            model(batch, labels=batch).loss.backward()
            optimizer.step(), optimizer.zero_grad()
    return {name: value.full_tensor() for name, value in model.state_dict().items()}


def zero3():
    import deepspeed

    cpu_deepspeed.prepare()
    buckets = dict.fromkeys(("reduce_bucket_size", "stage3_prefetch_bucket_size"), 1e4)
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0} | buckets
    engine = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), lr=0.1),
        config={"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero},
    )[0]
    for batch in attach(engine, "run").continuous(batches, epochs=1, **policy):
        engine.backward(engine(batch, labels=batch).loss)
        engine.step()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {name: value.clone() for name, value in model.state_dict().items()}


weights = {"fsdp": fsdp, "zero3": zero3}[config["kind"]]()
torch.save(weights, f"weights-{torch.distributed.get_rank()}.pt")

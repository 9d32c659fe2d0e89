"""A script that knows nothing of this package. In its first start, it waits in step 3 until it is told to go on."""

import sys
import time
from pathlib import Path

import torch

from tests.integrations.huggingface.jobs import Steps, make_trainer, weights
from tests.programs.common import say


def hold():
    say("held", 3)
    while not Path("go").exists():
        time.sleep(0.02)


if sys.argv[1] == "trainer":
    trainer = make_trainer(steps := Steps(3, hold), save_strategy="steps", save_steps=2, ddp_backend="gloo")
    trainer.train()
    say("steps", steps.seen), say("weights", weights(trainer))
else:
    from accelerate import Accelerator

    accelerator, net = Accelerator(cpu=True), torch.nn.Linear(2, 2)
    loader = accelerator.prepare(net, torch.optim.AdamW(net.parameters()), torch.utils.data.DataLoader(range(4)))[2]
    for batch in loader:
        if batch == 1:
            accelerator.save_state("state")
    for skip in (lambda: loader, lambda: accelerator.skip_first_batches(loader, 2)):
        accelerator.load_state("state")
        say("batches", [int(batch) for batch in skip()])

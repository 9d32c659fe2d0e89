"""The main job: `python -m harness.gpu_check.job STRATEGY URL first|again`. It prints a digest of its final weights.

"first" trains an unbroken run with stock Lightning, then the same run with the plugin, and is killed in that one.
"again" resumes it.
"""

import hashlib
import os
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack

from harness import ROOT, free_port

EPOCHS, KILL_AFTER_EPOCH = 4, 1


def check(strategy, url, env=None):
    """Raises AssertionError unless the resumed run ends with the unbroken one's weights."""
    said = []
    for turn, status in (("first", -signal.SIGKILL), ("again", 0)):
        place = {"MASTER_PORT": str(free_port()), "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
        command = [sys.executable, "-m", __name__, strategy, url, turn]
        # The pipe closes only when the killed trainer's uploader has finished too.
        done = subprocess.run(command, cwd=ROOT, env=os.environ | place | (env or {}), capture_output=True, text=True)
        assert done.returncode == status, done.stderr[-3000:]
        said += [line.split()[1:] for line in done.stdout.splitlines() if line.startswith("weights ")]
    (start, unbroken), (resumed_at, resumed) = said
    assert start == "0" != resumed_at and resumed == unbroken, said
    return f"killed, resumed at step {resumed_at}, and equal bit for bit"


def train(strategy, url, kill=False):
    import lightning.pytorch as pl
    import torch

    from lightning_async_ckpt import AsyncS3CheckpointIO

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(4)))

        def on_train_start(self):
            self.started_at = self.global_step

        def training_step(self, batch, index):
            if kill and (self.current_epoch, index) == (KILL_AFTER_EPOCH + 1, 2):
                while io.saver.operations.channel.outbox.copying:  # once it is handed over, a save lands
                    threading.Event().wait(0.2)
                os.kill(os.getpid(), signal.SIGKILL)
            return self.net(batch).square().mean()

        def on_train_end(self):
            weights = (getattr(p, "ds_tensor", p).detach().cpu().numpy().tobytes() for p in self.parameters())
            print("weights", self.started_at, hashlib.sha256(b"".join(weights)).hexdigest(), flush=True)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    on_gpu = torch.cuda.is_available()
    width, io = 2048 if on_gpu else 128, url and AsyncS3CheckpointIO(url)
    with ExitStack() as stack:
        if strategy == "deepspeed":
            zero = {"stage": 3, "reduce_bucket_size": 1e7 if on_gpu else 1e5}
            config = {"zero_optimization": zero, "zero_allow_untested_optimizer": True}
            if not on_gpu:
                from harness import cpu_deepspeed

                cpu_deepspeed.allow()
            chosen = pl.strategies.DeepSpeedStrategy(config=config, process_group_backend=None if on_gpu else "gloo")
        if io and not on_gpu:
            from harness.simulated_device import SimulatedDevice, hook_deepspeed

            device = stack.enter_context(SimulatedDevice().installed())
            if strategy == "deepspeed":
                stack.enter_context(hook_deepspeed(device))
        trainer = pl.Trainer(
            accelerator="cuda" if on_gpu else "cpu",
            devices=1,
            strategy=chosen if strategy == "deepspeed" else "auto",
            plugins=[io] if io else [],
            callbacks=[pl.callbacks.ModelCheckpoint(save_last=True)] if io else [],
            enable_checkpointing=bool(io),
            max_epochs=EPOCHS,
            use_distributed_sampler=False,
            deterministic=True,
            logger=False,
            enable_progress_bar=False,
        )
        values = torch.randn(32, width, generator=torch.Generator().manual_seed(0))
        loader = torch.utils.data.DataLoader(values, batch_size=8)
        trainer.fit(Model(), loader, ckpt_path="last" if io else None)


if __name__ == "__main__":
    strategy, url, turn = sys.argv[1:]
    if turn == "first":
        train(strategy, None)
    train(strategy, url, kill=turn == "first")

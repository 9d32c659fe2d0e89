"""Runs a list of fits under DeepSpeed, FSDP or model parallelism in one process, since starting one is slow."""

import contextlib
import os
import signal
from unittest import mock

import lightning.pytorch as pl
import torch

from harness import cpu_deepspeed, cpu_torch  # noqa: F401
from harness.simulated_device import SimulatedDevice, hook_deepspeed
from lightning_async_ckpt import AsyncS3CheckpointIO, CheckpointError, ContinuousCheckpoint
from lightning_async_ckpt.snapshot import device_copy
from lightning_async_ckpt.snapshot.ownership import local_part
from tests.programs.common import config, digest, say


class Model(pl.LightningModule):
    def __init__(self, case=None):
        super().__init__()
        self.case, self.losses = case or {}, {}
        torch.manual_seed(0)
        self.width = width = self.case.get("width", 128)
        self.first, self.middle, self.last = (torch.nn.Linear(width, width) for _ in range(3))
        self.odd, self.tied = torch.nn.Linear(width, 7), torch.nn.Linear(width, width)
        self.register_buffer("seen", torch.zeros(1))
        if "ballast" in self.case:
            self.register_buffer("ballast", torch.ones(self.case["ballast"] << 18))
        if self.case.get("tie"):
            self.tied.weight = self.last.weight
        self.middle.requires_grad_(not self.case.get("frozen"))
        if self.case.get("frozen") and self.case.get("resume"):  # so that only the checkpoint has their values
            for parameter in self.middle.parameters():
                parameter.zero_()
        if self.case.get("moe"):
            from deepspeed.moe.layer import MoE

            self.moe = MoE(128, torch.nn.Linear(128, 128), num_experts=4, ep_size=2, use_rts=False, min_capacity=8)

    def configure_model(self):
        layers = ("first", "middle", "last", "odd", "tied")
        if self.case.get("kind") == "parallel":
            from torch.distributed.fsdp import fully_shard

            for name in layers:
                fully_shard(getattr(self, name), mesh=self.device_mesh["data_parallel"])

    def forward(self, batch):
        hidden = self.first(batch.to(self.first.weight.dtype)).tanh()
        if self.global_step >= self.case.get("middle_from", 0):
            hidden = self.middle(hidden).tanh()
        if self.case.get("moe"):
            hidden = self.moe(hidden)[0]
        return self.odd(self.tied(self.last(hidden))).float().square().mean()

    def on_train_start(self):
        if self.case.get("stage") == 3 and not self.case.get("resume"):
            zero_padding(self.odd.bias, self.global_rank)
        if self.case.get("tell_state"):
            self.losses["state"] = digest(loaded_state(self))

    def training_step(self, batch, index):
        self.seen += 1
        if self.case.get("edit_masters"):
            from deepspeed.utils import safe_get_full_fp32_param, safe_set_full_fp32_param

            for weight in (self.first.weight, self.tied.weight):
                safe_set_full_fp32_param(weight, safe_get_full_fp32_param(weight) * 0.9)
        loss = self(batch)
        self.losses[self.global_step] = loss.item()
        return loss

    def on_train_epoch_end(self):
        if "nan_in" in self.case and (self.global_rank == 1 or self.case["nan_in"] == "buffer"):
            place_for_nan(self, self.case["nan_in"]).data.view(-1)[-1] = torch.nan

    def test_step(self, batch, index):
        self.losses["test"] = self(batch).item()

    def configure_optimizers(self):
        parameters = [parameter for parameter in self.trainer.model.parameters() if parameter.requires_grad]
        if self.case.get("moe"):
            from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split

            parameters = split({"params": parameters, "name": "all"})
        return torch.optim.AdamW(parameters, lr=0.01)


def zero_padding(parameter, rank):
    """DeepSpeed 0.18 saves it uninitialised, so that two runs' files would differ."""
    from deepspeed.utils import safe_get_local_fp32_param

    own = safe_get_local_fp32_param(parameter).data
    own[max(0, parameter.ds_numel - rank * len(own)) :] = 0


def place_for_nan(module, where):
    """A tensor of this rank alone, whose last element is in `where`."""
    if "stage" not in module.case:
        optimizer = module.trainer.optimizers[0]
        weight = next(p for p in reversed(optimizer.param_groups[0]["params"]) if p.numel())
        if where == "buffer":
            return module.seen
        return local_part(weight if where == "weight" else optimizer.state[weight]["exp_avg"])
    from deepspeed.utils import safe_get_local_fp32_param

    if module.case["stage"] == 3:
        return safe_get_local_fp32_param(module.odd.bias if where == "padding" else module.first.weight)
    return module.trainer.model.optimizer.single_partition_of_fp32_groups[0][:1]


def loaded_state(module):
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    if module.case["stage"] < 3:  # DeepSpeed 0.18 would link the state to the parameters only at the first step
        module.trainer.model.optimizer._lazy_init_hp_params_optimizer_state()
    for parameter in (parameter for parameter in module.parameters() if parameter.requires_grad):
        yield safe_get_full_fp32_param(parameter)
        yield from (safe_get_full_optimizer_state(parameter, key) for key in ("exp_avg", "exp_avg_sq"))


class CpuFSDP(pl.strategies.FSDPStrategy):
    """Lightning allows FSDP on GPUs only. Torch runs it on the CPU if told to."""

    def _setup_model(self, model):
        from torch.distributed.fsdp import FullyShardedDataParallel
        from torch.distributed.fsdp._flat_param import FlatParamHandle

        FlatParamHandle.to_cpu = contextlib.nullcontext  # from the CPU, it frees the memory that it then reads
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)


def make_strategy(case, ranks):
    if case.get("kind") == "ddp":
        return "ddp"
    if case.get("kind") == "parallel":
        return pl.strategies.ModelParallelStrategy(ranks, 1, save_distributed_checkpoint=case["sharded"])
    if case.get("kind") == "fsdp":
        return CpuFSDP(state_dict_type="sharded" if case["sharded"] else "full")
    cpu_deepspeed.allow()
    zero = {
        "stage": case["stage"],
        "stage3_param_persistence_threshold": 0,
        "reduce_bucket_size": 1e5,
        "allgather_bucket_size": 1e5,
    }
    if case.get("offload"):
        zero["offload_optimizer"] = {"device": case["offload"]}
    options = {"zero_optimization": zero, "zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    if case.get("precision") == "16-mixed":
        options["fp16"] = {"enabled": True, "initial_scale_power": 4}
    full = case.get("load_full_weights", False)
    return pl.strategies.DeepSpeedStrategy(config=options, process_group_backend="gloo", load_full_weights=full)


class Killer(pl.Callback):
    def __init__(self, step):
        self.step = step

    def on_save_checkpoint(self, trainer, module, checkpoint):
        if trainer.global_step == self.step and trainer.global_rank == 1:
            trainer.strategy.checkpoint_io.wait()
            os.kill(os.getpid(), signal.SIGKILL)


def run(case, ranks):
    os.environ["WORLD_SIZE"] = str(ranks)  # Lightning removes it after each fit
    io = AsyncS3CheckpointIO(**case["plugin"]) if "plugin" in case else None
    checkpoint = pl.callbacks.ModelCheckpoint(
        case.get("dirpath"), **case.get("checkpoint", {"filename": "{step}", "save_top_k": -1})
    )
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy=make_strategy(case, ranks),
        precision=case.get("precision", "32-true"),
        plugins=[io] if io else [],
        callbacks=([checkpoint] if "dirpath" in case else [])
        + ([Killer(case["kill_at"])] if "kill_at" in case else [])
        + ([ContinuousCheckpoint(case["continuous"])] if "continuous" in case else []),
        enable_checkpointing="dirpath" in case,
        max_epochs=case.get("epochs", 3),
        use_distributed_sampler=False,  # so that the number of ranks does not change the gradient
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = Model(case)
    values = torch.randn(16, model.width, generator=torch.Generator().manual_seed(0))
    loader = torch.utils.data.DataLoader(values, batch_size=8)
    if case.get("fit", True):
        unable = mock.patch("lightning_async_ckpt.sharded.deepspeed.format.reshard", return_value=None)
        with unable if case.get("universal") else contextlib.nullcontext():
            trainer.fit(model, loader, ckpt_path=case.get("resume"))
    if "consolidate_to" in case:
        io.save_consolidated(trainer, case["consolidate_to"])
    if "test" in case:
        trainer.test(model, loader, ckpt_path=case["test"], verbose=False)
    return {"losses": model.losses, "buffer": digest([model.seen]), "from": trainer.ckpt_path}


def run_simulated(case, ranks):
    """On the simulated device, in the order `case["device"]`, and `without` one of the package's safeguards."""
    device, said = SimulatedDevice(case["device"]), {}
    stock_save = pl.Trainer.save_checkpoint

    def save(trainer, *arguments, **keywords):
        if "plugin" not in case:
            with device.noticing_offloads():
                return stock_save(trainer, *arguments, **keywords)
        trainer.strategy.checkpoint_io.saver.operations.open().arena.await_warm()
        said["registered"] = said.get("registered", sum(device.registered.values()))
        before = device.offloaded_bytes
        with device.noticing_offloads():
            stock_save(trainer, *arguments, **keywords)
        said["offloaded"] = device.offloaded_bytes - before
        if device.order == "late" and trainer.strategy.checkpoint_io.saver.operations.channel.outbox.copying:
            device.await_background(2)

    with contextlib.ExitStack() as stack:
        stack.enter_context(device.installed())
        stack.enter_context(mock.patch.object(pl.Trainer, "save_checkpoint", save))
        stack.enter_context(mock.patch.object(device_copy, "_BATCH", case.get("batch", 16 << 20)))
        if "stage" in case:
            stack.enter_context(hook_deepspeed(device))
        if "without" in case:
            stack.enter_context(mock.patch(f"lightning_async_ckpt.{case['without']}", lambda *arguments: ()))
        return run(case, ranks) | said | {"drained": device.drained}


if __name__ == "__main__":
    ranks = int(os.environ["WORLD_SIZE"])
    for name, case in config["cases"].items():
        try:
            say(name, (run_simulated if "device" in case else run)(case, ranks))
        except CheckpointError as error:
            if not case.get("may_fail"):
                raise
            say(name, {"error": str(error)})

"""Real jobs on several nodes. The fault campaign has the helpers that die, lag or hold other bytes."""

import os
import time
from dataclasses import replace

import lightning.pytorch as pl
import psutil
import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from torch.optim.optimizer import register_optimizer_step_post_hook

from harness import forks, warm
from harness.proxy import Reply
from lightning_async_ckpt import AsyncS3CheckpointIO, Checkpointer, ContinuousCheckpoint
from lightning_async_ckpt._util.patching import wrap
from lightning_async_ckpt.checkpointer.saving.run import TrainingRun
from lightning_async_ckpt.uploader.together import wire
from tests.faults import helpers
from tests.faults.plan import Plan
from tests.models import QUIET
from tests.support import assert_same

pytestmark = pytest.mark.slow


def assert_shared(nodes):
    parts = [nodes.parts_from(node) for node in range(len(nodes.proxies))]
    assert all(parts) and set(parts[1]) - set(parts[0]), parts


def _train(url, settings):
    if settings.get("spill_dir"):
        settings = {"spill_dir": os.path.abspath(f"tier{os.environ['RANK']}")}
    helpers.train(url, **settings)


@pytest.mark.parametrize("kind, settings", [("minio", {"spill_dir": True}), ("seaweedfs", {"defer": "none"})])
def test_another_node_sends_parts_of_rank_0s_file(request, kind, settings):
    with helpers.cluster(request.getfixturevalue(kind), 2) as nodes:
        nodes.hold_rank_0_until(lambda: nodes.parts_from(1))
        assert nodes.start(_train, nodes.s3.url, settings).wait() == [0, 0], nodes.job.output()
        helpers.check_file(nodes)
        assert_shared(nodes)


def test_a_late_part_that_changes_an_etag_does_not_cost_the_upload(minio):
    helpers.run_trial(replace(Plan.of(0), fault="helper lags"), minio, is_encrypted=True)


def test_a_node_without_access_to_the_store_changes_nothing(minio):
    with helpers.cluster(minio, 2) as nodes:
        nodes.hold_rank_0_until(nodes.proxies[1].spoil(helpers.is_part, Reply(403, "AccessDenied")).copy)
        assert nodes.start(_train, nodes.s3.url, {}).wait() == [0, 0], nodes.job.output()
        helpers.check_file(nodes)


def _train_with_a_late_helper(url):
    if os.environ["RANK"] == "1":
        wrap(TrainingRun, "lend", lambda lend, *rest: time.sleep(wire.PATIENCE_SECONDS + 2) or lend(*rest))
    helpers.train(url)


def test_a_helper_that_rank_0_has_stopped_waiting_for_still_joins_the_upload(minio):
    with helpers.cluster(minio, 2) as nodes:
        nodes.hold_rank_0_until(lambda: nodes.parts_from(1))
        assert nodes.start(_train_with_a_late_helper, nodes.s3.url).wait() == [0, 0], nodes.job.output()
        helpers.check_file(nodes)
        assert_shared(nodes)


def _note_uploaders(url, is_one_node):
    os.environ.update({"GROUP_RANK": "0"} if is_one_node else {"LIGHTNING_ASYNC_CKPT_UPLOAD_TOGETHER": "0"})

    def note(*_):
        forks.note(uploaders=sum("lightning_async_ckpt.uploader" in c.cmdline() for c in psutil.Process().children()))

    register_optimizer_step_post_hook(note)
    helpers.train(url)


@pytest.mark.parametrize("is_one_node", [True, False], ids=["one node", "turned off"])
def test_only_rank_0_has_an_uploader_with(minio, is_one_node):
    with helpers.cluster(minio, 2) as nodes:
        assert nodes.start(_note_uploaders, nodes.s3.url, is_one_node).wait() == [0, 0], nodes.job.output()
        assert [nodes.job.notes("uploaders", rank)[0]["uploaders"] for rank in (0, 1)] == [1, 0]


class Wide(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4)))

    def forward(self, x):
        return {"loss": self.layers(x).square().mean()}

    def training_step(self, batch):
        return self(batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def _fit(url):
    options = {"strategy": "ddp", "num_nodes": 2, "devices": 1, "logger": False, "enable_checkpointing": False}
    trainer = pl.Trainer(callbacks=[ContinuousCheckpoint(url)], max_steps=2, **options | QUIET)
    trainer.fit(model := Wide(), torch.utils.data.DataLoader(torch.randn(8, 1024)))
    if trainer.is_global_zero:
        torch.save({"state_dict": model.state_dict()}, "expected.pt")


def _fabric(url):
    io = AsyncS3CheckpointIO()
    fabric = Fabric(accelerator="cpu", strategy="ddp", devices=1, num_nodes=2, plugins=[io])
    fabric.launch()
    plain = Wide().layers
    model, optimizer = fabric.setup(plain, torch.optim.Adam(plain.parameters()))
    loader = torch.utils.data.DataLoader(torch.randn(2, 1024))
    for batch in io.continuous(fabric, {"model": model, "optimizer": optimizer}, loader, url, epochs=1):
        fabric.backward(model(batch).square().mean())
        optimizer.step()
    if fabric.is_global_zero:
        torch.save({"model": plain.state_dict()}, "expected.pt")


@pytest.mark.parametrize("job", [_fit, _fabric], ids=["Trainer", "Fabric"])
def test_lightning_shares_its_upload_by_default(minio, job):
    with helpers.cluster(minio, 2) as nodes:
        nodes.hold_rank_0_until(lambda: nodes.parts_from(1))
        assert nodes.start(job, nodes.s3.url).wait() == [0, 0], nodes.job.output()
        helpers.check_file(nodes, "continuous-2.ckpt")
        assert_shared(nodes)


def _train_transformer(url):
    import transformers

    from lightning_async_ckpt.huggingface import attach

    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=4096, n_embd=512, n_layer=1, n_head=2))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(4096, (8, 4))]
    options = {"max_steps": 2, "per_device_train_batch_size": 2, "use_cpu": True, "ddp_backend": "gloo"}
    arguments = transformers.TrainingArguments("out", report_to=[], save_strategy="no", **options)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    attach(trainer, url, continuous=True)
    trainer.train()
    if trainer.is_world_process_zero():
        torch.save(trainer.optimizer.state_dict(), "expected.pt")


def test_hugging_faces_trainer_shares_the_files_of_its_folder(minio):
    with helpers.cluster(minio, 2) as nodes, warm.python(warm.TRANSFORMERS):
        nodes.hold_rank_0_until(lambda: nodes.parts_from(1))
        assert nodes.start(_train_transformer, nodes.s3.url).wait() == [0, 0], nodes.job.output()
        assert_shared(nodes)
        (key,) = [key for key in nodes.s3.keys() if key.endswith("/optimizer.pt")]
        assert_same(nodes.s3.load(key), torch.load(nodes.folder / "expected.pt"))


def _save_each_step(url):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = Wide()
    model.frozen = torch.nn.Parameter(torch.rand(4 << 20), requires_grad=False)
    optimizer = torch.optim.Adam(model.layers.parameters())
    with Checkpointer(url, {"model": model, "optimizer": optimizer}, upload_interval=1000, keep=9) as run:
        for _ in range(run.restore(), 4):
            model(torch.rand(1024))["loss"].backward()
            optimizer.step()
            run.intervals.is_due = True
            run.after_step()
            run.wait()
        if dist.get_rank() == 0:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "expected.pt")
        else:
            run.saver.save(model.state_dict(), f"{url}/own.pt")


def test_a_helper_serves_each_save_beside_copied_parts_and_still_has_memory_for_its_own(minio):
    with helpers.cluster(minio, 2) as nodes:
        requests = nodes.proxies[0].requests
        nodes.hold_rank_0_until(lambda: dict(nodes.parts_from(0)).keys() <= dict(nodes.parts_from(1)).keys())
        assert nodes.start(_save_each_step, nodes.s3.url).wait() == [0, 0], nodes.job.output()
        helpers.check_file(nodes, "continuous-4.ckpt")
        assert {f"continuous-{step}.ckpt" for step in (1, 2, 3, 4)} <= dict(nodes.parts_from(1)).keys()
        assert any(request.operation == "UploadPartCopy" for request in requests) and "own.pt" in nodes.s3.keys()

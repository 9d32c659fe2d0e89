"""Real jobs on several nodes. The fault campaign has the helpers that die, lag or hold other bytes."""

import os
from dataclasses import replace

import lightning.pytorch as pl
import psutil
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from harness import forks
from harness.proxy import Reply
from lightning_async_ckpt import ContinuousCheckpoint
from tests.faults import helpers
from tests.faults.plan import Plan
from tests.models import QUIET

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


def test_a_lightning_trainer_shares_its_upload_by_default(minio):
    with helpers.cluster(minio, 2) as nodes:
        nodes.hold_rank_0_until(lambda: nodes.parts_from(1))
        assert nodes.start(_fit, nodes.s3.url).wait() == [0, 0], nodes.job.output()
        helpers.check_file(nodes, "continuous-2.ckpt")
        assert_shared(nodes)

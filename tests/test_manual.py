"""The manual's examples run. Those of the Ray page are in tests/integrations/ray."""

import dataclasses
import json
import re
from pathlib import Path

import botocore.session
import pytest

from harness import ROOT, warm
from lightning_async_ckpt import CheckpointError, Saver, Settings
from lightning_async_ckpt.checkpointer.policies.policy import Policy
from lightning_async_ckpt.cli.main import main
from tests import manual
from tests.support import Ranks, assert_same, state


@pytest.mark.slow
def test_the_readme(s3):
    manual.run_python("README.md", s3)
    assert s3.keys("first/c") == ["first/continuous-16.ckpt"]


@pytest.mark.slow
def test_the_tutorial(s3, monkeypatch):
    manual.run_python("docs/tutorial.md", s3)
    manual.run_commands("docs/tutorial.md", s3, monkeypatch)
    assert Path("runs/demo/continuous-128.ckpt").exists() and Path("weights.safetensors").exists()


@pytest.mark.slow
def test_the_page_on_plain_pytorch(s3):
    manual.run_python("docs/pytorch.md", s3)
    assert s3.load("plain/final.ckpt")["global_step"] == 16 and "steps/continuous-20.ckpt" in s3.keys()


@pytest.mark.slow
def test_the_page_on_tiers(s3):
    manual.run_python("docs/operating/tiers.md", s3)
    assert "tiers/continuous-16.ckpt" in s3.keys() and not list(Path("tier").glob("*.spill"))


@pytest.mark.slow
def test_the_page_on_publishing(s3):
    with warm.python(warm.TRANSFORMERS):
        manual.run_python("docs/operating/publishing.md", s3)
    assert json.loads(Path("latest-model/config.json").read_text())["architectures"] == ["GPT2LMHeadModel"]


@pytest.mark.slow
def test_the_lightning_page_and_the_commands(s3, monkeypatch):
    manual.run_python("docs/lightning.md", s3)
    manual.run_commands("docs/operating/command.md", s3, monkeypatch)
    manual.run_commands("docs/operating/saving.md", s3, monkeypatch)
    assert s3.keys("run/") == ["run/epoch=1-step=16.ckpt", "run/last.ckpt"]
    assert {f"{run}/continuous-16.ckpt" for run in ("spot", "spot-2", "fabric")} <= set(s3.keys())


@pytest.mark.xdist_group("deepspeed")
@pytest.mark.slow
def test_the_deepspeed_page(s3, monkeypatch):
    manual.run_python("docs/deepspeed.md", s3, ranks=1)
    manual.run_commands("docs/deepspeed.md", s3, monkeypatch)
    assert {"zero/last.ckpt/latest", "full.ckpt", "plain/latest", "engine/continuous-16.ckpt/latest"} <= set(s3.keys())
    assert Path("model.safetensors").exists()


@pytest.mark.slow
def test_the_page_on_hugging_face(s3):
    with warm.python(warm.TRANSFORMERS):
        manual.run_python("docs/huggingface.md", s3)
    stored = {"hf/checkpoint-4/model.safetensors", "hf/continuous-8.ckpt/optimizer.pt", "hf/model.safetensors"}
    assert stored | {"accelerate/continuous-16.ckpt/optimizer.bin", "accelerate/last/optimizer.bin"} <= set(s3.keys())


def assume(s3, policy):
    """Options whose credentials can do no more than `policy` allows."""
    keys = {"aws_access_key_id": s3.options["key"], "aws_secret_access_key": s3.options["secret"]}
    sts = botocore.session.Session().create_client("sts", "us-east-1", endpoint_url=s3.server.endpoint, **keys)
    role = {"RoleArn": "arn:aws:iam::0:role/training", "RoleSessionName": "test", "Policy": json.dumps(policy)}
    given = sts.assume_role(**role)["Credentials"]
    return s3.options | {
        "key": given["AccessKeyId"],
        "secret": given["SecretAccessKey"],
        "token": given["SessionToken"],
    }


@pytest.mark.slow
def test_the_iam_policy_is_enough(s3, monkeypatch, capsys):
    (policy,) = manual.blocks("docs/operating/stores.md", "json", s3.name)
    options, url = assume(s3, json.loads(policy)), f"{s3.url}/runs"
    with Saver(Settings.read(storage_options=options)) as saver:
        with pytest.raises(CheckpointError, match="access denied"):
            saver.check(f"{s3.url}/elsewhere")
        saver.check(url)
        saver.save(state(1, 11), f"{url}/a.ckpt")
        saver.link(f"{url}/a.ckpt", f"{url}/b.ckpt")
        saver.remove(f"{url}/a.ckpt")
        assert_same(saver.load(f"{url}/b.ckpt"), state(1, 11))
    with Ranks(2, options) as ranks:
        for seed in (1, 2):
            ranks.commit(f"{url}/sharded.ckpt", seed)
    names = {"key": "AWS_ACCESS_KEY_ID", "secret": "AWS_SECRET_ACCESS_KEY", "token": "AWS_SESSION_TOKEN"}
    for name, value in (s3.env | {names[name]: options[name] for name in names}).items():
        monkeypatch.setenv(name, value)
    assert [main([command, url]) for command in ("ls", "verify", "gc", "doctor")] == [0] * 4
    assert "gc will not" not in capsys.readouterr().out


def test_every_setting_is_described():
    described = re.findall(r"^\| `([a-z_]+)` \|", (ROOT / "docs/reference/settings.md").read_text(), re.MULTILINE)
    assert described == [f.name for kind in (Settings, Policy) for f in dataclasses.fields(kind) if f.name != "given"]


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]

import dataclasses
import math
import sys
from datetime import timedelta

import pytest
import torch
from jsonargparse._parameter_resolvers import get_signature_parameters
from lightning.pytorch.cli import LightningCLI

from lightning_async_ckpt import AsyncS3CheckpointIO, Checkpointer, ContinuousCheckpoint, huggingface
from lightning_async_ckpt.checkpointer.policies.policy import Policy
from lightning_async_ckpt.deepspeed import EngineCheckpoints
from lightning_async_ckpt.errors import SettingsError
from lightning_async_ckpt.lineage.milestones import KeepEvery
from lightning_async_ckpt.ray import RayAsyncReportCallback
from lightning_async_ckpt.settings import PolicyKeywords
from tests import models
from tests.test_public_api import Plain

NAMES = {field.name for field in dataclasses.fields(Policy)} - {"given"}


def test_every_option_is_a_variable_and_keywords_win(monkeypatch):
    values = {
        "overhead": ("0.05", 0.05),
        "upload_interval": ("0", 0),
        "keep": ("'3'", 3),
        "keep_every": ("500", KeepEvery(500)),
        "allow_changes": ("yes", True),
        "hang_timeout": ("1h30m", 5400),
        "publish": ("s3://b/model", "s3://b/model"),
        "publish_interval": ("2 min", 120),
        "publish_dtype": ("BF16", "bfloat16"),
        "watch": ("AWS", "aws"),
        "watch_endpoint": ("127.0.0.1:1/", "http://127.0.0.1:1"),
    }
    assert set(values) == NAMES == set(PolicyKeywords.__annotations__)
    for name, (text, _) in values.items():
        monkeypatch.setenv(f"LIGHTNING_ASYNC_CKPT_{name.upper()}", text)
    assert Policy.read(keep=None) == Policy(**{name: value for name, (_, value) in values.items()})
    own = Policy.read(keep=9, publish="none", publish_dtype=torch.float16)
    assert (own.keep, own.publish, own.publish_dtype) == (9, None, "float16")


@pytest.mark.parametrize(
    "function",
    [
        *(kind.__init__ for kind in (Checkpointer, ContinuousCheckpoint, RayAsyncReportCallback)),
        *(AsyncS3CheckpointIO.continuous, EngineCheckpoints.continuous, huggingface.attach),
    ],
)
def test_editors_and_lightning_cli_see_the_keywords(function):
    assert {each.name for each in get_signature_parameters(function)} >= NAMES


def test_lightning_cli_takes_the_policy(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train"])
    given = {"dirpath": "run", "keep_every": "1h for 1d", "upload_interval": "5m", "hang_timeout": 90}
    callback = {"class_path": "lightning_async_ckpt.ContinuousCheckpoint", "init_args": given}
    trainer = LightningCLI(Plain, args={"trainer": {"callbacks": [callback]}}, run=False).trainer
    (policy,) = (each._policy for each in trainer.callbacks if isinstance(each, ContinuousCheckpoint))
    assert policy == Policy(upload_interval=300, keep_every=KeepEvery.parse("1h for 1d"), hang_timeout=90)


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [
        *((90, 90), ("1e3", 1000), (timedelta(minutes=2), 120), ("90s", 90), ("10 min", 600), ("1h30m", 5400)),
        *(("1 day", 86400), ('"1.5 Hours"\r\n', 5400), ("1h 30m", 5400), ("250ms", 0.25), ("2 weeks", 14 * 86400)),
    ],
)
def test_a_duration_as_people_type_it(typed, seconds):
    policy = Policy.read(upload_interval=typed, hang_timeout=typed, publish_interval=typed)
    assert policy.upload_interval == policy.hang_timeout == policy.publish_interval == seconds


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        *(({"hang_timeout": typed}, "is zero") for typed in (0, "0s")),
        *(({"upload_interval": typed}, "is negative") for typed in (-1, "-5m", timedelta(seconds=-1))),
        *(({"publish_interval": typed}, "not finite") for typed in (math.nan, "inf")),
        *(({"hang_timeout": typed}, "not a number with a unit") for typed in (True, "soon", "1h30", "")),
        ({"publish_interval": "1m0nth"}, "'nth' is no unit"),
        ({"watch": "amazon"}, "'aws' or 'gcp' or 'azure'"),
        ({"watch_endpoint": "http://127.0.0.1:port"}, "an address"),
        ({"publish_dtype": "int8"}, "bfloat16"),
        ({"keep_evry": 1}, "Did you mean keep_every"),
        ({"bandwith": 1}, "Did you mean bandwidth"),
    ],
)
def test_a_bad_keyword_names_the_cause(keywords, message):
    with pytest.raises(SettingsError, match=message):
        Checkpointer("run", {}, **keywords)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"_KEEP": "3"}, "CKPT_KEEP has no effect: this Trainer has no"),
        ({"_KEEP": "3", "": "1"}, "CKPT_KEEP has no effect without continuous"),
        ({"_PUBLISH_DTYPE": "bf16", "": "./run", "_CONTINUOUS": "1"}, "DTYPE has no effect without LIGHTNING"),
        ({"_KEEP": "3", "": "./run", "_CONTINUOUS": "1"}, None),
    ],
)
def test_a_variable_that_can_have_no_effect_says_so(monkeypatch, caplog, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(f"LIGHTNING_ASYNC_CKPT{name}", value)
    models.fit(max_steps=1)
    assert message in caplog.text if message else "no effect" not in caplog.text

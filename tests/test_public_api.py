"""The names that programs may rely on."""

import dataclasses
import inspect
import re
import sys
from importlib import import_module
from pathlib import Path
from typing import get_origin

import pytest
import yaml
from jsonargparse._parameter_resolvers import get_signature_parameters
from lightning.pytorch.cli import LightningCLI
from typing_extensions import NotRequired

import lightning_async_ckpt as package
from harness import ROOT
from lightning_async_ckpt import huggingface
from lightning_async_ckpt.deepspeed import EngineCheckpoints, attach
from lightning_async_ckpt.ray import RayAsyncReportCallback
from lightning_async_ckpt.settings import SettingsKeywords
from tests.models import Model


class Plain(Model):
    def __init__(self):
        super().__init__()


MODULES = {
    "": "AsyncS3CheckpointIO Capture CheckpointError Checkpointer ContinuousCheckpoint CorruptCheckpointError "
    "Ownership Regions Saver Settings Shard Ticket new_run_id",
    ".ray": "RayAsyncReportCallback load_module",
    ".deepspeed": "EngineCheckpoints attach",
    ".huggingface": "AcceleratorCheckpoints TrainerCheckpoints attach",
    ".env.entry_points": "at_startup fabric_callbacks lightning_callbacks ray_runtime_env",
    ".errors": "CancelledError CheckpointError CorruptCheckpointError NoCheckpointError NotFoundError "
    "ObjectChangedError RequestRejectedError SettingsError StoreError TransientStoreError UploadLostError "
    "WaitTimeoutError redact",
}
# Each method, with the arguments that it starts with. "" is a property.
METHODS = {
    package.Saver: {
        "save": "state place step ownership series storage_options",
        "save_shard": "files place shard step ownership started",
        "load": "place map_location weights_only",
        "link": "source place",
        "warm": "place size device",
        "store": "url seconds",
        "wait": "timeout progress",
        "finish": "interrupted quiet progress",
        "join_run": "run_id",
        "add_hook": "hook",
        **dict.fromkeys(("check", "remove", "recover", "settle"), "place"),
        **dict.fromkeys(("fence", "pending", "poll", "close", "uploader_pids"), ""),
    },
    package.AsyncS3CheckpointIO: {
        "save_checkpoint": "checkpoint path storage_options",
        "load_checkpoint": "path map_location weights_only",
        "save_consolidated": "trainer path",
        "load_module": "module_class place",
        "overlapped": "overlap",
        "wait": "timeout",
        **dict.fromkeys(("remove_checkpoint", "overlaps", "redirected", "locate_for_loading"), "path"),
        **dict.fromkeys(("fence", "teardown"), ""),
    },
    package.Checkpointer: {
        "continuous": "loader epochs steps batches_per_step",
        "save": "name",
        **dict.fromkeys(("restore", "after_step", "step", "figures", "save_and_stop", "wait"), ""),
    },
    EngineCheckpoints: {"save_consolidated": "place", "wait": "timeout", "close": ""},
    huggingface.AcceleratorCheckpoints: {"continuous": "loader epochs steps start", "wait": "timeout", "close": ""},
    huggingface.TrainerCheckpoints: dict.fromkeys(("folder", "save_and_stop", "close"), ""),
    package.Ticket: {"wait": "timeout", "summary": "", "speed": ""},
}


@pytest.mark.parametrize("name", MODULES)
def test_each_module_has_its_names(name):
    module, names = import_module(package.__name__ + name), MODULES[name].split()
    assert all(callable(getattr(module, each)) for each in names)
    assert sorted(getattr(module, "__all__", names)) == sorted(names)


@pytest.mark.parametrize("kind", METHODS, ids=lambda kind: kind.__name__)
def test_each_class_has_its_methods(kind):
    for name, arguments in METHODS[kind].items():
        method, expected = getattr(kind, name), arguments.split()
        if expected:
            assert list(inspect.signature(method).parameters)[1 : len(expected) + 1] == expected, name


def test_the_reference_names_all_that_is_exported():
    described = set(re.findall(r"\w+", (ROOT / "docs/reference/api.md").read_text()))
    assert {
        name for module in ("", ".ray", ".deepspeed", ".huggingface") for name in MODULES[module].split()
    } <= described


@pytest.mark.parametrize(
    "function", [package.AsyncS3CheckpointIO.__init__, RayAsyncReportCallback.__init__, attach, huggingface.attach]
)
def test_every_setting_is_a_typed_keyword_without_a_default_of_its_own(function):
    parameters = {each.name: each for each in get_signature_parameters(function)}  # as LightningCLI sees them
    for field in dataclasses.fields(package.Settings):
        assert parameters[field.name].annotation is not inspect.Parameter.empty
        assert parameters[field.name].default in (inspect.Parameter.empty, "default" if field.name == "defer" else None)


def test_older_versions_of_lightning_clis_parser_can_tell_that_no_setting_is_required():
    assert set(map(get_origin, SettingsKeywords.__annotations__.values())) == {NotRequired}


def test_a_misspelt_keyword_names_the_right_one():
    with pytest.raises(package.CheckpointError, match="Did you mean bandwidth"):
        package.AsyncS3CheckpointIO(bandwith=1)


def test_lightning_cli_takes_the_settings(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train"])
    (tmp_path / "config.yaml").write_text(
        "trainer: {plugins: [{class_path: lightning_async_ckpt.AsyncS3CheckpointIO, "
        "init_args: {url: 's3://bucket/run', bandwidth: 50MB, grace: 5}}]}"
    )
    cli = LightningCLI(Plain, args=["--config", "config.yaml"], run=False)
    expected = package.Settings(url="s3://bucket/run", bandwidth=50_000_000, grace=5)
    assert cli.trainer.strategy.checkpoint_io.saver.settings == expected


def test_lightning_cli_lists_the_settings_and_its_printed_config_leaves_them_to_their_variables(monkeypatch, capsys):
    def printed(*args):
        with pytest.raises(SystemExit):
            LightningCLI(Plain, args=list(args), run=False)
        return capsys.readouterr().out

    monkeypatch.setattr(sys, "argv", ["train"])
    plugin = "lightning_async_ckpt.AsyncS3CheckpointIO"
    names = {field.name for field in dataclasses.fields(package.Settings)}
    assert names <= set(
        re.findall(r"--trainer\.plugins\.(?:init_args\.)?(\w+)", printed("--trainer.plugins.help", plugin))
    )

    config = yaml.safe_load(printed("--trainer.plugins", plugin, "--trainer.plugins.grace=5", "--print_config"))
    monkeypatch.setenv("LIGHTNING_ASYNC_CKPT_DEFER", "parameters")
    cli = LightningCLI(Plain, args=config, run=False)
    assert cli.trainer.strategy.checkpoint_io.saver.settings == package.Settings(grace=5, defer="parameters")


def test_the_root_holds_few_files_and_the_tests_mirror_its_folders():
    home = ROOT / package.__name__
    assert len(list(home.glob("*.py"))) <= 7
    folders = {file.parent.relative_to(home) for file in home.rglob("__init__.py")} - {Path()}
    tested = {file.parent.relative_to(ROOT / "tests") for file in ROOT.glob("tests/*/**/test_*.py")}
    assert {folder.parts[0] for folder in folders} <= {folder.parts[0] for folder in tested}
    assert set(map(str, tested - folders)) == {"compatibility", "contract", "faults"}  # which cut across the package

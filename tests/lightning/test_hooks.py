"""The private parts of Lightning that the adapter leans on are where it expects them."""

import inspect
from importlib import import_module

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_async_ckpt import AsyncS3CheckpointIO
from tests.models import fit

PRIVATE = {
    "trainer.connectors.checkpoint_connector._CheckpointConnector": {
        "_select_ckpt_path": ["state_fn", "ckpt_path"],
        "_parse_ckpt_path": ["state_fn", "ckpt_path"],
        "_restore_modules_and_callbacks": ["checkpoint_path"],
        "resume_start": ["checkpoint_path"],
    },
    "trainer.connectors.signal_connector._SignalConnector": {"_slurm_sigusr_handler_fn": ["signum"]},
    "strategies.DeepSpeedStrategy": {"_restore_zero_state": ["ckpt", "strict"]},
    "callbacks.ModelCheckpoint": {
        "_save_checkpoint": ["trainer", "filepath"],
        "_save_last_checkpoint": ["trainer"],
        "_link_checkpoint": ["trainer", "filepath", "linkpath"],
        "_should_remove_checkpoint": ["trainer", "previous", "current"],
    },
}


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_private_methods_have_the_expected_arguments(package):
    for path, methods in PRIVATE.items():
        module, _, name = path.rpartition(".")
        owner = getattr(import_module(f"{package}.{module}"), name)
        for method, expected in methods.items():
            names = [name for name in inspect.signature(getattr(owner, method)).parameters if name != "self"]
            assert names[: len(expected)] == expected, method
    pl = import_module(package)
    assert pl.strategies.FSDPStrategy()._state_dict_type == "full"
    assert pl.strategies.ModelParallelStrategy()._save_distributed_checkpoint
    assert hasattr(pl.callbacks.ModelCheckpoint(), "_fs")


@pytest.mark.filterwarnings("ignore")
def test_a_trainer_without_the_plugin_is_untouched(caplog):
    AsyncS3CheckpointIO()
    made = fit(None, ModelCheckpoint("run", save_last="link"))
    assert [type(callback) for callback in made.callbacks] == [ModelCheckpoint] and "Committed" not in caplog.text

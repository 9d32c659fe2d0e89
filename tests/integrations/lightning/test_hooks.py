"""The private parts of Lightning that the adapter leans on are where it expects them."""

import inspect
import os
import pickle
import sys
from importlib import import_module
from unittest import mock

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_async_ckpt import AsyncS3CheckpointIO, CheckpointError, ContinuousCheckpoint
from lightning_async_ckpt.integrations.lightning import classes, patches
from lightning_async_ckpt.integrations.lightning.model_checkpoint.mixin import ModelCheckpointMixin
from lightning_async_ckpt.integrations.lightning.trainer import signals
from tests.models import Hook, Model, data, fit, trainer

PRIVATE = {
    "trainer.connectors.checkpoint_connector._CheckpointConnector": {
        "_select_ckpt_path": ["state_fn", "ckpt_path"],
        "_parse_ckpt_path": ["state_fn", "ckpt_path"],
        "_restore_modules_and_callbacks": ["checkpoint_path"],
        "resume_start": ["checkpoint_path"],
    },
    "trainer.connectors.signal_connector._SignalConnector": {
        "_slurm_sigusr_handler_fn": ["signum"],
        "_sigterm_notifier_fn": ["signum"],
    },
    "Trainer": {"_run_sanity_check": []},
    "loops._EvaluationLoop": {
        **{name: [] for name in ("setup_data", "on_run_end", "_store_dataloader_outputs", "_on_evaluation_end")},
        **{name: [] for name in ("_on_evaluation_model_eval", "_on_evaluation_model_train")},
        "_evaluation_step": ["batch"],
    },
    "strategies.DeepSpeedStrategy": {"_restore_zero_state": ["ckpt", "strict"]},
    "callbacks.ModelCheckpoint": {
        "_save_checkpoint": ["trainer", "filepath"],
        "_save_last_checkpoint": ["trainer"],
        "_find_last_checkpoints": ["trainer"],
        "_remove_checkpoint": ["trainer", "filepath"],
        "_link_checkpoint": ["trainer", "filepath", "linkpath"],
        "_should_remove_checkpoint": ["trainer", "previous", "current"],
    },
}


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_private_methods_have_the_expected_arguments(package):
    for path, methods in PRIVATE.items():
        module, _, name = path.rpartition(".")
        owner = getattr(import_module(f"{package}.{module}".rstrip(".")), name)
        for method, expected in methods.items():
            names = [name for name in inspect.signature(getattr(owner, method)).parameters if name != "self"]
            assert names[: len(expected)] == expected, method
    pl = import_module(package)
    assert pl.strategies.FSDPStrategy()._state_dict_type == "full"
    assert pl.strategies.ModelParallelStrategy()._save_distributed_checkpoint
    assert hasattr(pl.callbacks.ModelCheckpoint(), "_fs")
    assert "_early_exit" in vars(pl.callbacks.LearningRateFinder()).keys() & vars(pl.callbacks.BatchSizeFinder()).keys()
    assert "self._log_model = " in inspect.getsource(pl.loggers.MLFlowLogger.__init__)


@pytest.mark.parametrize("package", ["lightning.fabric", "lightning_fabric"])
def test_fabrics_private_attributes_are_where_we_expect_them(package):
    strategies = import_module(package).strategies
    assert strategies.FSDPStrategy()._state_dict_type == "sharded"
    assert strategies.ModelParallelStrategy(print)._save_distributed_checkpoint
    assert "self._deepspeed_engine" in inspect.getsource(strategies.DeepSpeedStrategy.__init__)


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_private_attributes_are_where_we_expect_them(package):
    pl = import_module(package)
    made = pl.Trainer(accelerator="cpu", plugins=[io := AsyncS3CheckpointIO()], logger=False)
    assert (
        vars(made.strategy)["_checkpoint_io"] is io and vars(pl.callbacks.ModelCheckpoint())["_enable_version_counter"]
    )
    assert made._checkpoint_connector._loaded_checkpoint == {} and made._checkpoint_connector._hpc_resume_path is None
    # A handler that broadcasts must come with the check that stands in for it.
    broadcasts = "broadcast" in inspect.getsource(made._signal_connector._sigterm_notifier_fn)
    assert signals.checks_for_sigterm(made.fit_loop.epoch_loop) or not broadcasts
    assert "to_run" in inspect.signature(L.Fabric._wrap_with_setup).parameters


LOADER_HOOKS = {"_iterate", "_init", "_next"}  # there once any run of this process has been continuous


def our_functions_in(action):
    called = set()

    def note(frame, event, argument):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("lightning_async_ckpt."):
            called.add(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(None)
    entry_points = {
        "lightning_callbacks",
        "fabric_callbacks",
        "_is_on",
        "check_variable_names",
        "read_toggle",
        "unquoted",
    }
    return called - entry_points - {"<genexpr>", "wrapped", "checkpoint_io_of"}


@pytest.mark.filterwarnings("ignore")
def test_a_trainer_without_the_plugin_is_untouched(caplog):
    AsyncS3CheckpointIO()
    made = trainer(None, ModelCheckpoint("run", save_last="link"))
    ContinuousCheckpoint("another")
    assert our_functions_in(lambda: made.fit(Model(), data())) - {"<listcomp>"} - LOADER_HOOKS == {
        *("_fit", "_searched_by"),
        *("get_filesystem", "backend_of", "scheme"),
        "_select_ckpt_path",
    }
    assert [type(callback) for callback in made.callbacks] == [ModelCheckpoint] and "Committed" not in caplog.text


@pytest.mark.parametrize("strategy", ["auto", L.fabric.strategies.ModelParallelStrategy])
def test_a_fabric_without_the_plugin_is_untouched(strategy):
    def use():
        fabric = L.Fabric(accelerator="cpu", devices=1, strategy=strategy if strategy == "auto" else strategy(print))
        with mock.patch.object(fabric.strategy, "save_checkpoint"), mock.patch.object(fabric, "barrier"):
            fabric.save("x.ckpt", {})
        assert type(fabric) is L.Fabric

    AsyncS3CheckpointIO()
    patches.let_fabric_meet_its_callbacks()  # as after any use of the variable in this process
    assert our_functions_in(use) - {"<listcomp>"} == {"_init_fabric", "_prepare_run_method"}


def test_the_mixin_adds_no_overrides_to_a_subclass_of_model_checkpoint():
    class Own(ModelCheckpoint):
        def _remove_checkpoint(self, trainer, filepath): ...

    classes.mix_in(callback := Own(), ModelCheckpointMixin)
    assert classes.script_overrides(callback, "_remove_checkpoint")
    assert not classes.script_overrides(callback, "_find_last_checkpoints")
    assert not classes.implements(callback, "on_save_checkpoint")


@pytest.mark.filterwarnings("ignore")
def test_a_trainer_that_had_the_plugin_pickles_as_stock_objects():
    pickles = []
    hook = Hook(on_train_end=lambda trainer: pickles.append(pickle.dumps(trainer.checkpoint_callback)))
    made = fit(AsyncS3CheckpointIO(), hook, ModelCheckpoint("run"))
    made.callbacks.remove(hook)
    assert b"async_ckpt" not in pickles[0].replace(os.getcwd().encode(), b"")
    assert type(pickle.loads(pickles[0])) is type(made.checkpoint_callback) is ModelCheckpoint
    assert type(pickle.loads(pickle.dumps(made))) is L.Trainer


def test_a_failure_while_wrapping_is_met_again(monkeypatch):
    monkeypatch.setattr(patches, "_wrapped", set())
    monkeypatch.setattr(patches, "wrap", mock.Mock(side_effect=CheckpointError("it has moved")))
    for _ in range(2):
        with pytest.raises(CheckpointError, match="it has moved"):
            AsyncS3CheckpointIO()


@pytest.mark.filterwarnings("ignore")
def test_the_loops_private_parts_are_where_we_expect_them():
    def look(made):
        loop, fetcher = made.fit_loop, made.fit_loop._data_fetcher
        assert (fetcher.fetched, fetcher.length, fetcher.batches, fetcher.prefetch_batches) == (0, 4, [], 1)
        assert loop._combined_loader.flattened and callable(loop._load_combined_loader_states)
        assert callable(loop.on_iteration_done) and isinstance(loop.epoch_loop._should_check_val_fx(fetcher), bool)

    fit(None, Hook(on_train_start=look), max_epochs=1)
    wrapped = L.Fabric(accelerator="cpu").setup_dataloaders(loader := data())
    assert wrapped._dataloader is loader and wrapped._device == torch.device("cpu")

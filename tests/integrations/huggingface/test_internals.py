"""The private names of transformers and Accelerate are still there."""

import inspect
import subprocess
import sys
from importlib import import_module

import pytest
import transformers
from accelerate import Accelerator
from safetensors.torch import save_file

from lightning_async_ckpt.integrations.huggingface import internals
from tests.integrations.huggingface.jobs import make_trainer

ARGUMENTS = {
    internals.SAVE: "model trial",
    internals.PUSH: "checkpoint_folder",
    internals.LOAD_BEST: "",
    internals.LOAD_RNG: "checkpoint",
    internals.AFTER_LOAD: "load_result",
    internals.INIT_STATE: "max_steps",
    internals.EVALUATE: "trial",
    internals.FINALIZE: "trial",
    internals.LOG_EVALUATE_SAVE: "tr_loss grad_norm model trial epoch ignore_keys_for_eval start_time learning_rate",
    internals.RUN_EPOCH: "model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial "
    "ignore_keys_for_eval start_time",
    **dict.fromkeys(internals.SAVE_STEPS[1:], "output_dir"),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_the_trainers_methods_have_their_arguments(name):
    expected = ARGUMENTS[name].split()
    assert list(inspect.signature(getattr(transformers.Trainer, name)).parameters)[1 : len(expected) + 1] == expected


def test_each_library_still_binds_the_writer_of_safetensors_under_its_name():
    assert {getattr(import_module(module), name) for module, name in internals.SAFETENSORS_WRITERS.items()} == {
        save_file
    }


def test_the_attributes_and_module_names_are_there():
    source = inspect.getsource(transformers.Trainer)
    assert all(name in source for name in ("self._tr_loss", "._globalstep_last_logged", "self._eval_dataloaders"))
    assert " sort_checkpoints(" in source and callable(getattr(*internals.batch_skipper(make_trainer())))
    assert isinstance(transformers.utils.logging._tqdm_active, bool)
    accelerator = Accelerator(cpu=True)
    assert not any(
        internals.prepared(accelerator, kind)() for kind in ("models", "optimizers", "schedulers", "dataloaders")
    )
    accelerator.register_save_state_pre_hook(print)
    assert internals.has_save_hooks(accelerator)


def test_a_logger_is_waited_for_only_if_it_uploads_checkpoints():
    loggers = import_module("transformers.integrations.integration_utils")
    for name in internals.UPLOAD_SWITCHES.keys() & vars(loggers).keys():
        kind, trainer, switch = getattr(loggers, name), make_trainer(), internals.UPLOAD_SWITCHES[name]
        assert f"self.{switch}" in inspect.getsource(kind.on_save)
        trainer.add_callback(logger := object.__new__(kind))
        for value, readers in ((False, []), ("end", []), ("checkpoint", [name])):
            setattr(logger, switch, value)
            assert internals.folder_readers(trainer) == readers


@pytest.mark.slow
def test_it_imports_no_lightning_and_no_other_framework():
    code = "import sys, lightning_async_ckpt.huggingface; print(*{'lightning', 'deepspeed', 'ray'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"

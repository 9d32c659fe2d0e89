"""A restarted Trainer goes on with its log."""

import os

import mlflow
import pytest
from transformers import integrations

from tests.integrations.huggingface.test_continuous import start
from tests.support import offline_wandb

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def test_tensorboard_stays_in_its_folder(monkeypatch):
    names = iter(("first", "second"))
    monkeypatch.setattr(integrations.integration_utils, "default_logdir", lambda: next(names))
    for at in (2, None):
        start(at=at, more=[callback := integrations.TensorBoardCallback()])
        assert os.path.basename(callback.logging_dir) == "first"


def test_mlflow_goes_on_in_its_run_unless_that_is_gone(tmp_path, monkeypatch):
    def run_of(at, **arguments):
        start(at=at, more=[integrations.MLflowCallback()], logging_steps=1, **arguments)
        run = mlflow.last_active_run()
        mlflow.flush_async_logging(), mlflow.end_run()
        return run.info.run_id

    monkeypatch.setattr(os, "environ", os.environ | {"MLFLOW_ALLOW_FILE_STORE": "true"})
    mlflow.set_tracking_uri(f"file:{tmp_path}/mlruns")
    try:
        first, client = run_of(2), mlflow.MlflowClient()
        assert run_of(4, save_total_limit=7) == first
        assert sorted(each.step for each in client.get_metric_history(first, "loss")) == [1, 2, 3]
        client.delete_run(first)
        assert run_of(None) != first
    finally:
        mlflow.set_tracking_uri(None)


def test_wandb_goes_on_in_its_run(tmp_path, monkeypatch):
    ids = []
    with offline_wandb(tmp_path, monkeypatch) as wandb:
        for url, at in (("run", 2), ("run", None), ("other", None)):
            start(url, at, more=[integrations.WandbCallback()])
            ids.append(wandb.run.id)
            wandb.finish()
    assert ids[0] == ids[1] != ids[2]

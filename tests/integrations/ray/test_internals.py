import dataclasses
import inspect

import pytest
from ray.train.v2._internal.constants import CHECKPOINT_MANAGER_SNAPSHOT_FILENAME
from ray.train.v2._internal.execution.context import TrainContext, TrainRunContext
from ray.train.v2._internal.execution.storage import StorageContext

from lightning_async_ckpt import CheckpointError
from lightning_async_ckpt.cli.rollback import RAYS_LIST
from lightning_async_ckpt.integrations.ray import internals
from lightning_async_ckpt.ray import RayAsyncReportCallback


def test_rays_private_names_are_where_we_expect_them():
    assert {"current_report_index", "report_call_index"} <= {field.name for field in dataclasses.fields(TrainContext)}
    amended = {
        "metrics",
        "checkpoint",
        "checkpoint_upload_mode",
        "checkpoint_upload_fn",
        "delete_local_checkpoint_after_upload",
    }
    assert amended <= set(inspect.signature(TrainContext.report).parameters)
    assert len(inspect.signature(StorageContext.persist_current_checkpoint).parameters) == 3
    assert list(inspect.signature(TrainContext._upload_checkpoint).parameters)[2:4] == ["metrics", "checkpoint"]
    assert internals.worker_state() is None
    assert "train_run_context" in TrainContext.__dataclass_fields__ and "run_config" in TrainRunContext.__annotations__
    assert RAYS_LIST == CHECKPOINT_MANAGER_SNAPSHOT_FILENAME


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "only inside the training function"),
        ({"every_n_epochs": 0}, "from 1"),
        ({"bandwith": 1}, "Did you mean bandwidth"),
    ],
)
def test_a_misused_callback_names_the_cure(arguments, message):
    with pytest.raises(CheckpointError, match=message):
        RayAsyncReportCallback(**arguments)

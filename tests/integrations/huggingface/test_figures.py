"""Loggers get goodput and the work at risk, and nothing else sees them."""

import torch
import transformers
from accelerate import Accelerator
from accelerate.tracking import GeneralTracker
from transformers.integrations import TensorBoardCallback

from lightning_async_ckpt.huggingface import attach
from tests.integrations.huggingface.jobs import make_trainer


def test_the_trainers_integrations_get_the_figures_and_its_history_does_not():
    class Own(transformers.TrainerCallback):
        def __init__(self):
            self.tb_writer, self.seen = None, []

        def on_log(self, args, state, control, logs, **_):
            self.seen.append((state.global_step, logs.get("checkpoint/steps_at_risk")))

    class Integration(Own, TensorBoardCallback):
        def on_train_begin(self, *arguments, **keywords):
            """It opens no writer."""

    made = make_trainer(own := Own(), integration := Integration(), max_steps=6)
    checkpoints = attach(made, "run", continuous=True, upload_interval=3600)
    made.train(), checkpoints.close()
    assert [pair for pair in integration.seen if pair[1]] == [(3, 3), (6, 6)]
    assert own.seen == [(3, None), (6, None), (6, None)] and "checkpoint/" not in str(made.state.log_history)


def test_accelerates_trackers_get_the_figures_with_the_scripts_own_values():
    class Tracker(GeneralTracker):
        name, requires_logging_directory, tracker = "own", False, None

        def log(self, values, step):
            seen.append((step, values["loss"], values.get("checkpoint/steps_at_risk"), "checkpoint/goodput" in values))

    made, net, seen = Accelerator(cpu=True, log_with=Tracker()), torch.nn.Linear(4, 4), []
    made.init_trackers("project")
    net, loader = made.prepare(net, torch.utils.data.DataLoader([0, 1]))
    checkpoints = attach(made, "run", upload_interval=3600)
    for batch in checkpoints.continuous(loader, epochs=1):
        made.log({"loss": 0.5}, step=10 * int(batch))
    checkpoints.close()
    assert seen == [(0, 0.5, 0, True), (10, 0.5, 1, True)]

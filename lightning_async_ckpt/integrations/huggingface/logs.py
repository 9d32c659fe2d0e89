"""The Trainer's TensorBoard, W&B and MLflow callbacks go on with the log that the run has."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning_async_ckpt._util.patching import shadowed, wrap
from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt.checkpointer.record.attempt import Attempt
from lightning_async_ckpt.errors import redact

Begin = Callable[[], object]  # the callback's own `on_train_begin`


def _tensorboard(callback: Any, begin: Begin, earlier: str | None) -> str | None:
    is_unnamed = callback.logging_dir is None and callback.tb_writer is None
    if is_unnamed:  # it would choose a folder by the time and the host
        callback.logging_dir = earlier
    begin()
    return redact(callback.logging_dir) if is_unnamed else None


def _wandb(callback: Any, begin: Begin, earlier: str | None) -> str | None:
    import wandb

    if wandb.run is not None or any(map(os.environ.get, ("WANDB_RUN_ID", "WANDB_RESUME"))):
        earlier = None
    with shadowed(wandb, init=partial(_go_on, wandb.init, {"id": earlier, "resume": "allow"} if earlier else {})):
        begin()
    return str(wandb.run.id) if wandb.run else None


def _mlflow(callback: Any, begin: Begin, earlier: str | None) -> str | None:
    import mlflow

    keywords = {"run_id": earlier} if earlier and not os.environ.get("MLFLOW_RUN_ID") else {}
    with shadowed(mlflow, start_run=partial(_go_on, mlflow.start_run, keywords)):
        begin()
    return str(run.info.run_id) if (run := mlflow.active_run()) else None


def _go_on(start: Callable[..., Any], earlier: dict[str, Any], *arguments: Any, **keywords: Any) -> Any:
    if earlier:
        try:
            return start(*arguments, **earlier | keywords)
        except Exception as error:  # the service's own, which may have lost that run
            log.warning("%s", redact(f"The log cannot go on in run {next(iter(earlier.values()))}: {error}"))
    return start(*arguments, **keywords)


_KINDS = {"TensorBoardCallback": _tensorboard, "WandbCallback": _wandb, "MLflowCallback": _mlflow}


def continue_logs(callbacks: Iterable[Any], attempt: Attempt, undoing: ExitStack) -> None:
    """On rank 0, ahead of `on_train_begin`."""

    def on_train_begin(kind: str, callback: Any, stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
        begin = partial(stock, *arguments, **keywords)
        attempt.note(kind, _KINDS[kind](callback, begin, attempt.last_note(kind)))

    for callback in callbacks:
        if (kind := type(callback).__name__) in _KINDS:
            undoing.callback(wrap(callback, "on_train_begin", partial(on_train_begin, kind, callback)))

"""Every use of Ray's private API. tests/integrations/ray/test_internals.py fails when one of them moves."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from ray.train.v2._internal.execution import context

from lightning_async_ckpt._util.patching import wrap
from lightning_async_ckpt.errors import NotFiniteError

Report = dict[str, Any]
_MARK = "_async_checkpoints"


def worker_state() -> dict[str, Any] | None:
    """A place for notes that lasts for one attempt of one worker; None outside a Ray Train worker."""
    try:
        current = context.get_train_context()
    except RuntimeError:
        return None
    state: dict[str, Any] = vars(current).setdefault(_MARK, {})
    return state


def has_unregistered_reports() -> bool:
    current = context.get_train_context()
    return bool(current.current_report_index < current.report_call_index)


def num_to_keep() -> int | None:
    limit: int | None = context.get_train_context().train_run_context.run_config.checkpoint_config.num_to_keep
    return limit


def persist(checkpoint: Any, name: str) -> Any:
    """Ray's own upload of a local directory."""
    return context.get_train_context().get_storage().persist_current_checkpoint(checkpoint, name)


def amend_reports(amend: Callable[[Report], None]) -> None:
    """Let `amend` change the arguments of every `ray.train.report` of this attempt, however it was imported."""
    _wrap_report()
    state = worker_state()
    assert state is not None
    state.setdefault("amenders", {})[amend.__qualname__] = amend


@cache
def _wrap_report() -> None:
    def report(original: Callable[..., None], current: Any, *arguments: Any, **keywords: Any) -> None:
        bound = inspect.signature(original).bind(current, *arguments, **keywords)
        bound.apply_defaults()
        for amend in vars(current).get(_MARK, {}).get("amenders", {}).values():
            amend(bound.arguments)
        original(*bound.args, **bound.kwargs)

    def upload(original: Callable[..., Any], current: Any, name: str, metrics: Any, *rest: Any, **keywords: Any) -> Any:
        try:
            return original(current, name, metrics, *rest, **keywords)
        except NotFiniteError:  # a report cannot be withdrawn, but it can go without its checkpoint
            return original(current, name, metrics)

    wrap(context.TrainContext, "report", report)
    wrap(context.TrainContext, "_upload_checkpoint", upload)

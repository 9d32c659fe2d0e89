"""Reading `best_model_path`, or another of ModelCheckpoint's paths, waits until the file there is committed.

The one exception is ModelCheckpoint's own code, which keeps its books while files upload. So each of its methods turns
the waiting off, and it is turned on again wherever they call the script's code.
"""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from ..classes import is_library

_reads_wait = ContextVar("reads_wait", default=True)


class AwaitedPaths:
    """An attribute of ModelCheckpoint that holds a path, or a dict of them."""

    def __init__(self, only_under_the_variable: bool = False) -> None:
        self._only_under_the_variable = only_under_the_variable

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, callback: Any, value: Any) -> None:
        vars(callback)[self._name] = value

    def __get__(self, callback: Any, owner: type | None = None) -> Any:
        if callback is None:
            return self
        value, io = vars(callback)[self._name], vars(callback).get("_plugin")
        may_wait = value and io and _reads_wait.get() and io.saver.pending()
        if may_wait and (io.toggled or not self._only_under_the_variable):
            for path in value if isinstance(value, dict) else [value]:
                io.saver.operations.await_path(io.saver.access.locate(path))
        return value


def with_reads(function: Callable[..., Any], *, waiting: bool) -> Callable[..., Any]:
    """`function`, during which reading a path waits, or does not."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        token = _reads_wait.set(waiting)
        try:
            return function(*arguments, **keywords)
        finally:
            _reads_wait.reset(token)

    vars(call)["reads_wait"] = waiting
    return call


def mark_methods(kind: type) -> None:
    """Of a ModelCheckpoint class: reads wait in the script's methods, and not in Lightning's or ours."""
    for name in dir(kind):
        method = inspect.getattr_static(kind, name)
        if not inspect.isfunction(method) or name.startswith("__") or hasattr(method, "reads_wait"):
            continue
        if not method.__qualname__.startswith("Callback."):  # an empty hook must not look like an override
            setattr(kind, name, with_reads(method, waiting=not is_library(method.__module__)))

"""Wrap and shadow other libraries' methods, where they offer no hook."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..errors import CheckpointError

_ABSENT = object()


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> Callable[[], None]:
    """Make `owner.name(...)` call `wrapper(original, ...)`. On a class, `self` comes next. Returns the undoing."""
    original = getattr(owner, name, None)
    if original is None:
        raise CheckpointError(
            f"{getattr(owner, '__name__', type(owner).__name__)} has no {name} in this version of its library, which "
            "lightning-async-ckpt does not support. Install a version in the range that the package declares."
        )

    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    undo = functools.partial(_restore, owner, name, vars(owner).get(name, _ABSENT))
    setattr(owner, name, wrapped)
    return undo


@contextmanager
def shadowed(owner: Any, **attributes: Any) -> Iterator[None]:
    """Give an object or module other attributes for the length of the block."""
    before = {name: vars(owner).get(name, _ABSENT) for name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name, value in before.items():
            _restore(owner, name, value)


def _restore(owner: Any, name: str, value: Any) -> None:
    if value is _ABSENT:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = value

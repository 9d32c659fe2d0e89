"""Wrap and shadow other libraries' methods, where they offer no hook."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .errors import CheckpointError

_ABSENT = object()


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Make `owner.name(...)` call `wrapper(original, ...)`. On a class, `self` comes next."""
    original = getattr(owner, name, None)
    if original is None:
        raise CheckpointError(
            f"{getattr(owner, '__name__', type(owner).__name__)} has no {name} in this version of its library, which "
            "lightning-async-ckpt does not support. Install a version in the range that the package declares."
        )

    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod) and isinstance(owner, type)
    setattr(owner, name, staticmethod(wrapped) if is_static else wrapped)


@contextmanager
def shadowed(owner: Any, **attributes: Any) -> Iterator[None]:
    """Give an object or module other attributes for the length of the block."""
    before = {name: vars(owner).get(name, _ABSENT) for name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                del vars(owner)[name]
            else:
                vars(owner)[name] = value

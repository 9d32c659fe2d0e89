"""Keep a signal handler that saves out of the middle of a save, a fence or a poll, where it would deadlock."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

_depth = 0
_postponed: list[Callable[[], object]] = []


@contextmanager
def section() -> Iterator[None]:
    global _depth
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1
        while _postponed and not _depth:
            _postponed.pop(0)()


def run_outside(action: Callable[[], object]) -> None:
    """Now, or at the end of the section that is running."""
    if _depth:
        _postponed.append(action)
    else:
        action()

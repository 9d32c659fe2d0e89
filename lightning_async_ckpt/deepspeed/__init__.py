"""The adapter for DeepSpeed engines, with or without Lightning."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .standalone import EngineCheckpoints, attach

__all__ = ["EngineCheckpoints", "attach"]


def __getattr__(name: str) -> Any:
    # Late, so that `export` can use this package where DeepSpeed is not installed.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import standalone

    return getattr(standalone, name)

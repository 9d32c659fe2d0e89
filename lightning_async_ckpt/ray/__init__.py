"""The adapter for Ray Train."""

from .callback import RayAsyncReportCallback
from .results import load_module

__all__ = ["RayAsyncReportCallback", "load_module"]

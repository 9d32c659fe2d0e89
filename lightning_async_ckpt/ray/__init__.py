"""The adapter for Ray Train."""

from .callback import RayAsyncReportCallback

__all__ = ["RayAsyncReportCallback"]

"""For Ray Train with Lightning."""

from .integrations.ray.callback import RayAsyncReportCallback
from .integrations.ray.results import load_module

__all__ = ["RayAsyncReportCallback", "load_module"]

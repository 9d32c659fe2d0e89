"""For Ray Train with Lightning."""

from .integrations.lightning.ray.callback import RayAsyncReportCallback
from .integrations.lightning.ray.results import load_module

__all__ = ["RayAsyncReportCallback", "load_module"]

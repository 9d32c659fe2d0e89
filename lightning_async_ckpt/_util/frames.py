"""Where another thread is."""

import sys
from types import FrameType

from .memory import without_collections


def frame_of(thread: int) -> FrameType | None:
    # Early releases of Python 3.11 deadlock if a collection starts in this call and frees a `threading.local`.
    with without_collections():
        return sys._current_frames().get(thread)

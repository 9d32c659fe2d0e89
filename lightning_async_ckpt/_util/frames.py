"""Where another thread is."""

import gc
import sys
from types import FrameType


def frame_of(thread: int) -> FrameType | None:
    # Early releases of Python 3.11 deadlock if a collection starts in this call and frees a `threading.local`.
    if was_enabled := gc.isenabled():
        gc.disable()
    try:
        return sys._current_frames().get(thread)
    finally:
        if was_enabled:
            gc.enable()

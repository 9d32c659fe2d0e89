"""Where this process's threads stand."""

import threading
import traceback
from collections import defaultdict
from types import FrameType

from lightning_async_ckpt._util.frames import frame_of


def frames(thread: int) -> list[tuple[FrameType, int]]:
    """Each with its line, the innermost first."""
    innermost = frame_of(thread)
    return list(traceback.walk_stack(innermost)) if innermost else []


def describe(first: int) -> str:
    """Those of the thread `first`, and then the others. It shows no source lines, which may hold a credential."""
    names: dict[str, list[str]] = defaultdict(list)
    for thread in sorted(threading.enumerate(), key=lambda thread: thread.ident != first):
        if thread.ident and thread is not threading.current_thread():
            calls = ((frame.f_code, line) for frame, line in reversed(frames(thread.ident)))
            stack = "".join(f'\n  File "{code.co_filename}", line {line}, in {code.co_name}' for code, line in calls)
            names[stack].append(thread.name + ", which trains" * (thread.ident == first))
    return "\n".join(f"Thread {', '.join(alike)}:{stack}" for stack, alike in names.items())

"""Wrappers for Lightning's own launchers, which would lose a notice, or kill a rank that is acting on one."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch.multiprocessing.spawn import ProcessExitedException

from lightning_async_ckpt._util.signal_handlers import EXIT_STATUS, Handlers, is_main_thread
from lightning_async_ckpt.checkpointer.notices import launchers
from lightning_async_ckpt.checkpointer.notices.notice import notice_signals

_LAST_RANK_SECONDS = 5.0  # the ranks learn of the commit in one collective, and leave together


def note_ranks(original: Callable[..., None], observer: Any) -> None:
    """Wraps the thread with which rank 0 watches the ranks that it has started."""
    launchers.started_ranks[:] = observer._child_processes
    original(observer)


def check_ranks(original: Callable[..., bool], observer: Any) -> bool:
    """It kills all ranks once one has a status other than 0. Returns whether its watch is over."""
    has_one_left = any(rank.poll() == EXIT_STATUS for rank in observer._child_processes)
    return launchers.has_left.wait(_LAST_RANK_SECONDS if has_one_left else 0) or original(observer)


@contextmanager
def passing_notices_on(requeue_signal: int | None) -> Iterator[None]:
    """In the parent of spawned ranks. It waits for their commit, and then exits as they did."""
    others, heard = set(multiprocessing.active_children()), []

    def pass_on(number: int) -> None:
        heard.append(number)
        if not (ranks := set(multiprocessing.active_children()) - others) and len(heard) == 1:
            raise SystemExit(EXIT_STATUS)
        for rank in ranks:
            with suppress(ProcessLookupError):
                os.kill(rank.pid, number)  # type: ignore[arg-type]

    handlers = Handlers(pass_on)
    for number in (*notice_signals(), requeue_signal):
        if number and is_main_thread():
            handlers.take(number)
    try:
        yield
    except ProcessExitedException as error:
        # A rank that was still starting has died of the signal itself.
        if heard or error.exit_code == EXIT_STATUS:
            raise SystemExit(EXIT_STATUS) from None
        raise
    finally:
        handlers.restore()

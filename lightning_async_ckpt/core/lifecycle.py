"""What outlives one saver: a channel that is kept warm for a moment, and the process's exit and forks."""

import atexit
import concurrent.futures.thread  # noqa: F401  # so that its exit hook runs after ours
import ctypes
import os
import sys
import threading
import weakref
from dataclasses import replace
from typing import Any, Protocol

from .._util.reporting import log
from ..errors import CheckpointError
from ..settings import Settings
from ..uploader.client import Hosting
from .channel import Channel
from .ticket import Ticket

WARM_SECONDS = 10.0


class _Saver(Protocol):
    def pending(self) -> list[Ticket]: ...

    def uploader_pids(self) -> list[int]: ...

    def finish(self, interrupted: bool = False, quiet: bool = False) -> None: ...

    def _reset(self) -> None: ...


_savers: "weakref.WeakSet[Any]" = weakref.WeakSet()
_channels: "weakref.WeakKeyDictionary[Channel, object]" = weakref.WeakKeyDictionary()  # and what each was made for
_inherited: list[Channel] = []
_parked: list[tuple[Channel, threading.Timer]] = []


def follow(saver: _Saver) -> None:
    _savers.add(saver)


def open_channel(settings: Settings, sharers: int, hosting: Hosting) -> Channel:
    """The parked channel if it suits: then neither the uploader's start nor cold pages hold up the save."""
    settings = replace(settings, url=None, storage_options=None, filesystem=None)
    purpose = (settings, sharers, hosting, dict(os.environ))
    channel = _unpark()
    if channel and _channels.get(channel) == purpose:
        return channel
    if channel:
        close_channel(channel)
    _channels[channel := Channel(settings, sharers, hosting)] = purpose
    return channel


def close_channel(channel: Channel, timeout: float = 10.0) -> None:
    _channels.pop(channel, None)
    channel.close(timeout)


def park(channel: Channel) -> None:
    """Keep an idle channel for `WARM_SECONDS`."""
    close_parked()
    timer = threading.Timer(WARM_SECONDS, close_parked)
    timer.daemon, channel.on_event = True, lambda event: None
    _parked.append((channel, timer))
    timer.start()


def close_parked() -> None:
    if channel := _unpark():
        close_channel(channel)


def _unpark() -> Channel | None:
    try:
        channel, timer = _parked.pop()
    except IndexError:
        return None
    timer.cancel()
    return channel


def _exit_cause() -> BaseException | None:
    return getattr(sys, "last_value", None)


def _finish_thread_uploads() -> None:
    """By the time of `atexit`, Python starts no threads and its pools take no work."""
    for saver in list(_savers):
        if saver.pending() and not saver.uploader_pids():
            _finish(saver)


def _finish_at_exit() -> None:
    for saver in list(_savers):
        _finish(saver)
    close_parked()


def _finish(saver: _Saver) -> None:
    cause = _exit_cause()
    try:
        saver.finish(isinstance(cause, KeyboardInterrupt), quiet=cause is not None and not hasattr(sys, "ps1"))
    except CheckpointError as error:
        log.error("%s", error)
        # An exception here would leave the status at 0, and `os._exit` would skip the other exit handlers.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


def _forget_in_child() -> None:
    # Kept for good: collecting an arena would unmap addresses that are the child's own by then.
    _inherited.extend(_channels)
    for channel in list(_channels):
        channel.disown()
    _channels.clear()
    _parked.clear()
    for saver in list(_savers):
        saver._reset()


atexit.register(_finish_at_exit)
threading._register_atexit(_finish_thread_uploads)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_forget_in_child)

"""Hear signals while the main thread is stuck.

Python runs a handler only between two bytecodes of the main thread, so never during a collective. The C handler below
it writes each signal's number to the wakeup descriptor at once, and a thread reads that.
"""

import json
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lightning_async_ckpt._util.signal_handlers import is_main_thread
from lightning_async_ckpt._util.signal_masks import JOB_SIGNALS

from . import gil_watchdog

_TICK_MILLISECONDS = 250
_OUTPUTS = (1, 2)
_running: set["SignalWatcher"] = set()


class SignalWatcher:
    """Make it on the main thread. Its own thread calls `on_signal(number)`, and `on_tick()` a few times a second."""

    def __init__(self, on_signal: Callable[[int], None], on_tick: Callable[[], None]) -> None:
        self._on_signal, self._on_tick = on_signal, on_tick
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self._earlier_wakeup = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        self._to_watchdog, theirs = socket.socketpair()
        with theirs:
            self._watchdog = _start_watchdog(theirs, self._reader)
        self._told: dict[str, Any] = {}
        self._poller = select.poll()
        self._poller.register(self._reader, select.POLLIN)
        self._thread = threading.Thread(target=self._watch, daemon=True, name="async-ckpt-notices")
        _running.add(self)

    def start(self) -> None:
        self._thread.start()

    def relay(self, number: int) -> None:
        """From the Python handler, in case a library such as asyncio has taken the wakeup descriptor."""
        if self._replace_wakeup(self._writer.fileno()) != self._writer.fileno():
            with suppress(OSError):
                self._writer.send(bytes([number]))

    def _replace_wakeup(self, descriptor: int) -> int:
        """Unless another's is set. Returns the one that was."""
        if (found := signal.set_wakeup_fd(descriptor)) != self._writer.fileno():
            signal.set_wakeup_fd(found)
        return found

    def tell_watchdog(self, **facts: Any) -> None:
        if facts != self._told:
            self._told = facts
            with suppress(OSError):
                self._to_watchdog.sendall(json.dumps(facts).encode() + b"\n")

    def survive_closed_output(self) -> None:
        """From `on_signal`. The terminal goes with SIGHUP and `tee` with Ctrl-C, and then a `print` would raise."""
        for descriptor in _OUTPUTS:
            self._poller.register(descriptor, 0)  # errors are always reported
        self._read(0, signals=False)

    def _watch(self) -> None:
        self._on_tick()
        while self._read(_TICK_MILLISECONDS):
            self._on_tick()

    def _read(self, milliseconds: int, signals: bool = True) -> bool:
        """Returns whether to go on."""
        numbers = b""
        for descriptor, events in self._poller.poll(milliseconds):
            if descriptor in _OUTPUTS:
                self._poller.unregister(descriptor)
                if not events & select.POLLNVAL:
                    with open(os.devnull, "wb") as nothing:
                        os.dup2(nothing.fileno(), descriptor)
            elif signals:
                numbers = self._reader.recv(4096)
        if self._earlier_wakeup >= 0:  # an event loop's, as in a notebook
            with suppress(OSError):
                os.write(self._earlier_wakeup, numbers.replace(b"\0", b""))
        for number in filter(None, numbers):
            self._on_signal(number)
        return 0 not in numbers

    def stop(self) -> None:
        self._writer.send(b"\0")  # after the signals that have come
        if self._thread is not threading.current_thread():  # where the garbage collector closes a loop
            self._thread.join()
        self._let_go()
        if self._watchdog:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(self._watchdog, signal.SIGKILL)
                os.waitpid(self._watchdog, 0)

    def _let_go(self) -> None:
        self._to_watchdog.close()
        if is_main_thread():  # or the descriptor stays set, and so must stay open
            _running.discard(self)
            with suppress(OSError, ValueError):  # the earlier one has been closed
                if self._replace_wakeup(-1) == self._writer.fileno():
                    signal.set_wakeup_fd(self._earlier_wakeup)
            self._reader.close()
            self._writer.close()


def _start_watchdog(facts: socket.socket, signals: socket.socket) -> int | None:
    command = [sys.executable, "-I", "-S", gil_watchdog.__file__]
    streams = [(os.POSIX_SPAWN_DUP2, facts.fileno(), 0), (os.POSIX_SPAWN_DUP2, signals.fileno(), 1)]
    with suppress(OSError):
        return os.posix_spawn(command[0], command, os.environ, file_actions=streams, setsigmask=JOB_SIGNALS)
    return None


def _forget_in_child() -> None:
    """Or the child's signals would count as this rank's."""
    for watcher in list(_running):
        watcher._let_go()


os.register_at_fork(after_in_child=_forget_in_child)

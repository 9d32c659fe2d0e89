"""The trainer's end: start the uploader, talk to it, and start it again if it dies."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from socket import SHUT_WR, socket
from typing import Literal

from .._util.import_path import import_path_variables
from .._util.reporting import log
from .._util.signal_masks import job_signals_blocked
from ..errors import CheckpointError
from ..settings import Settings
from .messages import (
    Alive,
    Begun,
    Committed,
    Credentials,
    Dropped,
    Event,
    Failed,
    Lend,
    Link,
    Operation,
    Outcome,
    Released,
    Remove,
    Request,
    Save,
    Start,
    Waiting,
)
from .priority import Priority
from .stalls import TICK, Stalls

_RESTARTS = 5
_SILENCE_SECONDS = 40.0  # after which an uploader counts as dead

# Ray kills a worker's children when it stops the worker. A detached uploader survives to clean up.
Hosting = Literal["child", "detached", "thread"]


class Uploader:
    """`on_event` is called from a background thread."""

    def __init__(self, settings: Settings, arena: int, on_event: Callable[[Event], None], hosting: Hosting) -> None:
        self._start = Start(replace(settings, storage_options=None, filesystem=None))
        self._arena, self._on_event, self._hosting = arena, on_event, hosting
        self._unfinished: dict[int, Operation] = {}
        self._unsuccessful: set[int] = set()
        # Held while sending, and while restarting, so that no request overtakes the ones being resent.
        self._sending = threading.Lock()
        self._closed = False
        self._deaths = 0
        self._process: subprocess.Popen[bytes] | None = None
        self.pid: int | None = None
        self._connection: Connection | None = None
        self._waiting = Waiting(False)
        self._has_spoken = False
        self._ended = threading.Event()
        with self._sending:
            self._launch()
        threading.Thread(target=self._watch, daemon=True, name="async-ckpt-watchdog").start()

    def _watch(self) -> None:
        silence = Stalls()
        while not self._ended.wait(TICK):
            is_silent, self._has_spoken = bool(self._unfinished) and not self._has_spoken, False
            cause = f"the uploader process {self.pid} does not answer. Was it stopped?"
            if report := silence.tick(cause if is_silent else None):
                self._on_event(report)
            if self.pid and silence.seconds and silence.seconds % _SILENCE_SECONDS == 0:
                with suppress(ProcessLookupError):
                    os.kill(self.pid, signal.SIGKILL)  # the listener then starts another

    def _launch(self) -> None:
        ours, theirs = Pipe()
        if self._hosting == "thread":
            threading.Thread(target=_serve, args=(theirs, self._arena), daemon=True).start()
        else:
            with theirs:
                self._process, self.pid = _spawn(theirs.fileno(), self._arena, self._hosting == "detached")
        self._connection = ours
        self._listener = threading.Thread(target=self._listen, args=(ours,), daemon=True, name="async-ckpt-events")
        self._listener.start()
        self._write(self._start)
        self._write(self._waiting)

    def _write(self, message: Start | Request) -> None:
        assert self._connection
        with suppress(OSError):  # the listener notices a death, and resends
            self._connection.send(message)

    def _lend_credentials(self, operations: Iterable[Operation | Lend]) -> None:
        for spec in {operation.spec for operation in operations}:
            if lent := spec.backend.lend_credentials():
                self._write(Credentials(spec, lent))

    def send(self, request: Request) -> None:
        with self._sending:
            if self._closed:
                return
            if isinstance(request, Remove | Link) and request.after in self._unsuccessful:
                self._deliver(Dropped(request.op))
                return
            if isinstance(request, Operation):
                self._unfinished[request.op] = request
            elif isinstance(request, Waiting):
                self._waiting = request
            try:
                if self._connection is None:
                    self._launch()
                if isinstance(request, Operation | Lend):
                    self._lend_credentials([request])
                self._write(request)
            except CheckpointError as error:
                self._fail_all(str(error))

    def fail(self, op: int, reason: str) -> None:
        """For an op that could not be sent."""
        self._deliver(Failed(op, reason))

    def _listen(self, connection: Connection) -> None:
        with suppress(EOFError, OSError):
            while True:
                event, self._has_spoken = connection.recv(), True
                if not isinstance(event, Alive):
                    self._deliver(event)
                elif event.is_retrying and self._sending.acquire(blocking=False):  # perhaps with expired credentials
                    try:
                        self._lend_credentials(list(self._unfinished.values()))
                    finally:
                        self._sending.release()
        status = self._process.wait() if self._process else 0
        with self._sending:
            connection.close()
            self._connection = None
            if not self._closed and self._unfinished:
                self._recover(f"signal {-status}" if status < 0 else f"status {status or 'unknown'}")

    def _deliver(self, event: Event) -> None:
        operation = self._unfinished.get(event.op)
        if isinstance(event, Outcome):
            self._unfinished.pop(event.op, None)
            if isinstance(event, Committed):
                self._deaths = 0
            else:
                self._unsuccessful.add(event.op)
        elif isinstance(operation, Save) and isinstance(event, Begun):
            self._unfinished[event.op] = replace(operation, abandoned=(*operation.abandoned, event.upload))
        elif isinstance(operation, Save) and isinstance(event, Released):
            self._unfinished[event.op] = replace(operation, spilled=event.spilled, receipt=event.receipt, abandoned=())
        self._on_event(event)

    def _recover(self, cause: str) -> None:
        self._deaths += 1
        reason = f"the uploader process died {self._deaths} times, last with {cause}. Its own output tells more."
        if self._deaths <= _RESTARTS:
            log.warning("The checkpoint uploader ended with %s. Starting it again.", cause)
            try:
                return self._resend()
            except CheckpointError as error:
                reason = str(error)
        self._fail_all(reason)

    def _fail_all(self, reason: str) -> None:
        self._deaths = 0
        for op in list(self._unfinished):
            self._deliver(Failed(op, reason))

    def _resend(self) -> None:
        self._launch()
        self._lend_credentials(list(self._unfinished.values()))
        for operation in list(self._unfinished.values()):
            if not isinstance(operation, Save):
                if operation.after in self._unsuccessful:
                    self._deliver(Dropped(operation.op))
                    continue
            elif operation.ring_size and not (operation.spilled or operation.receipt):
                failure = "the uploader died, and a save that is larger than memory_budget cannot be sent again."
                operation = replace(operation, failure=failure)
            self._write(replace(operation, resent=True) if isinstance(operation, Save) else operation)

    def close(self, timeout: float) -> None:
        """The uploader settles what it has, and exits. Wait `timeout` seconds for that."""
        self._closed = True
        self._ended.set()
        connection = self._connection
        if connection is not None:
            with suppress(OSError), socket(fileno=os.dup(connection.fileno())) as end:
                end.shutdown(SHUT_WR)
        if self._listener is not threading.current_thread():
            self._listener.join(timeout)

    def disown(self) -> None:
        """In a forked child: let go of the socket, or the uploader could not notice the trainer's death."""
        self._closed = True
        if self._connection is not None:
            self._connection.close()


def _spawn(connection: int, arena: int, detached: bool) -> "tuple[subprocess.Popen[bytes], int]":
    """The child process, and the uploader's id."""
    # A shell may unblock signals, but what it ignores stays ignored.
    script = 'trap "" TERM INT HUP USR1 USR2; "$@" > /dev/null & echo $!'
    shell = ["/bin/sh", "-c", script, "sh"] if detached else []
    env = os.environ | import_path_variables() | {"MALLOC_ARENA_MAX": "2"}
    try:
        with job_signals_blocked():  # until it has set its own handlers
            process = subprocess.Popen(
                [*shell, sys.executable, "-m", __package__, str(connection), str(arena)],
                pass_fds=(connection, arena),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE if detached else subprocess.DEVNULL,
                env=env,
            )
    except OSError as error:
        raise CheckpointError(f"Could not start the uploader with {sys.executable}: {error}.") from None
    return process, int(process.communicate()[0]) if detached else process.pid


def _serve(connection: Connection, arena: int) -> None:
    from .service import Service

    with connection:
        Service(connection, arena, Priority()).serve()

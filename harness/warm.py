"""A Python that starts with the slow imports made, and is still the true child of whoever starts it.

    with warm.python():
        subprocess.run([sys.executable, "train.py"])

In that block, a `Server` takes the place of `fork` and `exec`, for `subprocess` and for multiprocessing's `spawn`. It
forks twice, and the caller adopts the orphan, which gets the arguments, environment, folder, descriptors, signal mask
and ignored signals that the new process would have had. Each warm Python keeps a spare copy of itself as its own
server, so the Pythons that it starts, such as a launcher's ranks, are warm too.

So parents, groups, signals, exit handlers and statuses are real. What is not: the imports saw another environment,
limits and priorities are the server's, the spare is among the children, and the interpreter is not torn down after its
exit handlers, unless an exception has ended it. Anywhere but on Linux, every Python starts cold.
"""

import _posixsubprocess
import atexit
import ctypes
import gc
import os
import runpy
import signal
import site
import socket
import subprocess
import sys
import sysconfig
import threading
import time
import types
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib import import_module
from pathlib import Path

from . import LOOPBACK_ONLY, ROOT
from .start import ROOM, SIGNALS, Start

_PYTHON, _UPLOADER = sys.executable, "lightning_async_ckpt.uploader"
_PR_SET_CHILD_SUBREAPER, _PR_GET_CHILD_SUBREAPER = 36, 37
_libc, _fork_exec = ctypes.CDLL(None), _posixsubprocess.fork_exec
_adopting, _channels = threading.Lock(), []
_chosen = ContextVar("server")
_spare = _uploaders = None  # this process's servers, outside a `python` block


class Server:
    """Imports `modules` at its first use: on top of its `parent`'s imports, or else in a cold Python."""

    def __init__(self, *modules, parent=None, env=None):
        self.modules, self._parent, self._env = list(modules), parent, env or {}
        self._channel, self._lock = None, threading.Lock()

    def _launch(self):
        ours, theirs = _channel_pair()
        code = f"from harness import warm; warm.serve({theirs.fileno()}, {self.modules})"
        env = os.environ | LOOPBACK_ONLY | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)} | self._env
        options = {"cwd": ROOT, "pass_fds": [theirs.fileno()], "stdin": subprocess.DEVNULL}
        with theirs, python(self._parent):
            self._process = subprocess.Popen([sys.executable, "-c", code, ROOM], env=env | {"ROOM": ROOM}, **options)
        assert ours.recv(1), f"could not import {self.modules}"
        return ours

    def start(self, start):
        """The id of the new child. Raises ConnectionError if the server has been killed."""
        with self._lock:
            if not self._channel or self._channel.fileno() < 0:
                self._channel = self._launch()
        with _adopting, _subreaper():
            return start.send(self._channel)

    def close(self):
        if self._channel:
            self._channel.close()


TRAINING = Server("harness.preload")
TRANSFORMERS = Server(
    *(f"transformers.{name}" for name in ("trainer", "models.auto.tokenization_auto", "models.gpt2.modeling_gpt2")),
    parent=TRAINING,
)
_UPLOADERS = Server("harness.preload_uploader")


@contextmanager
def python(server=TRAINING):
    """With None, Python starts cold."""
    token = _chosen.set(server)
    try:
        yield
    finally:
        _chosen.reset(token)


def chosen():
    """The server of the `python` block that this is in, or the usual one. The harness starts its jobs from it."""
    return _chosen.get(TRAINING)


def start_uploaders_warm(is_on=True):
    """For this process and the warm ones that it starts. Otherwise they start cold, as a benchmark needs."""
    global _uploaders
    _uploaders = _UPLOADERS if is_on else None


def dismiss_spare():
    """For a warm process that will wait for all its children."""
    global _spare
    if _spare:
        _spare.close()
    _spare = None


@contextmanager
def _subreaper():
    before = ctypes.c_int()
    _libc.prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(before), 0, 0, 0)
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, before.value, 0, 0, 0)


def _channel_pair():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    _channels.append(ours)
    return ours, theirs


def _forget_servers():
    """A fork can adopt nothing from them, and must not keep them alive."""
    global _spare, _uploaders, _adopting
    _spare, _uploaders, _adopting = None, None, threading.Lock()
    while _channels:
        _channels.pop().close()


def _start_process(*given):
    command, _, _, kept, folder, env, stdin, _, _, stdout, _, stderr, _, exec_errors, _, new_session = given[:16]
    program, *arguments = map(os.fsdecode, command)
    server = _uploaders if _UPLOADER in arguments else _chosen.get(_spare)
    is_cold = sys.platform != "linux" or "multiprocessing.resource_tracker" in " ".join(arguments)
    if is_cold or not server or program != _PYTHON:
        return _fork_exec(*given)
    streams = {number: number if to < 0 else to for number, to in enumerate((stdin, stdout, stderr))}
    start = Start(
        arguments,
        dict(os.environ if env is None else (os.fsdecode(entry).split("=", 1) for entry in env)),
        os.path.abspath(folder or "."),
        streams | {number: number for number in kept if number != exec_errors},
        # A launcher that signals its own group must not reach the tests.
        new_session=bool(new_session) or server not in (_spare, _uploaders),
        warm_uploaders=bool(_uploaders),
    )
    if server is _spare:
        with suppress(ConnectionError):  # a test has killed all of this process's children
            return server.start(start)
        return _fork_exec(*given)
    return server.start(start)


_posixsubprocess.fork_exec = subprocess._fork_exec = _start_process
os.register_at_fork(after_in_child=_forget_servers)


def _await_start(channel):
    """The server's loop. It returns only in the processes that it starts."""
    for number in (*SIGNALS, signal.SIGCHLD):
        signal.signal(number, signal.SIG_IGN)
    while start := Start.receive(channel):
        if not os.fork():
            go_between = os.getpid()
            if os.fork():
                os._exit(0)
            while os.getppid() == go_between:
                time.sleep(0.001)
            channel.close()
            return start
        start.close()
    os._exit(0)


def _keep_spare(start):
    """Returns in this process, and in each that its spare starts, with the `Start` of that process."""
    global _spare, _uploaders
    while _UPLOADER not in start.become():
        ours, theirs = _channel_pair()
        if os.fork():
            theirs.close()
            _spare = Server()
            _spare._channel, _uploaders = ours, _spare if start.warm_uploaders else None
            break
        start.release()
        start = _await_start(theirs)
    return start


def _run(arguments):
    while arguments[0].startswith("-") and arguments[0] not in ("-c", "-m"):
        arguments = arguments[2 if arguments[0] in ("-W", "-X") else 1 :]  # such as -u
    sys.stdout.reconfigure(line_buffering=True)
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    first, *rest = arguments
    home = os.getcwd() if first.startswith("-") else os.path.dirname(os.path.abspath(first))
    sys.path[:1] = [home, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    for path in Path(sysconfig.get_path("purelib")).glob("zz_lightning_async_ckpt.pth"):
        site.addpackage(path.parent, path.name, set())
    if first == "-m":
        sys.argv[:] = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv[:] = [first, *rest[1:]]
        exec(rest[0], vars(main))
    else:
        sys.argv[:] = arguments
        runpy.run_path(first, run_name="__main__")


def _exit(status):
    """Tearing the interpreter down would take longer than most jobs train."""
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


def serve(descriptor, modules):
    """Starts a warm process for each `Start` that comes on this socket, until that is closed."""
    gc.disable()
    for name in modules:
        import_module(name)
    gc.freeze()  # or each fork's first collection would copy every page
    gc.enable()
    channel = socket.socket(fileno=descriptor)
    channel.send(b"1")
    start = _keep_spare(_await_start(channel))
    try:
        _run(start.arguments)
        status = 0
    except SystemExit as ending:
        if not isinstance(status := ending.code or 0, int):
            raise
    _exit(status)

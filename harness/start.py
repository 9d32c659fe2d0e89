"""What `exec` gives a new process, as a message to a fork that stands in for it. See `warm`."""

import ctypes
import fcntl
import os
import pickle
import signal
import socket
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
ROOM = " " * 8000  # in a server's command line and environment, for those of its forks
_MAX_DESCRIPTORS = 250  # that one message can carry


@dataclass
class Start:
    arguments: list[str]  # of `python`
    env: dict[str, str]
    folder: str
    descriptors: dict[int, int]  # by their numbers in the new process
    new_session: bool
    warm_uploaders: bool
    blocked: set = field(default_factory=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, ()))
    ignored: set = field(default_factory=lambda: {n for n in SIGNALS if signal.getsignal(n) == signal.SIG_IGN})
    reply: int = -1

    def send(self, channel):
        """Returns the id of the new process, once it is ready for signals."""
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                socket.send_fds(channel, [pickle.dumps(self)], [theirs.fileno(), *self.descriptors.values()])
            if not (pid := ours.recv(32)):
                raise ConnectionError("the warm Python has not started")
        return int(pid)

    @staticmethod
    def receive(channel):
        """None when the channel is closed."""
        data, descriptors, *_ = socket.recv_fds(channel, 1 << 18, _MAX_DESCRIPTORS)
        if not data:
            return None
        start = pickle.loads(data)
        start.reply, start.descriptors = descriptors[0], dict(zip(start.descriptors, descriptors[1:], strict=True))
        return start

    def close(self):
        """In the server, which has passed the descriptors on."""
        for received in (self.reply, *self.descriptors.values()):
            os.close(received)

    def become(self):
        """Returns the arguments."""
        if self.new_session:
            os.setsid()
        os.chdir(self.folder)
        os.environ.clear()
        os.environ.update(self.env)
        tempfile.tempdir = None
        _show_in_proc([sys.executable, *self.arguments], map("=".join, self.env.items()))
        signal.pthread_sigmask(signal.SIG_SETMASK, self.blocked)
        for number in (*SIGNALS, signal.SIGCHLD):
            default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
            signal.signal(number, signal.SIG_IGN if number in self.ignored else default)
        os.write(self.reply, b"%d" % os.getpid())
        above = max(*self.descriptors, *self.descriptors.values()) + 1
        moved = {number: fcntl.fcntl(given, fcntl.F_DUPFD, above) for number, given in self.descriptors.items()}
        self.close()
        for number, descriptor in moved.items():
            os.dup2(descriptor, number)
            os.close(descriptor)
        return self.arguments

    def release(self):
        """In the spare of the new process, which must keep none of its pipes open."""
        nothing = os.open(os.devnull, os.O_RDWR)
        for number in (0, 1, 2):
            os.dup2(nothing, number)
        for number in {nothing, *self.descriptors} - {0, 1, 2}:
            os.close(number)


def _show_in_proc(command, variables):
    """Tests find uploaders by their command line and environment. What has no room is cut off."""
    addresses = list(map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45:49]))
    for words, first, end in ((command, *addresses[:2]), (variables, *addresses[2:])):
        text = b"\0".join(map(os.fsencode, words))[: end - first - 1]
        ctypes.memmove(first, text.ljust(end - first, b"\0"), end - first)

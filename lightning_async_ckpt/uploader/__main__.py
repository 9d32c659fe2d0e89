"""`python -m lightning_async_ckpt.uploader SOCKET ARENA`, where both are inherited descriptors."""

import os
import signal
import sys
from multiprocessing.connection import Connection


def main() -> None:
    # Out of reach of signals to the trainer's group. Not in a session of its own: where Linux schedules by session,
    # no thread could then yield to training.
    os.setpgid(0, 0)
    signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGTTOU, signal.SIGUSR1, signal.SIGUSR2)
    for number in signals:
        signal.signal(number, signal.SIG_IGN)
    from .priority import Priority
    from .service import Service

    try:
        service = Service(Connection(int(sys.argv[1])), int(sys.argv[2]), Priority(yields=True))
    except (EOFError, OSError):
        return
    # A scheduler signals every process of a job. That limits the time left, once the trainer has gone.
    signal.signal(signal.SIGTERM, lambda *_: setattr(service, "signalled", True))
    service.serve()
    os._exit(0)  # a thread may still be stuck on a dead connection


if __name__ == "__main__":
    main()

"""`python -m lightning_async_ckpt.export.publisher`: read a pickled `Order`, publish it, and print how that went."""

import json
import os
import pickle
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from .._util.signal_masks import JOB_SIGNALS
from .._util.threads import be_nice

_CLEANING_SECONDS = 10


def _publish() -> bool:
    """False if the folder has these weights already."""
    import torch

    from ..checkpointer.publishing import Order
    from ..errors import NotFoundError, OvertakenError
    from ..format import catalog
    from ..lineage import attempts
    from ..storage.retry import Retry
    from .folder import ModelFolder
    from .weights import Wanted

    torch.set_num_threads(1)
    order: Order = pickle.load(sys.stdin.buffer)
    for spec, lent in order.credentials:
        spec.backend.borrow_credentials(lent)
    source, target = (spec.open().with_retry(Retry(order.settings.retry_timeout)) for spec in order.stores)

    def require_title() -> None:
        if (last := attempts.newest(source, order.run)).attempt > order.attempt:
            raise OvertakenError(f"a job on {last.host} has taken over the run.")

    require_title()
    if (found := catalog.examine(source, order.checkpoint)) is None:
        raise NotFoundError(f"{order.checkpoint} has been removed.")
    folder = ModelFolder(target, order.target, order.settings, require_title)
    wanted = Wanted(getattr(torch, order.dtype) if order.dtype else None)
    if is_new := not folder.has(found, wanted):
        folder.write(source, found.require_whole(), wanted)
    return is_new


def _stop(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.alarm(_CLEANING_SECONDS)  # which ends it, if the store does not answer
    raise SystemExit


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    with suppress(PermissionError):  # it leads a group already
        os.setpgid(0, 0)
    for number in JOB_SIGNALS:
        signal.signal(number, _stop if number == signal.SIGTERM else signal.SIG_IGN)
    be_nice()
    with suppress(OSError):  # if memory runs out, training must be the one to survive
        Path("/proc/self/oom_score_adj").write_text("1000")
    threading.Thread(target=_end_with, args=(int(sys.argv[1]),), daemon=True).start()
    outcome: dict[str, object]
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)
        outcome = {"is_new": _publish()}
    except SystemExit:
        outcome = {"error": "it was told to stop."}
    except Exception as error:
        outcome = {"error": str(error) if isinstance(error, RuntimeError) else f"{error!r}."}
    with suppress(OSError):
        print(f"\n{json.dumps(outcome)}", flush=True)
    os._exit(0)  # a thread may still be stuck on a dead connection


if __name__ == "__main__":
    main()

"""Turn what a cloud's metadata service announces into a notice."""

import os
import threading

from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt.distributed.votes import Vote

from .cloud_services import FAILURES, SERVICES, Event, Service
from .notice import Notice

PERIOD = 1.0  # seconds: two of the clouds give only 30
_PATIENCE = 10  # failures in a row
_LOCAL_RANKS = ("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK")


class CloudWatch:
    """Make it on every rank. With a `cloud`, a thread of each node's first rank asks that cloud's service."""

    def __init__(self, notice: Notice, cloud: str | None, endpoint: str | None) -> None:
        self._notice, self._cloud, self._endpoint = notice, cloud, endpoint
        self.vote = Vote.NONE  # WARNED asks for a save, and whoever makes that takes it back
        self._stopped: threading.Event | None = None

    def start(self) -> None:
        local_rank = next(filter(None, map(os.environ.get, _LOCAL_RANKS)), "0")
        if self._cloud and local_rank == "0" and not self._stopped:
            self._stopped = threading.Event()
            arguments = SERVICES[self._cloud](self._endpoint), self._stopped
            threading.Thread(target=self._poll, args=arguments, name="async-ckpt-cloud", daemon=True).start()

    def stop(self) -> None:
        """It waits for no request."""
        if self._stopped:
            self._stopped.set()
        self._stopped = None

    def _poll(self, service: Service, stopped: threading.Event) -> None:
        known: set[Event] | None = None
        has_complained, failures = False, 0
        while not stopped.is_set():
            try:
                events = service.events()
            except FAILURES as error:
                # Once it has answered, one failure is a token's expiry or a moment's trouble.
                failures += 1
                if not (has_complained or stopped.is_set()) and (known is None or failures >= _PATIENCE):
                    has_complained = True
                    log.warning(
                        "The metadata service at %s gives no usable answer (%r), so watch=%r hears of no preemption "
                        "until it does. Check the cloud's name, and that this container may reach the service.",
                        *(service.endpoint, error, self._cloud),
                    )
            else:
                for event in set(events) - (known or set()) if not stopped.is_set() else ():
                    self._act_on(event, is_from_before=known is None)
                known, failures = set(events), 0
            stopped.wait(PERIOD)

    def _act_on(self, event: Event, is_from_before: bool) -> None:
        # Maintenance is announced up to an hour ahead. A job that was started again here must not stop at every step.
        if event.kind == "risk" or (event.kind == "maintenance" and is_from_before):
            self.vote = Vote.WARNED
            log.warning("%s. Saving at the end of this step, then going on.", event.text)
        else:
            self._notice.give()
            log.warning("%s. Saving at the end of this step, then stopping.", event.text)

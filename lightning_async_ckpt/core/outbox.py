"""Send requests to the uploaders in order, each once its snapshot is complete."""

import queue
import threading
from collections.abc import Callable
from dataclasses import replace

from .._util.reporting import log
from ..settings import Settings
from ..snapshot.staging import Snapshot
from ..storage.registry import StoreSpec
from ..uploader.client import Hosting, Uploader
from ..uploader.messages import Connect, Copied, Event, Lend, Operation, Request, Save


class Outbox:
    def __init__(self, settings: Settings, arena: int, hosting: Hosting, on_event: Callable[[Event], None]) -> None:
        self._settings, self._arena, self._hosting, self._on_event = settings, arena, hosting, on_event
        self.uploaders: dict[bool, Uploader] = {}  # by whether it is a process
        self.copying: dict[int, Snapshot] = {}
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._sender = threading.Thread(target=self._run, daemon=True, name="async-ckpt-outbox")
        self._sender.start()

    def uploader(self, spec: StoreSpec) -> Uploader:
        is_process = spec.backend.crosses_processes
        if is_process not in self.uploaders:
            if not is_process:
                log.warning("This filesystem cannot be used from another process, so uploads to it run in a thread.")
            hosting: Hosting = self._hosting if is_process else "thread"
            self.uploaders[is_process] = Uploader(self._settings, self._arena, self._on_event, hosting)
        return self.uploaders[is_process]

    def connect(self, spec: StoreSpec) -> None:
        self.post(self.uploader(spec), Connect(spec))

    def _run(self) -> None:
        while task := self._tasks.get():
            task()
            del task

    def post(self, uploader: Uploader, request: Request, snapshots: tuple[Snapshot, ...] = ()) -> None:
        """The last of `snapshots` is the request's own."""
        sent = threading.Event()

        def task() -> None:
            try:
                uploader.send(self._completed(request, snapshots) if isinstance(request, Save | Lend) else request)
            except Exception as error:  # or whoever waits for it would wait for good
                if op := getattr(request, "op", None):
                    uploader.fail(op, f"it could not be handed to the uploader: {type(error).__name__}: {error}.")
            finally:
                sent.set()

        if isinstance(request, Save | Lend) and snapshots and snapshots[-1].in_background:
            self.copying[request.op] = snapshots[-1]
        self._tasks.put(task)
        if isinstance(request, Operation) and not self.copying:
            sent.wait(5)  # from here on, it lands even if this process is killed

    def _completed(self, save: Save | Lend, snapshots: tuple[Snapshot, ...]) -> Save | Lend:
        for snapshot in snapshots:
            try:
                self._on_event(Copied(save.op, snapshot.finish()))
            except Exception as error:
                if isinstance(save, Save):  # a helper's bytes are checked against rank 0's
                    save = replace(save, failure=str(error))
        self.copying.pop(save.op, None)
        return save

    def after_copies(self, task: Callable[[], None]) -> None:
        self._tasks.put(task)

    def announce(self, request: Request) -> None:
        for uploader in self.uploaders.values():
            self.post(uploader, request)

    def close(self, timeout: float) -> None:
        self._tasks.put(None)
        while self._sender.is_alive() and self.copying:  # the arena must outlast every copy into it
            self._sender.join(0.05)
        self._sender.join(timeout)
        for uploader in self.uploaders.values():
            uploader.close(timeout)  # which also frees the sender, if the uploader has stopped reading
        self._sender.join()

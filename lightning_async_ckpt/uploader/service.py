"""The uploader's threads: one reads requests, one runs each stage of each lane, and one reports on them."""

import itertools
import mmap
import sys
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

from ..commit.rendezvous import kind_of
from ..errors import CheckpointError, redact
from ..storage.registry import StoreSpec
from ..tiers.entry import unlock
from ..tiers.local import LocalTier
from . import messages
from .context import JobContext
from .jobs import RetentionJob, SaveJob
from .messages import Dropped, Event, Failed, Outcome, Request
from .priority import Priority
from .scheduler import Scheduler, Stage
from .stalls import TICK, Stalls
from .together.helper import Helper
from .transfer import Shared, Throttle

_CLEAN_UP_SECONDS = 15.0


class Service:
    def __init__(self, connection: Connection, arena_descriptor: int, priority: Priority) -> None:
        self._connection, self._priority = connection, priority
        self._send_lock = threading.Lock()
        start: messages.Start = connection.recv()
        self._settings = settings = start.settings
        arena = memoryview(mmap.mmap(arena_descriptor, 0, prot=mmap.PROT_READ))
        tier = LocalTier(settings.spill_dir, settings.spill_limit) if settings.spill_dir else None
        shared = Shared(settings, Throttle(settings.bandwidth), priority)
        self._context = JobContext(shared, arena, self._emit, self._give_way, tier)
        self._helper = Helper(arena, priority.start, shared.throttle.delay)
        self._scheduler = Scheduler()
        self._jobs: dict[int, SaveJob | RetentionJob] = {}
        self._changed = threading.Condition()
        self._deadline = float("inf")
        self._stages_run = 0
        self._stopped = threading.Event()
        self.signalled = False

    def serve(self) -> None:
        """Return once the trainer has gone and all that it handed over is settled."""
        for stage, urgent in itertools.product(Stage, (False, True)):
            threading.Thread(target=self._work, args=(stage, urgent), daemon=True).start()
        threading.Thread(target=self._listen, daemon=True).start()
        self._priority.lower_for_good()
        self._watch()

    def _listen(self) -> None:
        try:
            with suppress(EOFError, OSError):
                while True:
                    self._handle(self._connection.recv())
            self._context.orphaned = True
            self._priority.set_training(runs=False)
            with self._changed:
                for job in self._jobs.values():
                    if isinstance(job, SaveJob):
                        job.lose_trainer()
                self._drain()
            for rendezvous in self._context.to_erase:
                rendezvous.erase()
            if self._context.tier:
                with suppress(OSError):
                    for descriptor in filter(None, self._context.slot_locks.values()):
                        unlock(descriptor)
                    self._context.tier.sweep()
        finally:
            with self._changed:
                self._stopped.set()
                self._changed.notify_all()

    def _watch(self) -> None:
        stalls, before = Stalls(), None
        while not self._stopped.wait(TICK):
            jobs, progress = list(self._jobs.values()), (self._context.bytes_moved, self._stages_run)
            cause = next(filter(None, (job.trouble() for job in jobs)), None)
            if jobs:
                self._emit(messages.Alive(is_retrying=cause is not None))
                if cause is None and progress == before:
                    cause = f"the store has not answered a request for {jobs[0].url}."
            before = progress
            if report := stalls.tick(cause):
                self._emit(report)

    def _drain(self) -> None:
        grace_ends = float("inf")
        while self._jobs and time.monotonic() < self._deadline:
            if self.signalled:
                grace_ends = min(grace_ends, time.monotonic() + self._settings.grace)
            if time.monotonic() >= grace_ends:
                self._cancel(None)
            self._changed.wait(0.1)

    def _emit(self, event: Event) -> None:
        with self._send_lock, suppress(OSError):  # the work goes on without a trainer
            self._connection.send(event)

    def _handle(self, request: Request) -> None:
        with self._changed:
            dropped = []
            match request:
                case messages.Feed():
                    job = self._jobs.get(request.op)
                    if isinstance(job, SaveJob) and job.ring:
                        job.ring.feed(request)
                case messages.Lend():
                    self._helper.lend(request)
                case messages.Supersede():
                    dropped = self._scheduler.supersede(request.op)
                case messages.Cancel():
                    self._cancel(request.op)
                case messages.Waiting():
                    self._context.trainer_is_impatient = request.impatient
                    self._priority.set_training(runs=not request.paused)
                case messages.Hurry():
                    self._scheduler.hurry(request.ops)
                    self._context.order.hurry(request.ops)
                case messages.Connect():
                    threading.Thread(target=_connect, args=(request.spec,), daemon=True).start()
                case messages.Credentials():
                    request.spec.backend.borrow_credentials(request.lent)
                case messages.JobFailed():
                    self._context.job_has_failed = True
                case messages.Save():
                    self._jobs[request.op] = job = SaveJob(request, self._context)
                    self._scheduler.add(request.op, job.first_stage, single_file=request.shard is None)
                case _:
                    self._jobs[request.op] = job = RetentionJob(request, self._context)
                    dropped = self._scheduler.add(request.op, job.first_stage, request.after)
            self._report([Dropped(op) for op in dropped])

    def _give_way(self, op: int) -> None:
        with self._changed:
            while self._scheduler.must_yield(op) and not self._jobs[op].retry.cancelled.is_set():
                self._changed.wait()

    def _cancel(self, only: int | None) -> None:
        for op, job in self._jobs.items():
            if only in (None, op):
                job.retry.cancel()
        if only is None:
            self._deadline = min(self._deadline, time.monotonic() + _CLEAN_UP_SECONDS)

    def _report(self, outcomes: list[Outcome]) -> None:
        for outcome in outcomes:
            self._emit(outcome)
            del self._jobs[outcome.op]
        self._changed.notify_all()

    def _work(self, stage: Stage, urgent: bool) -> None:
        while True:
            with self._changed:
                while (op := self._scheduler.take(stage, urgent)) is None:
                    if self._stopped.is_set():
                        return
                    self._changed.wait()
            outcome = self._run(op, stage)
            with self._changed:
                self._stages_run += 1
                if outcome is None:
                    self._scheduler.advance(op)
                    self._changed.notify_all()
                else:
                    dropped = self._scheduler.finish(op, succeeded=isinstance(outcome, messages.Committed))
                    self._report([outcome, *map(Dropped, dropped)])

    def _run(self, op: int, stage: Stage) -> Outcome | None:
        job = self._jobs[op]
        try:
            return job.run(stage)
        except Exception as error:
            reason = str(error) if isinstance(error, CheckpointError) else f"an unexpected error:\n{_trace()}"
            with suppress(Exception):  # the first cause is the one to report
                reason += job.clean_up(error)
            if self._context.orphaned:
                _report_unheard(f"could not finish {job.url} after training had ended: {reason}")
            return Failed(op, reason, kind_of(error))


def _connect(spec: StoreSpec) -> None:
    with suppress(CheckpointError):  # a save will meet it again, and report it
        spec.open().connect()


def _trace() -> str:
    return redact(traceback.format_exc())


def _report_unheard(text: str) -> None:
    with suppress(OSError, ValueError):
        print(redact(f"lightning-async-ckpt: {text}"), file=sys.stderr, flush=True)

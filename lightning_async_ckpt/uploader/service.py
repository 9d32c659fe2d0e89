"""The uploader's threads: one reads requests, and one runs each stage."""

import mmap
import sys
import threading
import time
import traceback
from collections import OrderedDict
from contextlib import suppress
from multiprocessing.connection import Connection

from ..errors import CheckpointError, redact
from ..local_tier import LocalTier
from .jobs import HousekeepingJob, SaveJob, Workshop
from .messages import Cancel, Dropped, Event, Failed, Feed, JobFailed, Outcome, Request, Save, Start, Supersede, Waiting
from .scheduler import Scheduler, Stage
from .transfer import Shared, Throttle

_CLEAN_UP_SECONDS = 15.0


class Service:
    def __init__(self, connection: Connection, arena_descriptor: int) -> None:
        self._connection = connection
        self._send_lock = threading.Lock()
        start: Start = connection.recv()
        self._settings = settings = start.settings
        arena = memoryview(mmap.mmap(arena_descriptor, 0, prot=mmap.PROT_READ))
        tier = LocalTier(settings.spill_dir, settings.spill_limit) if settings.spill_dir else None
        self._workshop = Workshop(
            Shared(settings, Throttle(settings.bandwidth), OrderedDict()), arena, self._emit, tier
        )
        self._scheduler = Scheduler()
        self._jobs: dict[int, SaveJob | HousekeepingJob] = {}
        self._changed = threading.Condition()
        self._deadline = float("inf")
        self._stopped = False
        self.signalled = False

    def serve(self) -> None:
        """Return once the trainer has gone and all that it handed over is settled."""
        for stage in Stage:
            threading.Thread(target=self._work, args=(stage,), daemon=True, name=f"async-ckpt-{stage.name}").start()
        with suppress(EOFError, OSError):
            while True:
                self._handle(self._connection.recv())
        self._workshop.orphaned = True
        with self._changed:
            for job in self._jobs.values():
                if isinstance(job, SaveJob):
                    job.lose_trainer()
            self._drain()
            self._stopped = True
            self._changed.notify_all()
        for rendezvous in self._workshop.to_erase:
            rendezvous.erase()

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
                case Feed():
                    job = self._jobs.get(request.op)
                    if isinstance(job, SaveJob) and job.ring:
                        job.ring.feed(request)
                case Supersede():
                    dropped = self._scheduler.supersede(request.op)
                case Cancel():
                    self._cancel(request.op)
                case Waiting():
                    self._workshop.trainer_waits = request.waiting
                case JobFailed():
                    self._workshop.job_has_failed = True
                case Save():
                    self._jobs[request.op] = job = SaveJob(request, self._workshop)
                    self._scheduler.add(request.op, job.first_stage, single_file=request.shard is None)
                case _:
                    self._jobs[request.op] = job = HousekeepingJob(request, self._workshop)
                    dropped = self._scheduler.add(request.op, job.first_stage, request.after)
            self._report([Dropped(op) for op in dropped])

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

    def _work(self, stage: Stage) -> None:
        while True:
            with self._changed:
                while (op := self._scheduler.take(stage)) is None:
                    if self._stopped:
                        return
                    self._changed.wait()
            outcome = self._run(op, stage)
            with self._changed:
                if outcome is None:
                    self._scheduler.advance(op)
                    self._changed.notify_all()
                else:
                    dropped = self._scheduler.finish(op, succeeded=not isinstance(outcome, Failed))
                    self._report([outcome, *map(Dropped, dropped)])

    def _run(self, op: int, stage: Stage) -> Outcome | None:
        job = self._jobs[op]
        try:
            return job.run(stage)
        except Exception as error:
            reason = str(error) if isinstance(error, CheckpointError) else f"an unexpected error:\n{_trace()}"
            with suppress(Exception):  # the first cause is the one to report
                reason += job.clean_up(error)
            if self._workshop.orphaned:
                _report_unheard(f"could not finish {job.url} after training had ended: {reason}")
            return Failed(op, reason)


def _trace() -> str:
    return redact(traceback.format_exc())


def _report_unheard(text: str) -> None:
    with suppress(OSError, ValueError):
        print(redact(f"lightning-async-ckpt: {text}"), file=sys.stderr, flush=True)

"""Publish the weights of committed checkpoints. Rank 0 starts a process for each, which does all the work."""

import json
import math
import os
import pickle
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, replace
from typing import Any

from .._util.import_path import import_path_variables
from .._util.reporting import log, waiting_for
from .._util.signal_masks import job_signals_blocked
from ..core.ticket import Ticket
from ..errors import CheckpointError, OutageError, SettingsError, redact
from ..format import model_folder
from ..settings import Settings
from ..storage import urls
from ..storage.folder_names import check_folder_name
from ..storage.registry import StoreSpec
from .notices.notice import Notice
from .policies.policy import Policy
from .record.attempt import Attempt
from .saving.run import TrainingRun

_MODULE = "lightning_async_ckpt.export.publisher"

# A loader's worker that was forked during the start would keep the new process's pipes open for as long as it lives.
_starting = threading.Lock()
os.register_at_fork(before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_starting.release)


@dataclass(frozen=True, slots=True)
class Order:
    """It holds credentials, so it travels only by pipe."""

    run: str
    attempt: int  # the last that may have claimed the run
    checkpoint: str
    target: str
    dtype: str | None
    settings: Settings
    stores: tuple[StoreSpec, StoreSpec]  # of the run and of the target
    credentials: tuple[tuple[StoreSpec, Any], ...] = ()


class _Publication:
    """One run of the publisher's process. A thread waits for it, and logs how it ends."""

    def __init__(self, order: Order, step: int | None, after: "_Publication | None") -> None:
        self._order, self._step, self._after = order, step, after
        self._process: subprocess.Popen[bytes] | None = None
        self._is_cancelled = False
        self.ended = threading.Event()
        threading.Thread(target=self._run, daemon=True, name="async-ckpt-publisher").start()

    def _run(self) -> None:
        started, order = time.monotonic(), self._order
        try:
            if self._after:  # or its older weights could land last
                self._after.ended.wait()
                self._after = None
            outcome = self._outcome()
        except Exception as error:
            outcome = {"error": f"{error}"}
        if outcome.get("is_new"):
            log.info("Published step %s to %s in %.1f s.", self._step, redact(order.target), time.monotonic() - started)
        elif "error" in outcome and not self._is_cancelled:
            text = f"Could not publish step {self._step} to {order.target}: {outcome['error']}"
            log.error("%s The checkpoints and any earlier version there are not affected.", redact(text))
        self.ended.set()

    def _outcome(self) -> dict[str, Any]:
        lent = ((spec, spec.backend.lend_credentials()) for spec in set(self._order.stores))
        order = replace(self._order, credentials=tuple(pair for pair in lent if pair[1]))
        own = import_path_variables() | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-m", _MODULE, str(os.getpid())]
        with _starting, job_signals_blocked():  # until it has set its own handlers
            self._process = process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | own
            )
        if self._is_cancelled:
            process.terminate()
        lines = process.communicate(pickle.dumps(order))[0].splitlines()
        if process.returncode < 0:
            return {"error": f"its process ended with signal {-process.returncode}. Is the node out of memory?"}
        if process.returncode or not lines:
            return {"error": f"its process ended with status {process.returncode}. Its own output tells more."}
        return dict(json.loads(lines[-1]))

    def cancel(self) -> None:
        """It does not wait: the process removes what it has uploaded by itself."""
        self._is_cancelled = True
        if self._process:
            self._process.terminate()


class Publisher:
    """Make it and call it on every rank. Without the policy's `publish`, it does nothing."""

    def __init__(self, run: TrainingRun, attempt: Attempt, policy: Policy, fold: str) -> None:
        self._run, self._attempt, self._policy = run, attempt, policy
        self._target = policy.publish and run.saver.access.locate(policy.publish) + fold
        self._saves: list[Ticket] = []  # for the store, and newer than what has been published
        self._due_at = -math.inf
        self._latest: _Publication | None = None
        self._hold: int | None = None

    def give_way_to(self, other: "Publisher") -> None:
        """Two that read the same variable would delete each other's shards."""
        if self._target == other._target:
            self._target = None

    def check(self) -> None:
        """Raises CheckpointError unless the weights can go to the target."""
        if self._target:
            self._run.ranks.from_first(self._check)

    def _check(self) -> None:
        saver, target, folder = self._run.saver, self._target or "", self._attempt.folder
        first_name = urls.relative(target, folder).partition("/")[0] if urls.is_inside(target, folder) else ""
        if target == folder or first_name.endswith(".ckpt"):
            raise SettingsError(f"publish={target!r} is where the run's checkpoints are. Give it a folder of its own.")
        try:
            if not all(saver.access.spec(url).backend.crosses_processes for url in (folder, target)):
                raise SettingsError(f"another process cannot open it or {folder}. Use a URL with storage_options.")
            check_folder_name(target, saver.access.store)
            saver.check(target)
            model_folder.entries_in(saver.store(target, with_tiers=False), target)
        except OutageError as error:  # which must not keep a restarted job from training
            log.error("Cannot publish to %s for now: %s", redact(target), error)
        except CheckpointError as error:
            raise SettingsError(f"Cannot publish to {target}: {error}") from None

    def follow(self, ticket: Ticket | None) -> None:
        if self._target and ticket and self._run.ranks.rank == 0:
            committed = [save for save in self._saves if save.state == "committed"]
            self._saves = [*committed[-1:], *(save for save in self._saves if save.state == "pending"), ticket]

    def after_batch(self, now: float) -> None:
        if self._hold is not None:
            if not (self._latest and self._latest.ended.is_set()):
                return
            self._release()
        if self._saves and now >= self._due_at:
            for index, save in reversed(list(enumerate(self._saves))):
                if save.state == "committed":
                    self._saves, self._due_at = self._saves[index + 1 :], now + self._policy.publish_interval
                    self._start(save.url, save.step, self._attempt.number)
                    return

    def _start(self, checkpoint: str, step: int | None, attempt: int) -> None:
        saver, folder, target = self._run.saver, self._attempt.folder, self._target or ""
        settings = replace(saver.settings, storage_options=None, filesystem=None)
        stores = saver.access.spec(folder), saver.access.spec(target)
        order = Order(folder, attempt, checkpoint, target, self._policy.publish_dtype, settings, stores)
        self._hold = saver.operations.ledger.hold()  # so that rotation spares the checkpoint
        self._latest = _Publication(order, step, self._latest)

    def _release(self) -> None:
        hold, self._hold = self._hold, None
        if hold is not None:
            self._run.saver.operations.release(hold)

    def cancel(self) -> None:
        if self._latest:
            self._latest.cancel()
        self._release()

    def publish_last(self, notice: Notice, has_claimed: bool) -> None:
        """Once nothing is pending. It returns when the run's newest weights are published, or at a notice."""
        if not self._target:
            return
        ranks = self._run.ranks
        if ranks.rank == 0 and (newest := self._attempt.newest()) and self._attempt.is_on_line(newest[0]):
            self._start(*newest, self._attempt.number - (not has_claimed))
        with waiting_for(lambda: f"the last weights to be published to {self._target}"):
            # Many short collectives: one long one would outlast the group's timeout.
            while not ranks.any(bool(notice.vote)) and ranks.any(
                bool(self._latest and not self._latest.ended.wait(0.1))
            ):
                pass
        self.cancel()

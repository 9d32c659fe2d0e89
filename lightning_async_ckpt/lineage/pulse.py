"""An attempt's heartbeat, as it is stored beside its record. Each attempt has a file of its own."""

import json
import os
import socket
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import psutil

from ..errors import CorruptCheckpointError
from ..storage import urls
from ..storage.base import Entry, Store
from . import attempts
from .record import Record

PERIOD = 20.0
SILENT_AFTER = 3 * PERIOD + 5
STARTING = "starting.pulse"  # of a job that is long in its set-up or restore, and so has no attempt yet
_LARGEST = 1 << 20

Ending = Literal["finished", "notice", "error", "hang", "overtaken", "interrupted"]


@dataclass(frozen=True, slots=True)
class Pulse:
    """Times are seconds since the job's set-up began, so only `written` depends on its clock."""

    host: str = ""
    machine: str = ""
    pid: int = 0
    written: float = 0.0
    seconds: float = 0.0
    parent: int = 0  # the attempt that saved what this one has resumed, or 0
    # The time, the step and the seconds spent in steps, from the first step's start to the last one's end.
    track: list[tuple[float, int, float]] = field(default_factory=list)
    saves: list[tuple[float, int]] = field(default_factory=list)  # the time and step of those that the store has got
    newest: list[tuple[str, int, int]] = field(default_factory=list)  # the name, step and attempt; some may be pending
    is_diverged: bool = False
    hung_for: float = 0.0
    ending: Ending | None = None
    error: str | None = None  # the exception's class alone, since its text may hold a credential

    def encode(self) -> bytes:
        return json.dumps({"format": 1} | asdict(self), separators=(",", ":")).encode()


def name_of(record: Record) -> str:
    """With the owner, since a job that began while the store was down may have another's number."""
    return f"{record.attempt}-{record.owner}.pulse"


def finished_name(record: Record) -> str:
    return f"{record.attempt}.finished"


def url_of(folder: str, name: str) -> str:
    return urls.join(folder, attempts.FOLDER, name)


def read(store: Store, url: str) -> Pulse | None:
    """None if it is missing or damaged."""
    with suppress(CorruptCheckpointError, KeyError, TypeError, ValueError):
        fields = json.loads(store.get(url, _LARGEST) or b"")
        return Pulse(**{name: convert(fields[name]) for name, convert in _TYPES.items()})
    return None


_TYPES: dict[str, Any] = {
    **dict.fromkeys(("host", "machine"), str),
    **dict.fromkeys(("pid", "parent"), int),
    **dict.fromkeys(("written", "seconds", "hung_for"), float),
    **dict.fromkeys(("ending", "error"), lambda text: text and str(text)),
    "is_diverged": bool,
    "track": lambda rows: [(float(time), int(step), float(worked)) for time, step, worked in rows],
    "saves": lambda rows: [(float(time), int(step)) for time, step in rows],
    "newest": lambda rows: [(name, int(step), int(by)) for name, step, by in rows if urls.is_safe_name(name)],
}


def machine() -> str:
    """The same for two processes only if a process id means the same to both. Empty where that cannot be told."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    return ""


def is_beating(pulse: Pulse, file: Entry, now: float) -> bool:
    """`now` is by the store's clock. On the job's own machine, a kill shows at once."""
    is_dead = bool(pulse.machine) and pulse.machine == machine() and not psutil.pid_exists(pulse.pid)
    return not (pulse.ending or is_dead) and now - (file.modified or pulse.written) < SILENT_AFTER


def live(store: Store, folder: str) -> Pulse | None:
    """The heartbeat of a job that is training in `folder` or about to, if there is one.

    A job that was killed on another machine counts for up to `SILENT_AFTER` seconds more.
    """
    for name in (name_of(attempts.newest(store, folder)), STARTING):
        file = store.stat(url_of(folder, name))
        if file and (pulse := read(store, file.url)) and is_beating(pulse, file, store.now(folder)):
            return pulse
    return None


def mark_finished(store: Store, folder: str) -> None:
    """For a job that finds nothing to train. It changes nothing in a run that is live, or known to be finished."""
    record = attempts.newest(store, folder)
    last, marker = read(store, url_of(folder, name_of(record))), url_of(folder, finished_name(record))
    if record.attempt and not ((last and last.ending == "finished") or store.stat(marker) or live(store, folder)):
        store.put(marker, b"")

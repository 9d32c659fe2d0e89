"""`status`."""

from argparse import Namespace
from typing import Any

from .._util.units import format_duration
from ..errors import NotFoundError
from ..lineage import status
from ..lineage.status import Status
from ..lineage.timeline import Stretch
from ..storage import urls
from ..storage.access import Access
from .output import FOUND_PROBLEM, OK, Result, table
from .target import open_store, require_something

_ENDINGS = {
    "finished": "it reached its last step",
    "notice": "it saved and stopped on a notice",
    "error": "it failed with {error}",
    "hang": "it hung, and exited at hang_timeout",
    "overtaken": "another job took the run over",
    "interrupted": "it was interrupted",
}


def _attempt(found: Status, stretch: Stretch, kept: dict[int, int]) -> dict[str, Any]:
    pulse, until = stretch.pulse, kept.get(stretch.attempt, stretch.first_step)
    is_running = stretch is found.current and found.is_beating
    return {
        "attempt": stretch.attempt,
        "host": pulse.host,
        "started": stretch.started,
        "seconds": pulse.seconds,
        "first_step": stretch.first_step,
        "last_step": max(stretch.last_step, until),
        "ended": pulse.ending or (None if is_running else "silent"),
        "error": pulse.error,
        "diverged": pulse.is_diverged,
        "steps_done_twice": max(0, stretch.last_step - until),
    }


def _attempts(found: Status) -> list[dict[str, Any]]:
    kept = found.kept
    unknown = dict.fromkeys(("started", "seconds", "first_step", "last_step", "error", "diverged", "steps_done_twice"))
    rows = [_attempt(found, stretch, kept) for stretch in found.stretches.values()]
    rows += (
        {"attempt": record.attempt, "host": record.host, "ended": "rollback" if record.is_rollback else "unknown"}
        | unknown
        for record in found.without_heartbeat
    )
    return sorted(rows, key=lambda row: row["attempt"])


def _detail(found: Status) -> str:
    if found.starting and not found.is_beating:
        seconds = format_duration(found.starting.seconds)
        return f"a job on {found.starting.host} has been in its set-up or restore for {seconds}"
    if found.is_marked_finished:
        return "a job has found no step left to train"
    if found.record.is_rollback:
        return f"a rollback or a fork has chosen {found.record.origin}, and the next job goes on from there"
    if not found.current:
        return "it has no heartbeat, so it is from an earlier release, or its job died at once"
    pulse = found.current.pulse
    if found.state == "diverged":
        return "its state holds NaN or infinity, so nothing is saved" + ", yet its job runs on" * found.is_beating
    if pulse.ending:
        return _ENDINGS.get(pulse.ending, pulse.ending).format(error=pulse.error or "an exception")
    if found.state == "hung":
        return f"no step has ended for {format_duration(pulse.hung_for)}; each rank's log shows where it stands"
    if found.is_beating:
        return f"on {pulse.host}"
    return f"its job on {pulse.host} was killed, is frozen, or cannot reach the store"


def describe(found: Status) -> dict[str, Any]:
    stored, current = found.stored, found.current
    return {
        "url": found.folder,
        "state": found.state,
        "detail": _detail(found),
        "step": found.step,
        "stored_step": stored and stored.step,
        "stored_url": stored and urls.join(found.folder, stored.name),
        "stored_age": max(0.0, found.now - stored.committed) if stored and stored.committed else None,
        "heartbeat_age": current and max(0.0, found.now - (current.file.modified or current.pulse.written)),
        "goodput": found.goodput,
        "attempts": _attempts(found),
    }


def _duration(seconds: float | None, suffix: str = "") -> str | None:
    return None if seconds is None else format_duration(seconds) + suffix


def _percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.1%}"


def _in_full(entry: dict[str, Any], now: float) -> str:
    age = _duration(entry["stored_age"], " ago") or "at an unknown time"
    facts = [
        ("Run", entry["url"]),
        ("State", f"{entry['state']}: {entry['detail']}"),
        ("Step", entry["step"]),
        ("Stored", f"step {entry['stored_step']}, {age}" if entry["stored_url"] else "nothing yet"),
        ("Heartbeat", _duration(entry["heartbeat_age"], " ago")),
        ("Goodput", _percent(entry["goodput"])),
    ]
    rows = [
        (
            *(row["attempt"], row["host"], _duration(row["started"] and now - row["started"], " ago")),
            _duration(row["seconds"]),
            row["started"] and f"{row['first_step']} to {row['last_step']}",
            row["steps_done_twice"],
            ", ".join(filter(None, (row["ended"] or "not yet", row["error"], row["diverged"] and "diverged"))),
        )
        for row in entry["attempts"]
    ]
    heading = ("ATTEMPT", "HOST", "STARTED", "LASTED", "STEPS", "DONE TWICE", "ENDED")
    return table(facts) + f"\n\n{table([heading, *rows])}" * bool(rows)


def _one_line_each(entries: list[dict[str, Any]]) -> str:
    rows = (
        (
            *(e["state"], e["step"], e["stored_step"], _duration(e["stored_age"])),
            *(len(e["attempts"]), _percent(e["goodput"]), e["url"]),
        )
        for e in entries
    )
    return table([("STATE", "STEP", "STORED", "AGE", "ATTEMPTS", "GOODPUT", "RUN"), *rows])


def run(arguments: Namespace) -> Result:
    store = open_store(url := Access().locate(arguments.url))
    runs = status.find(store, url, now := store.now(url))
    if not runs:
        require_something(store, url)
        raise NotFoundError(
            f"There is no run in or below {url}. Give the folder of a job that saves continuously, which shows from "
            "its first step on. `ls` lists checkpoints of any kind."
        )
    if arguments.plot:
        from .plot import draw

        draw(runs, arguments.plot)
    entries = [describe(found) for found in runs]
    verdict = OK if all(entry["state"] in ("running", "finished") for entry in entries) else FOUND_PROBLEM
    if runs[0].folder != url:
        return Result(entries, _one_line_each(entries), verdict)
    text = "\n\n".join(_in_full(entry, now) for entry in entries)
    return Result(entries[0] | {"folds": entries[1:]}, text, verdict)

"""What one start of a run writes down about the run. Each record is complete, and is never changed."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from ..errors import CorruptCheckpointError
from .milestones import Period

_FORMAT = 1
_ADDED = ("periods", "times", "offsets", "rollback", "origin", "undone")  # which earlier records lack


@dataclass(frozen=True, slots=True)
class Start:
    """The checkpoint at which a line begins."""

    place: str
    fingerprint: str | None = None  # recognises it in another place, as after a new download

    def is_same(self, other: "Start") -> bool:
        return self.place == other.place or (self.fingerprint is not None and self.fingerprint == other.fingerprint)


@dataclass(frozen=True, slots=True)
class Record:
    """The default is that of a folder which has none."""

    attempt: int = 0
    owner: str = ""  # tells two jobs apart that claim one attempt
    host: str = ""
    line: int = 0  # the first attempt of the current line; what earlier ones saved is abandoned
    start: Start | None = None
    keep_every: int | None = None
    milestones: dict[str, int] = field(default_factory=dict)  # by file name, the attempt that saved it
    damaged: dict[str, int] = field(default_factory=dict)  # likewise
    experiment: dict[str, Any] = field(default_factory=dict)
    # The run's time is the seconds that it has trained. It joins differences within attempts, so no two clocks meet.
    periods: tuple[Period, ...] = ()
    offsets: dict[str, float] = field(default_factory=dict)  # by attempt, from its clock to the run's time
    times: dict[str, float] = field(default_factory=dict)  # the run's time of the milestones, whose stamps are not read
    rollback: int = 0  # the last record that `rollback` or `fork` has written
    origin: str | None = None  # the checkpoint that it chose, for as long as the line is the one it began
    undone: list[str] = field(default_factory=list)  # the ids of the saves that it left behind

    @property
    def is_rollback(self) -> bool:
        """Whether a command has written it, and not a job."""
        return 0 < self.rollback == self.attempt

    @property
    def start_names(self) -> list[str]:
        """Of the checkpoints at which the line begins, which retention leaves alone."""
        return list(filter(None, [self.start.place if self.start else None, self.origin]))

    def encode(self) -> str:
        return json.dumps({"format": _FORMAT} | asdict(self))

    @classmethod
    def decode(cls, text: str | bytes, url: str) -> "Record":
        try:
            fields = json.loads(text)
            if fields["format"] > _FORMAT:
                raise CorruptCheckpointError(f"{url} is from a later release. Upgrade lightning-async-ckpt.")
            known = {name: fields[name] for name in cls.__dataclass_fields__ if name in fields or name not in _ADDED}
            known["periods"] = tuple(Period(*period) for period in known.get("periods", ()))
            known["start"] = known["start"] and Start(**known["start"])
            return cls(**known)
        except (KeyError, TypeError, ValueError):
            raise CorruptCheckpointError(
                f"The run's record {url} is damaged. Delete that file, and the record before it counts."
            ) from None

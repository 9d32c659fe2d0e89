"""Decide when a job without progress hangs. A state machine without I/O or clock."""

import math
from enum import Enum, auto

LEAST_SECONDS = 60.0
PATIENT_SECONDS = 1800.0  # for a wait that has a reason
_TIMES_LONGEST = 5


class Reason(Enum):
    NONE = auto()
    ONE_OFF = auto()  # such as a compile or a save, which says nothing about the run's usual pace
    FIRST_OF_ITS_KIND = auto()  # such as the first validation, which shows how long the others will take
    # Its save. A rank cannot tell another's slow store from a hang, so it reports the wait but leaves the exit to that.
    OTHER_RANK = auto()


class Idleness:
    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout or math.inf
        self.seconds = 0.0  # since the last progress
        self._unexplained = self._own_fault = self._usual = self._longest = 0.0

    def note_progress(self) -> None:
        self._longest = max(self._longest, self._usual)
        self.seconds = self._unexplained = self._own_fault = self._usual = 0.0

    def note_wait(self, seconds: float, reason: Reason = Reason.NONE) -> None:
        self.seconds += seconds
        self._usual += 0.0 if reason is Reason.ONE_OFF else seconds
        self._unexplained = self._unexplained + seconds if reason in (Reason.NONE, Reason.OTHER_RANK) else 0.0
        self._own_fault = self._own_fault + seconds if reason is Reason.NONE else 0.0

    @property
    def until_report(self) -> float:
        limit = max(LEAST_SECONDS, _TIMES_LONGEST * self._longest)
        return min(limit - self._unexplained, max(limit, PATIENT_SECONDS) - self.seconds, self.until_exit)

    @property
    def until_exit(self) -> float:
        return min(self._timeout - self._own_fault, self.until_end_of_patience)

    @property
    def until_end_of_patience(self) -> float:
        return self._timeout + PATIENT_SECONDS - self.seconds

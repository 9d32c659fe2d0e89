"""When to say that work is stuck, and that it moves again. A state machine without I/O."""

from .._util.reporting import FIRST_WORD_SECONDS, REMINDER_SECONDS
from .messages import Stalled

TICK = 1.0


class Stalls:
    """It counts ticks, not time, so a job that a scheduler suspends and resumes is not taken for stuck."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._next_word = FIRST_WORD_SECONDS

    def tick(self, cause: str | None) -> Stalled | None:
        """Call it every `TICK` seconds, with the reason why work is stuck just now, if it is."""
        if cause is None:
            report = Stalled(None, self.seconds) if self._next_word > FIRST_WORD_SECONDS else None
            self.seconds, self._next_word = 0.0, FIRST_WORD_SECONDS
            return report
        self.seconds += TICK
        if self.seconds < self._next_word:
            return None
        self._next_word += REMINDER_SECONDS
        return Stalled(cause, self.seconds)

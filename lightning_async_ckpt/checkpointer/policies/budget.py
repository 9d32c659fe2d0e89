"""Save as often as a share of the training time pays for."""

from collections import deque
from statistics import fmean, median

from .policy import Policy

_REMEMBERED_STEPS = 64


class Budget:
    """A save costs its pause, and what the steps lose beside its upload. With a tier, only some are uploaded."""

    def __init__(self, policy: Policy, now: float, has_tier: bool = False) -> None:
        self._policy, self._has_tier, self._saved_at, self._uploaded_at = policy, has_tier, now, now
        self._costs: deque[float] = deque(maxlen=4)
        self._quiet: deque[float] = deque(maxlen=_REMEMBERED_STEPS)
        self._disturbed: list[float] = []

    @property
    def cost(self) -> float:
        return fmean(self._costs) if self._costs else 0.0

    @property
    def interval(self) -> float:
        return max(0.0 if self._has_tier else self._policy.upload_interval, self.cost / self._policy.overhead)

    def note_step(self, seconds: float, is_uploading: bool) -> None:
        (self._disturbed if is_uploading else self._quiet).append(seconds)

    def note_save(self, now: float, for_store: bool = True) -> None:
        self._saved_at, self._uploaded_at = now, now if for_store else self._uploaded_at

    def note_commit(self, pause: float) -> None:
        # Medians, so that a validation or an epoch's end among the steps does not count.
        slowdown = median(self._disturbed) - median(self._quiet) if self._disturbed and self._quiet else 0.0
        self._costs.append(pause + max(0.0, slowdown) * len(self._disturbed))
        self._disturbed = []

    def is_due(self, now: float) -> bool:
        return now - self._saved_at >= self.interval

    def is_upload_due(self, now: float) -> bool:
        return now - self._uploaded_at >= self._policy.upload_interval

"""When a continuous checkpoint is due. A state machine without I/O."""

import math
from collections import deque
from dataclasses import dataclass
from statistics import fmean, median

from lightning_async_ckpt.errors import SettingsError

_REMEMBERED_STEPS = 64


@dataclass(frozen=True, slots=True)
class Policy:
    overhead: float = 0.01
    upload_interval: float = 60.0
    keep: int = 2
    keep_every: int | None = None
    allow_changes: bool = False

    def __post_init__(self) -> None:
        def is_number(value: object) -> bool:
            return isinstance(value, int | float) and not isinstance(value, bool)

        checks = {
            "overhead": (is_number(self.overhead) and 0 < self.overhead < 1, "a share between 0 and 1, such as 0.01"),
            "upload_interval": (
                is_number(self.upload_interval) and 0 <= self.upload_interval < math.inf,
                "a number of seconds",
            ),
            "keep": (type(self.keep) is int and self.keep >= 1, "a whole number from 1"),
            "keep_every": (
                self.keep_every is None or (type(self.keep_every) is int and self.keep_every >= 1),
                "a whole number of steps from 1, or None",
            ),
            "allow_changes": (type(self.allow_changes) is bool, "True or False"),
        }
        for name, (is_valid, expected) in checks.items():
            if not is_valid:
                raise SettingsError(f"{name}={getattr(self, name)!r} is not valid. Give {expected}.")


DEFAULT = Policy()


class Schedule:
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

    @property
    def step_seconds(self) -> float:
        return median(self._quiet or self._disturbed or [0.0])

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

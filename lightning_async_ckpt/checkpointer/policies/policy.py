"""The keywords that every adapter takes for its continuous checkpoints."""

import math
from dataclasses import dataclass

from lightning_async_ckpt.errors import SettingsError


def check_counts(**counts: object) -> None:
    for name, count in counts.items():
        if count is not None and (type(count) is not int or count < 1):
            raise SettingsError(f"{name}={count!r} is not valid. Give a whole number from 1.")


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

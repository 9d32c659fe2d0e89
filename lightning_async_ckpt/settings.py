"""One frozen settings object, read from arguments and the environment."""

import difflib
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from functools import lru_cache
from typing import Any, Literal, Optional, TypedDict

from ._util import parsers
from ._util.parsers import option
from ._util.text import unquoted
from ._util.units import GIB, MIB
from .errors import SettingsError

if sys.version_info >= (3, 11):
    from typing import NotRequired
else:
    try:
        from typing_extensions import NotRequired
    except ImportError:  # the .pth file imports this module, perhaps before other packages are on the path
        NotRequired = Optional

VARIABLE = "LIGHTNING_ASYNC_CKPT"
CONTINUOUS = f"{VARIABLE}_CONTINUOUS"
ALLOW_CHANGES = f"{VARIABLE}_ALLOW_CHANGES"

Place = str | os.PathLike[str]
Size = int | str
Duration = float | str | timedelta
# As a keyword, None leaves a setting to its variable or default. `defer=None` reads as "none", so it has "default".
Defer = Literal["default", "none", "optimizer", "parameters"] | None


class SettingsKeywords(TypedDict, total=False):
    """What `**settings` takes, for editors and LightningCLI. `url` is an argument of its own, as it may come first.

    Older versions of LightningCLI's parser ignore `total`, and need the `NotRequired`.
    """

    storage_options: NotRequired[Mapping[str, Any] | None]
    filesystem: NotRequired[Any]
    memory_budget: NotRequired[Size | None]
    when_full: NotRequired[Literal["wait", "supersede"] | None]
    defer: NotRequired[Defer]
    on_error: NotRequired[Literal["raise", "warn"] | None]
    consolidate: NotRequired[bool | None]
    part_size: NotRequired[Size | None]
    concurrency: NotRequired[int | None]
    bandwidth: NotRequired[Size | None]
    reuse: NotRequired[bool | None]
    retry_timeout: NotRequired[Duration | None]
    commit_timeout: NotRequired[Duration | None]
    grace: NotRequired[Duration | None]
    spill_dir: NotRequired[Place | None]
    spill_limit: NotRequired[Size | None]
    device_clone: NotRequired[bool | None]
    peer_copies: NotRequired[int | None]
    upload_together: NotRequired[bool | None]


class PolicyKeywords(TypedDict, total=False):
    """What `**policy` takes: the options of a continuous run. They are the fields of `Policy`."""

    overhead: NotRequired[float | None]
    upload_interval: NotRequired[Duration | None]
    keep: NotRequired[int | None]
    keep_every: NotRequired[int | str | timedelta | None]
    allow_changes: NotRequired[bool | None]
    hang_timeout: NotRequired[Duration | None]
    publish: NotRequired[Place | None]
    publish_interval: NotRequired[Duration | None]
    publish_dtype: NotRequired[Any]
    watch: NotRequired[str | None]
    watch_endpoint: NotRequired[str | None]


class RunKeywords(PolicyKeywords, SettingsKeywords, total=False):
    """For what takes both a policy and settings."""


POLICY_VARIABLES = tuple(f"{VARIABLE}_{name.upper()}" for name in PolicyKeywords.__annotations__)
NEED_THE_VARIABLE = (f"{VARIABLE}_URL", CONTINUOUS, *POLICY_VARIABLES)


@dataclass(frozen=True, slots=True)
class Settings:
    """The options of a `Saver`. docs/reference/settings.md describes each one.

        Saver(Settings.read(bandwidth="200MB", spill_dir="/scratch/tier"))

    Build it with `Settings.read`, which checks the values and reads the environment variables.
    """

    url: str | None = option(None, parsers.PLACE)
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    filesystem: Any = field(default=None, repr=False)
    memory_budget: int | None = option(None, parsers.size(16 * MIB))
    when_full: Literal["wait", "supersede"] = option("wait", parsers.choice("wait", "supersede"))
    defer: Literal["none", "optimizer", "parameters"] = option(
        "optimizer", parsers.choice("none", "optimizer", "parameters")
    )
    on_error: Literal["raise", "warn"] = option("raise", parsers.choice("raise", "warn"))
    consolidate: bool = option(False, parsers.FLAG)
    part_size: int = option(16 * MIB, parsers.size(5 * MIB, 5 * GIB))
    concurrency: int = option(32, parsers.count(1, 512))
    bandwidth: int | None = option(None, parsers.size(64 << 10))
    reuse: bool = option(True, parsers.FLAG)
    retry_timeout: float = option(300.0, parsers.SECONDS)
    commit_timeout: float = option(1800.0, parsers.SECONDS)
    grace: float = option(120.0, parsers.SECONDS)
    spill_dir: str | None = option(None, parsers.optional(parsers.DIRECTORY))
    spill_limit: int = option(100 * GIB, parsers.size(MIB))
    device_clone: bool = option(True, parsers.FLAG)
    peer_copies: int = option(0, parsers.count(0, 16))
    upload_together: bool = option(True, parsers.FLAG)

    @classmethod
    def read(
        cls, *, storage_options: Mapping[str, Any] | None = None, filesystem: Any = None, **arguments: Any
    ) -> "Settings":
        """Settings from these keywords, or else from `LIGHTNING_ASYNC_CKPT_*` variables, or else the defaults.

            Settings.read(memory_budget="8GiB", storage_options={"profile": "training"})

        Raises SettingsError for an unknown name or an unusable value.
        """
        if storage_options is not None and not isinstance(storage_options, Mapping):
            raise SettingsError(f"storage_options must be a dict, not {type(storage_options).__name__}.")
        if storage_options and filesystem is not None:
            raise SettingsError("Give storage_options or filesystem, not both: a filesystem has its own options.")
        parsers.check_keywords(arguments, [*_PARSERS, "storage_options", "filesystem"])
        values = _from_environment()
        for name, value in arguments.items():
            if value != ("default" if name == "defer" else None):
                values[name] = parsers.parse(_PARSERS[name], value, label=name)
        if values.get("peer_copies") and not values.get("spill_dir"):
            raise SettingsError("peer_copies keeps its copies in the nodes' tiers. Set spill_dir too.")
        return cls(storage_options=storage_options, filesystem=filesystem, **values)


_PARSERS = parsers.of_options(Settings)


def read_toggle() -> bool | str:
    """The value of LIGHTNING_ASYNC_CKPT: off, on, or the place that checkpoints go to."""
    value = unquoted(os.environ.get(VARIABLE, ""))
    if value.lower() in parsers.ON + parsers.OFF:
        return value.lower() in parsers.ON
    if ":/" in value or value.startswith(("/", "./", "../", "~")):
        return value
    raise SettingsError(
        f"{VARIABLE}={value!r} is not understood. Use 1 (on), 0 (off), "
        "a URL such as s3://bucket/run, or a path that starts with / or ./"
    )


def read_continuous() -> bool:
    return bool(parsers.parse(parsers.FLAG, os.environ.get(CONTINUOUS, ""), label=CONTINUOUS))


def check_variable_names() -> None:
    """Reject a variable that is plainly meant for this package but is none of its names."""
    _check_names(frozenset(os.environ))


@lru_cache(maxsize=1)  # comparing a large environment takes tens of milliseconds
def _check_names(names: frozenset[str]) -> None:
    known = [VARIABLE, CONTINUOUS, *POLICY_VARIABLES, *(f"{VARIABLE}_{name.upper()}" for name in _PARSERS)]
    for name in names.difference(known):
        if name.upper().startswith(VARIABLE) or difflib.get_close_matches(name.upper(), known, cutoff=0.85):
            raise SettingsError(f"There is no variable {name}. {parsers.suggest(name.upper(), known)}")


def _from_environment() -> dict[str, Any]:
    check_variable_names()
    toggle = read_toggle()
    values: dict[str, Any] = {"url": toggle} if isinstance(toggle, str) else {}
    return values | parsers.read_variables(_PARSERS, VARIABLE)

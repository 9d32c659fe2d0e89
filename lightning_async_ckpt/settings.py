"""One frozen settings object, read from arguments and the environment."""

import difflib
import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import lru_cache
from typing import Any, Literal, Optional, TypedDict

from ._util.text import unquoted
from ._util.units import GIB, MIB, format_size, parse_size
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
NEED_THE_VARIABLE = (f"{VARIABLE}_URL", CONTINUOUS)
_ON = ("1", "true", "yes", "on")
_OFF = ("", "0", "false", "no", "off")

Place = str | os.PathLike[str]
Size = int | str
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
    retry_timeout: NotRequired[float | None]
    commit_timeout: NotRequired[float | None]
    grace: NotRequired[float | None]
    spill_dir: NotRequired[Place | None]
    spill_limit: NotRequired[Size | None]
    device_clone: NotRequired[bool | None]
    peer_copies: NotRequired[int | None]
    upload_together: NotRequired[bool | None]


_Parser = tuple[Callable[[Any], Any], str]


def _number(convert: Callable[[str], float], low: float, high: float, expected: str) -> _Parser:
    def parse(value: Any) -> float:
        number = convert(str(value))
        if not low <= number <= high:
            raise ValueError
        return number

    return parse, expected


def _count(low: int, high: int) -> _Parser:
    return _number(int, low, high, f"a whole number from {low} to {high}")


def _size(low: int, high: float = math.inf) -> _Parser:
    bounds = f"at least {format_size(low)}" + (f" and at most {format_size(high)}" if high < math.inf else "")
    return _number(parse_size, low, high, f"a size such as '64MiB' or a number of bytes, {bounds}")


def _choice(*choices: str) -> _Parser:
    return lambda value: choices[choices.index(str(value).lower())], " or ".join(map(repr, choices))


def _flag(value: Any) -> bool:
    if str(value).lower() not in _ON + _OFF:
        raise ValueError
    return str(value).lower() in _ON


def _place(value: Any) -> str:
    if not os.fspath(value):
        raise ValueError
    return os.fspath(value)


def _directory(value: Any) -> str:
    if ":/" in _place(value):
        raise ValueError
    return os.path.abspath(os.path.expanduser(value))


_FLAG = (_flag, "true or false")
_SECONDS = _number(float, 0, 1e9, "a number of seconds")


def _setting(default: Any, parser: _Parser) -> Any:
    return field(default=default, metadata={"parser": parser})


@dataclass(frozen=True, slots=True)
class Settings:
    """The options of a `Saver`. docs/reference/settings.md describes each one.

        Saver(Settings.read(bandwidth="200MB", spill_dir="/scratch/tier"))

    Build it with `Settings.read`, which checks the values and reads the environment variables.
    """

    url: str | None = _setting(None, (_place, "a URL or a path"))
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    filesystem: Any = field(default=None, repr=False)
    memory_budget: int | None = _setting(None, _size(16 * MIB))
    when_full: Literal["wait", "supersede"] = _setting("wait", _choice("wait", "supersede"))
    defer: Literal["none", "optimizer", "parameters"] = _setting(
        "optimizer", _choice("none", "optimizer", "parameters")
    )
    on_error: Literal["raise", "warn"] = _setting("raise", _choice("raise", "warn"))
    consolidate: bool = _setting(False, _FLAG)
    part_size: int = _setting(16 * MIB, _size(5 * MIB, 5 * GIB))
    concurrency: int = _setting(32, _count(1, 512))
    bandwidth: int | None = _setting(None, _size(64 << 10))
    reuse: bool = _setting(True, _FLAG)
    retry_timeout: float = _setting(300.0, _SECONDS)
    commit_timeout: float = _setting(1800.0, _SECONDS)
    grace: float = _setting(120.0, _SECONDS)
    spill_dir: str | None = _setting(None, (_directory, "a local directory"))
    spill_limit: int = _setting(100 * GIB, _size(MIB))
    device_clone: bool = _setting(True, _FLAG)
    peer_copies: int = _setting(0, _count(0, 16))
    upload_together: bool = _setting(True, _FLAG)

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
        values = _from_environment()
        for name, value in arguments.items():
            if name not in _PARSERS:
                known = [*_PARSERS, "storage_options", "filesystem"]
                raise SettingsError(f"There is no setting {name!r}. {_suggest(name, known)}")
            if value != ("default" if name == "defer" else None):
                values[name] = _parse(_PARSERS[name], value, label=name)
        if values.get("peer_copies") and not values.get("spill_dir"):
            raise SettingsError("peer_copies keeps its copies in the nodes' tiers. Set spill_dir too.")
        return cls(storage_options=storage_options, filesystem=filesystem, **values)


_PARSERS: dict[str, _Parser] = {each.name: each.metadata["parser"] for each in fields(Settings) if each.metadata}


def read_toggle() -> bool | str:
    """The value of LIGHTNING_ASYNC_CKPT: off, on, or the place that checkpoints go to."""
    value = unquoted(os.environ.get(VARIABLE, ""))
    if value.lower() in _ON + _OFF:
        return value.lower() in _ON
    if ":/" in value or value.startswith(("/", "./", "../", "~")):
        return value
    raise SettingsError(
        f"{VARIABLE}={value!r} is not understood. Use 1 (on), 0 (off), "
        "a URL such as s3://bucket/run, or a path that starts with / or ./"
    )


def read_continuous() -> bool:
    return bool(_parse(_FLAG, os.environ.get(CONTINUOUS, ""), label=CONTINUOUS))


def read_allow_changes() -> bool:
    return bool(_parse(_FLAG, os.environ.get(ALLOW_CHANGES, ""), label=ALLOW_CHANGES))


def check_variable_names() -> None:
    """Reject a variable that is plainly meant for this package but is none of its names."""
    _check_names(frozenset(os.environ))


@lru_cache(maxsize=1)  # comparing a large environment takes tens of milliseconds
def _check_names(names: frozenset[str]) -> None:
    known = [VARIABLE, CONTINUOUS, ALLOW_CHANGES, *(f"{VARIABLE}_{name.upper()}" for name in _PARSERS)]
    for name in names.difference(known):
        if name.upper().startswith(VARIABLE) or difflib.get_close_matches(name.upper(), known, cutoff=0.85):
            raise SettingsError(f"There is no variable {name}. {_suggest(name.upper(), known)}")


def _from_environment() -> dict[str, Any]:
    check_variable_names()
    toggle = read_toggle()
    values: dict[str, Any] = {"url": toggle} if isinstance(toggle, str) else {}
    for name in _PARSERS:
        variable = f"{VARIABLE}_{name.upper()}"
        if text := unquoted(os.environ.get(variable, "")):
            values[name] = _parse(_PARSERS[name], text, label=variable)
    return values


def _parse(form: _Parser, value: Any, label: str) -> Any:
    parser, expected = form
    try:
        return parser(unquoted(value) if isinstance(value, str) else value)
    except (TypeError, ValueError):
        raise SettingsError(f"{label}={value!r} is not valid. Give {expected}.") from None


def _suggest(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), n=1)
    return f"Did you mean {close[0]}?" if close else f"The names are: {', '.join(known)}."

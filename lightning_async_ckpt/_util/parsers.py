"""Read a keyword's or a variable's value. A parser is a function, and what it expects in words."""

import difflib
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import field, fields
from typing import Any

from ..errors import SettingsError
from .text import unquoted
from .units import MeaninglessError, format_size, parse_duration, parse_size

ON = ("1", "true", "yes", "on")
OFF = ("", "0", "false", "no", "off")

Parser = tuple[Callable[[Any], Any], str]


def number(convert: Callable[[str], float], low: float, high: float, expected: str) -> Parser:
    def read(value: Any) -> float:
        found = convert(str(value))
        if not low <= found <= high:
            raise ValueError
        return found

    return read, expected


def count(low: int, high: int) -> Parser:
    return number(int, low, high, f"a whole number from {low} to {high}")


def size(low: int, high: float = math.inf) -> Parser:
    bounds = f"at least {format_size(low)}" + (f" and at most {format_size(high)}" if high < math.inf else "")
    return number(parse_size, low, high, f"a size such as '64MiB' or a number of bytes, {bounds}")


def choice(*choices: str) -> Parser:
    return lambda value: choices[choices.index(str(value).lower())], " or ".join(map(repr, choices))


def _flag(value: Any) -> bool:
    if str(value).lower() not in ON + OFF:
        raise ValueError
    return str(value).lower() in ON


def _place(value: Any) -> str:
    if not os.fspath(value):
        raise ValueError
    return os.fspath(value)


def _directory(value: Any) -> str:
    if ":/" in _place(value):
        raise ValueError
    return os.path.abspath(os.path.expanduser(value))


FLAG = (_flag, "true or false")
PLACE = (_place, "a URL or a path")
DIRECTORY = (_directory, "a local directory")
_A_DURATION = "a number of seconds, or a duration such as '90s', '10 min' or '1h30m'"
DURATION = (parse_duration, _A_DURATION)
SECONDS = (lambda value: min(parse_duration(value, may_be_zero=True), 1e9), _A_DURATION)


def optional(parser: Parser) -> Parser:
    """Also takes "none" and "off", which is how a variable says None."""
    convert, expected = parser
    return lambda value: None if str(value).lower() in ("none", "off") else convert(value), expected


def option(default: Any, parser: Parser) -> Any:
    return field(default=default, metadata={"parser": parser})


def of_options(kind: Any) -> dict[str, Parser]:
    """For each field of a dataclass that is an `option`."""
    return {each.name: each.metadata["parser"] for each in fields(kind) if each.metadata}


def read_variables(parsers: Mapping[str, Parser], prefix: str) -> dict[str, Any]:
    variables = {name: f"{prefix}_{name.upper()}" for name in parsers}
    texts = {name: unquoted(os.environ.get(variable, "")) for name, variable in variables.items()}
    return {name: parse(parsers[name], text, label=variables[name]) for name, text in texts.items() if text}


def check_keywords(names: Iterable[str], known: list[str]) -> None:
    for name in names:
        if name not in known:
            raise SettingsError(f"There is no setting {name!r}. {suggest(name, known)}")


def parse(form: Parser, value: Any, label: str) -> Any:
    parser, expected = form
    try:
        return parser(unquoted(value) if isinstance(value, str) else value)
    except (TypeError, ValueError) as error:
        cause = f": {error}" if isinstance(error, MeaninglessError) else ""
        raise SettingsError(f"{label}={value!r} is not valid{cause}. Give {expected}.") from None


def suggest(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), n=1)
    return f"Did you mean {close[0]}?" if close else f"The names are: {', '.join(known)}."

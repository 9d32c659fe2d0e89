"""Byte counts and durations, to and from text."""

import math
import re
from datetime import timedelta

from .text import unquoted

MIB = 1 << 20
GIB = 1 << 30

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?(?:/s)?\s*", re.IGNORECASE)
_BITS = re.compile(r"\s*([\d.]+\s*)(?:([KMGT]i?)b/s|(?i:([kmgt]i?)?(?:bps|bits?(?:/s)?)))(?<!Bps)\s*")


def parse_size(text: str) -> int:
    """Read `1024`, `11MB` or `1.5 GiB` as bytes, and `100Mb/s` or `1Gbps` as bits. Raises ValueError."""
    if bits := _BITS.fullmatch(text):
        return parse_size("".join(filter(None, bits.groups()))) // 8
    match = _SIZE.fullmatch(text)
    if not match:
        raise ValueError(text)
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def format_size(size: float) -> str:
    if size < 1024:
        return f"{size:.0f} B"
    for unit in ("KiB", "MiB", "GiB"):
        size /= 1024
        if size < 1024:
            return f"{size:.1f} {unit}"
    return f"{size / 1024:.1f} TiB"


_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


_WORDS = {"ms millisecond": 0.001, "s sec second": 1, "m min minute": 60, "h hr hour": 3600, "d day": 86400}
_WORDS |= {"w week": 7 * 86400, "mo month": 30 * 86400, "y year": 365 * 86400}
_UNITS = {
    word + "s" * plural: length for words, length in _WORDS.items() for word in words.split() for plural in (0, 1)
}
_UNITS |= {"ms": 0.001}  # and not the plural of "m"
_TERM = r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]+)\s*"


class MeaninglessError(ValueError):
    """Its text says what is wrong with a value, for the user to read."""


def parse_duration(value: float | str | timedelta, may_be_zero: bool = False) -> float:
    """Read `90`, a timedelta, `"10 min"`, `"1h30m"` or `"1 day"` as seconds. Raises ValueError, with the cause."""
    text = unquoted(str(value.total_seconds() if isinstance(value, timedelta) else value)).lower()
    try:
        seconds = float(text)
    except ValueError:
        if not re.fullmatch(f"-?(?:{_TERM})+", text):
            raise MeaninglessError("it is not a number with a unit") from None
        terms = re.findall(_TERM, text)
        if unknown := [unit for _, unit in terms if unit not in _UNITS]:
            raise MeaninglessError(f"{unknown[0]!r} is no unit of time") from None
        seconds = sum(float(number) * _UNITS[unit] for number, unit in terms) * (-1 if text[0] == "-" else 1)
    if not math.isfinite(seconds):
        raise MeaninglessError("it is not finite")
    if seconds < 0 or not (seconds or may_be_zero):
        raise MeaninglessError("it is negative" if seconds else "it is zero")
    return seconds


def format_duration(seconds: float) -> str:
    unit = next((unit for unit, length in _SECONDS.items() if seconds >= 2 * length), "s")
    return f"{max(0.0, seconds) / _SECONDS[unit]:.0f}{unit}"

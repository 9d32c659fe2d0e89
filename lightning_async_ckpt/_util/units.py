"""Byte counts and durations, to and from text."""

import re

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


def parse_duration(text: str) -> float:
    """Read `90`, `30m` or `7d` as seconds. Raises ValueError."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([dhms]?)", text.strip())
    if not match:
        raise ValueError(text)
    return float(match.group(1)) * _SECONDS[match.group(2) or "s"]


def format_duration(seconds: float) -> str:
    unit = next((unit for unit, length in _SECONDS.items() if seconds >= 2 * length), "s")
    return f"{max(0.0, seconds) / _SECONDS[unit]:.0f}{unit}"

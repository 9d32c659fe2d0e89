"""Find ranges of a process's memory among the records that were copied from it."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator

Span = tuple[int, int, str]  # from one byte to another, and the name of the numbers' type


def spans_within(starts: Iterable[int], sizes: Iterable[int], addresses: Iterable[Span]) -> Iterator[tuple[int, Span]]:
    """By the index of each record, which of its bytes lay at `addresses`. The rest of it may hold anything."""
    spans = _merged(addresses)
    ends = [end for _, end, _ in spans]
    for index, (first, size) in enumerate(zip(starts, sizes, strict=True)):
        last, position = first + size, bisect_right(ends, first)
        while position < len(spans) and spans[position][0] < last:
            start, end, dtype = spans[position]
            yield index, (max(start, first) - first, min(end, last) - first, dtype)
            position += 1


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end, dtype in sorted(spans):
        if merged and start <= merged[-1][1] and dtype == merged[-1][2]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]), dtype)
        elif not merged or start >= merged[-1][1]:
            merged.append((start, end, dtype))
    return merged

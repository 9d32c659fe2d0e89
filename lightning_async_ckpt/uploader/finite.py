"""Look for NaN and infinity in a snapshot while its bytes pass by. It costs training no time and no GPU sync."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ..errors import NotFiniteError
from ..format.files.cutting import ReadRecord
from ..format.spans import Span, spans_within

# The bytes of one number, and the bits of its positive infinity. Every larger magnitude is a NaN.
FLOATS = {
    "float16": (2, 0x7C00),
    "bfloat16": (2, 0x7F80),
    "float32": (4, 0x7F80 << 16),
    "float64": (8, 0x7FF0 << 48),
}


@dataclass(frozen=True, slots=True)
class Numbers:
    """A range of bytes in one record of a file, which must hold finite numbers."""

    record: int
    start: int
    end: int
    dtype: str
    may_be_infinite: bool = False


@dataclass(frozen=True, slots=True)
class TrainedNumbers:
    """The `Numbers` of a file, as addresses in the training process. Matching them up is left to the uploader."""

    starts: Sequence[int]  # of each record
    sizes: Sequence[int]
    addresses: Sequence[Span]
    may_be_infinite: bool

    def __iter__(self) -> Iterator[Numbers]:
        spans = spans_within(self.starts, self.sizes, self.addresses)
        return (Numbers(record, *span, self.may_be_infinite) for record, span in spans)


def checking(read: ReadRecord, wanted: Iterable[Numbers]) -> ReadRecord:
    """For one pass over a file, in order. It raises NotFiniteError."""
    by_record: dict[int, list[Numbers]] = defaultdict(list)
    for numbers in wanted:
        by_record[numbers.record].append(numbers)
    halves: dict[Numbers, bytes] = {}  # of a number that the end of a read has cut

    def read_and_check(record: int, offset: int, limit: int) -> memoryview:
        view = read(record, offset, limit)
        for numbers in by_record.get(record, ()):
            data, size = view[max(0, numbers.start - offset) : max(0, numbers.end - offset)], FLOATS[numbers.dtype][0]
            if half := halves.pop(numbers, b""):
                data = memoryview(half + data)
            whole = len(data) - len(data) % size
            if whole < len(data):
                halves[numbers] = bytes(data[whole:])
            if whole and not _is_good(data[:whole], numbers):
                raise NotFiniteError("a trained parameter or the optimizer's state is not finite.")
        return view

    return read_and_check if by_record else read


def _is_good(data: memoryview, numbers: Numbers) -> bool:
    import numpy  # an uploader that checks nothing starts sooner without it

    size, infinity = FLOATS[numbers.dtype]
    limit, sign = infinity + numbers.may_be_infinite, 1 << (8 * size - 1)
    # As signed integers the positive numbers sort by magnitude, and as unsigned ones the negative numbers do.
    positive, negative = (int(numpy.frombuffer(data, f"{kind}{size}").max()) for kind in "iu")
    return positive < limit and negative < sign + limit

"""The states of CPU generators as bytes, read fast enough to do so for every batch.

`random.getstate` and `numpy.random.get_state` build a Python integer for each word, which would cost a loader of small
samples several percent of its throughput. So this reads the generators' memory. It writes through their public API.
"""

import ctypes
import random
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

WORDS = 624  # in the key of a Mersenne Twister, which all three libraries use
_KEY_BYTES = 4 * WORDS
_SPARE_NORMAL = struct.Struct("i4xd")  # whether the second of a pair of normal deviates is left, and its value
_NO_SPARE = _SPARE_NORMAL.pack(0, 0.0)
_PYTHON: Any = random.getstate.__self__  # type: ignore[attr-defined]
_NUMPY: Any = np.random.get_state.__self__  # type: ignore[attr-defined]


class Generator(NamedTuple):
    get: Callable[[], bytes]
    set: Callable[[bytes], object]
    key: slice | None  # of the state, if it is a Mersenne Twister
    word: str = "=u4"


Generators = Mapping[str, Generator]


def _get_python() -> bytes:
    """The index, the key, and the spare normal."""
    spare = _PYTHON.gauss_next
    twister = ctypes.string_at(id(_PYTHON) + object.__basicsize__, 4 + _KEY_BYTES)
    return twister + (_NO_SPARE if spare is None else _SPARE_NORMAL.pack(1, spare))


def _set_python(state: bytes) -> None:
    version, words, spare = python_fields(state)
    random.setstate((version, tuple(words.tolist()), spare))


def python_fields(state: bytes) -> Any:
    """As `random.getstate` gives them, but with the words in an array."""
    has_spare, spare = _SPARE_NORMAL.unpack_from(state, 4 + _KEY_BYTES)
    words = np.frombuffer(state[4 : 4 + _KEY_BYTES] + state[:4], np.uint32)
    return _PYTHON.VERSION, words, spare if has_spare else None


@cache
def _numpy_spare_address() -> int:
    probe, marked = np.random.RandomState(0), 0.123456789
    probe.set_state(("MT19937", np.ones(WORDS, np.uint32), 0, 1, marked))
    memory = ctypes.string_at(id(probe), np.random.RandomState.__basicsize__)
    return id(_NUMPY) + memory.index(struct.pack("d", marked)) - 8


def _get_numpy() -> bytes:
    """The key, the index, and the spare normal. Nothing if the script has put in another algorithm."""
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(bits) is not np.random.MT19937:
        return b""
    spare = _SPARE_NORMAL.unpack(ctypes.string_at(_numpy_spare_address(), _SPARE_NORMAL.size))
    return ctypes.string_at(bits.ctypes.state_address, _KEY_BYTES + 4) + _SPARE_NORMAL.pack(*spare)


def _set_numpy(state: bytes) -> None:
    np.random.set_state(numpy_fields(state))


def numpy_fields(state: bytes) -> Any:
    """As `numpy.random.get_state` gives them."""
    words = np.frombuffer(state, np.uint32, WORDS + 1)
    return ("MT19937", words[:WORDS], int(words[WORDS]), *_SPARE_NORMAL.unpack_from(state, _KEY_BYTES + 4))


def of_torch(generator: torch.Generator) -> Generator:
    return Generator(
        lambda: generator.get_state().numpy().tobytes(),
        lambda state: generator.set_state(as_tensor(state)),
        slice(24, 24 + 8 * WORDS) if generator.device.type == "cpu" else None,
        "=u8",
    )


GLOBAL: Generators = {
    "python": Generator(_get_python, _set_python, slice(4, 4 + _KEY_BYTES)),
    "numpy": Generator(_get_numpy, _set_numpy, slice(0, _KEY_BYTES)),
    "torch": of_torch(torch.default_generator),
}


def get_states(generators: Generators = GLOBAL) -> list[bytes]:
    return [generator.get() for generator in generators.values()]


def set_states(states: Sequence[bytes], generators: Generators = GLOBAL) -> None:
    """An empty state leaves its generator as it is."""
    for generator, state in zip(generators.values(), states, strict=False):
        if state and state != generator.get():
            generator.set(state)


@contextmanager
def preserved(generators: Generators = GLOBAL) -> Iterator[None]:
    """Undo the block's draws."""
    states = get_states(generators)
    try:
        yield
    finally:
        set_states(states, generators)


def join(parts: Sequence[bytes]) -> bytes:
    return b"".join([struct.pack(f"{1 + len(parts)}I", len(parts), *map(len, parts)), *parts])


def split(joined: bytes) -> list[bytes]:
    """Undo `join`. Whatever follows its result is ignored."""
    count = struct.unpack_from("I", joined)[0] if joined else 0
    parts, start = [], 4 + 4 * count
    for size in struct.unpack_from(f"{count}I", joined, 4) if count else ():
        parts.append(joined[start : (start := start + size)])
    return parts


def as_tensor(data: bytes) -> torch.Tensor:
    """For a checkpoint: frameworks walk through `bytes` one at a time."""
    return torch.from_numpy(np.frombuffer(bytearray(data), np.uint8))


def as_bytes(tensor: torch.Tensor | None) -> bytes:
    return b"" if tensor is None else tensor.cpu().numpy().tobytes()

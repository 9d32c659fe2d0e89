"""Repeat what a sampler or an iterable has drawn from generators that it shares with the model.

A shuffle buffer that calls `random.randrange` for each sample gets numbers that depend on the model's draws in between.
The log notes the state in which each call began, so that a resume can make the same calls without the model.

Only a generator that the call has moved is noted, and only if something else has moved it since the previous call. Its
key of 2.5 KB is then noted by its first words alone: a resume draws numbers until it comes to that key.
"""

import struct
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch

from lightning_async_ckpt._util.units import MIB

from .generators import WORDS, Generator, Generators, as_bytes, preserved
from .records import Record, say_inexact

T = TypeVar("T")

_HEAD = struct.Struct("IBH?")  # the call's number, the generator's, the size of its state, and whether the key is cut
_PREFIX_WORDS = 2
_MOST_BYTES = 4 * MIB  # it is a part of each checkpoint
_MOST_KEYS = 1 << 20  # between two calls; that is 650 million numbers, and a few seconds


class DrawLog:
    """Call 0 makes an iterator, and the others fetch from it. Those that the `record` covers are repeated."""

    def __init__(self, generators: Generators, record: Record | None = None) -> None:
        self._generators = generators
        self._names: list[str] = list(dict.fromkeys([*(record["names"] if record else ()), *generators]))
        self._recorded_calls: int = record["calls"] if record else 0
        self._is_full: bool = record["is_full"] if record else False
        self._next_call = 0
        self._ends: dict[str, bytes] = {}  # the state after the last call that moved it
        self._is_repeating = self._is_lost = False
        stored = as_bytes(record["entries"] if record else None)
        self._entries, self._size = np.frombuffer(bytearray(stored), np.uint8), len(stored)
        self._ahead = deque(self._parse(stored))
        if self._is_full:
            self._give_up()

    def record(self) -> Record:
        entries = torch.from_numpy(self._entries[: self._size]) if self._size else None  # which is only appended to
        calls = max(self._next_call, self._recorded_calls)
        return {"names": self._names, "entries": entries, "calls": calls, "is_full": self._is_full}

    def call(self, action: Callable[[], T], may_move: Generators | None = None) -> T:
        """A repeated call leaves the generators as they were. `may_move` spares a look at the others."""
        number, self._next_call = self._next_call, self._next_call + 1
        if number < self._recorded_calls:
            with self.repeating():
                self._go_to(number)
                return action()
        watched = self._generators if may_move is None or number < 2 else may_move
        if not watched:
            return action()
        starts = [generator.get() for generator in watched.values()]
        try:
            return action()
        finally:
            for (name, generator), start in zip(watched.items(), starts, strict=True):
                if (end := generator.get()) != start:
                    self._note(number, name, start, end)

    def skip(self, items: Iterator[Any], count: int, may_move: Generators | None = None) -> None:
        """Like `count` calls of `next(items)`, but in bulk wherever there is nothing to repeat or to note."""
        end = self._next_call + count
        with self.repeating():
            while (number := self._next_call) < min(end, self._recorded_calls):
                self._go_to(number)
                self._next_call = min(end, self._recorded_calls, self._ahead[0][0] if self._ahead else end)
                deque(islice(items, self._next_call - number), maxlen=0)
        while self._next_call < end:
            if self._next_call < 2 or may_move is None or may_move:
                self.call(lambda: next(items, None), may_move)
            else:
                deque(islice(items, end - self._next_call), maxlen=0)
                self._next_call = end

    def repeat_first_draws(self, action: Callable[[], T]) -> T:
        """Run `action` in the state in which a sampler has drawn its whole order."""
        with self.repeating():
            self._go_to(1)
            return action()

    @contextmanager
    def repeating(self) -> Iterator[None]:
        """Around many repeated calls, this spares swapping the states for each."""
        if self._is_repeating:
            yield
            return
        with preserved(self._generators):
            for name, state in self._ends.items():
                self._generators[name].set(state)
            self._is_repeating = True
            try:
                yield
            finally:
                self._is_repeating = False
                self._ends = {name: self._generators[name].get() for name in self._ends}

    def _note(self, number: int, name: str, start: bytes, end: bytes) -> None:
        generator, previous = self._generators[name], self._ends.get(name)
        if number:  # what call 0 draws depends on the number of workers, which a restart may change
            self._ends[name] = end
        if start == previous or self._is_full:
            return
        is_cut = bool(previous and generator.key)
        state = _cut_key(generator, start) if is_cut else start
        entry = _HEAD.pack(number, self._names.index(name), len(state), is_cut) + state
        size = self._size + len(entry)
        if size > len(self._entries):
            self._entries = np.concatenate([self._entries, np.zeros(size, np.uint8)])
        self._entries[self._size : size] = np.frombuffer(entry, np.uint8)
        self._size, self._is_full = size, size > _MOST_BYTES

    def _parse(self, stored: bytes) -> Iterator[tuple[int, str, bool, bytes]]:
        at = 0
        while at < len(stored):
            number, index, size, is_cut = _HEAD.unpack_from(stored, at)
            at += _HEAD.size + size
            if self._names[index] in self._generators:
                yield number, self._names[index], is_cut, stored[at - size : at]

    def _go_to(self, call: int) -> None:
        while self._ahead and self._ahead[0][0] <= call:
            number, name, is_cut, entry = self._ahead.popleft()
            generator = self._generators[name]
            state = entry if not is_cut else None if self._is_lost else _find_key(generator, entry)
            if state is None:
                self._give_up()
                continue
            generator.set(state)
            if number:
                self._ends[name] = state

    def _give_up(self) -> None:
        if not self._is_lost:
            self._is_lost = True
            say_inexact(
                "its data draws from a global generator that the training also uses, and those draws cannot be "
                "repeated. Give the data a generator of its own, or a state_dict"
            )


def _prefix_end(generator: Generator) -> int:
    assert generator.key
    return int(generator.key.start + _PREFIX_WORDS * np.dtype(generator.word).itemsize)


def _cut_key(generator: Generator, state: bytes) -> bytes:
    assert generator.key
    return state[: _prefix_end(generator)] + state[generator.key.stop :]


def _find_key(generator: Generator, cut: bytes) -> bytes | None:
    """The whole state. None if no draws lead from the present one to it, as when the script has seeded in between."""
    assert generator.key
    key = np.frombuffer(generator.get()[generator.key], generator.word)
    prefix = np.frombuffer(cut[generator.key.start : _prefix_end(generator)], generator.word)
    wanted = _twister(np.resize(prefix, WORDS)).random_raw(_PREFIX_WORDS)
    searcher, passed, count = _twister(key), 0, 2
    while passed < _MOST_KEYS:
        before = searcher.state
        starts = searcher.random_raw((count, WORDS))[:, :_PREFIX_WORDS]
        if (matches := np.flatnonzero((starts == wanted).all(axis=1))).size:
            searcher.state = before
            searcher.random_raw((int(matches[0]) + 1) * WORDS, output=False)
            found = searcher.state["state"]["key"].astype(generator.word).tobytes()
            return cut[: generator.key.start] + found + cut[_prefix_end(generator) :]
        passed, count = passed + count, min(4 * count, 1024)
    return None


def _twister(key: Any) -> Any:
    """Its next numbers come from the first words of the `key`."""
    twister: Any = np.random.MT19937(0)
    twister.state = {"bit_generator": "MT19937", "state": {"key": key.astype(np.uint32), "pos": 0}}
    return twister

"""Which node sends which part. A state machine without I/O."""

import math
from collections import Counter
from collections.abc import Iterable
from statistics import median

OWN = 0  # the node that has the file; its helpers count from 1
_LEAST_PATIENCE = 0.5  # seconds


class Shares:
    """A part is offered to one helper at most. If that fails or is late, only this node's own copy counts."""

    def __init__(self, parts: Iterable[int], helpers: int, concurrency: int) -> None:
        self._waiting = dict.fromkeys(sorted(parts))
        self._count, self._concurrency = len(self._waiting), concurrency
        self._under_way: dict[int, tuple[int, float]] = {}  # by which node, and since when
        self._silent = set(range(1, helpers + 1))
        self._offers: dict[int, list[int]] = {}
        self._own_seconds: list[float] = []
        self.contested: set[int] = set()  # lent and not accepted, so a helper's request may still reach the store

    @property
    def is_complete(self) -> bool:
        return not (self._waiting or self._under_way)

    def offer(self, helper: int, parts: Iterable[int]) -> None:
        """The parts that a helper can send. With none, it gets no more, until its next offer."""
        self._silent.discard(helper)
        self._offers[helper] = sorted(parts)

    def start(self, now: float) -> list[tuple[int, int]]:
        """The parts to start now, as (node, part). This node works from the front, and its helpers from the back."""
        busy = Counter(node for node, _ in self._under_way.values())
        nodes = {OWN, *self._silent, *busy, *filter(self._next_for, self._offers)}
        # Two rounds for each node, or the first to ask would take a small file's parts all at once.
        lanes = min(self._concurrency, math.ceil(self._count / len(nodes) / 2))
        own_lanes = lanes if self._waiting and len(nodes) > 1 else self._concurrency
        started = []
        for node in (OWN, *self._offers):
            for _ in range((own_lanes if node == OWN else lanes) - busy[node]):
                part = (next(iter(self._waiting), None) or self._late(now)) if node == OWN else self._next_for(node)
                if part is None:
                    break
                self._waiting.pop(part, None)
                self._under_way[part] = (node, now)
                if node != OWN:
                    self.contested.add(part)
                started.append((node, part))
        return started

    def _next_for(self, helper: int) -> int | None:
        parts = self._offers[helper]
        while parts and (parts[-1] not in self._waiting or parts[-1] in self.contested):
            parts.pop()
        return parts[-1] if parts else None

    def _late(self, now: float) -> int | None:
        """A part that has been with a helper for twice as long as this node takes for one."""
        patience = max(_LEAST_PATIENCE, 2 * median(self._own_seconds)) if self._own_seconds else math.inf
        return next((p for p, (node, since) in self._under_way.items() if node != OWN and now - since > patience), None)

    def finish(self, node: int, part: int, now: float) -> bool:
        """The store has that node's copy of the part. Returns whether that is the one that counts."""
        if not self._is_with(node, part):
            return False
        _, since = self._under_way.pop(part)
        if node == OWN:
            self._own_seconds.append(now - since)
        else:
            self.contested.remove(part)
        return True

    def give_back(self, helper: int, part: int) -> None:
        if self._is_with(helper, part):
            del self._under_way[part]
            self._waiting[part] = None

    def _is_with(self, node: int, part: int) -> bool:
        return part in self._under_way and self._under_way[part][0] == node

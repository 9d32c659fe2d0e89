"""Send one file as parallel parts, leaving on the server what is there already."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from .._util.units import format_size
from ..errors import CheckpointError, UploadLostError
from ..format.files.layout import Layout
from ..format.manifest import StoredFile
from ..settings import Settings
from ..storage.base import Features, Part, Store, StoredRange, Unfinished, Upload
from ..storage.copying import discard
from ..storage.parts import choose_part_size, combine_crcs, count_parts, digest
from ..storage.retry import Retry
from .messages import Helpers
from .priority import Priority
from .sources import Content
from .together.lead import Lead, Sender

T = TypeVar("T")

_ATTEMPTS = 4
_REMEMBERED_PARTS = 50_000


class Throttle:
    """Holds all connections together to a number of bytes a second."""

    def __init__(self, rate: int | None) -> None:
        self._rate = rate
        self._lock = threading.Lock()
        self._free_at = 0.0

    def delay(self, size: int) -> float:
        if not self._rate:
            return 0.0
        with self._lock:
            now = time.monotonic()
            self._free_at = max(self._free_at, now - 0.05) + size / self._rate
            return self._free_at - now


@dataclass(slots=True)
class Shared:
    """What the transfers of one uploader have in common."""

    settings: Settings
    throttle: Throttle
    priority: Priority = field(default_factory=Priority)
    stored_parts: OrderedDict[bytes, StoredRange] = field(default_factory=OrderedDict)  # by `digest`


class Transfer:
    def __init__(
        self,
        shared: Shared,
        store: Store,
        features: Features,
        url: str,
        content: Content,
        on_begin: Callable[[Unfinished], None] = lambda upload: None,
        on_progress: Callable[[int], object] = lambda size: None,
    ) -> None:
        self._shared, self._store, self._features, self._url, self._content = shared, store, features, url, content
        self._on_begin, self._on_progress = on_begin, on_progress
        self._hashing = shared.settings.reuse and store.can_copy
        self._part_size = self._choose_part_size()
        self.parts = count_parts(content.size, self._part_size)
        self.sent = 0
        self.left_litter = False  # an unfinished upload may remain in the store
        self._attempts = 0
        self._lock = threading.Lock()
        self._upload: Upload | None = None
        self._crcs: dict[int, tuple[int, int]] = {}
        self._digests: dict[int, bytes] = {}
        self._lead: Callable[[Sequence[Part], dict[int, bytes]], Lead] | None = None
        self._contested: list[Part] = []

    def share_with(self, helpers: Helpers, layouts: Sequence[Layout]) -> None:
        """Let other nodes send the parts for which they have the bytes."""
        if self._store.can_invite and self.parts > 1 and not self._content.ring:
            self._lead = partial(Lead, helpers, layouts)

    def _choose_part_size(self) -> int:
        preferred, ring = self._shared.settings.part_size, self._content.ring
        size = choose_part_size(self._content.size, min(preferred, ring.size // 3) if ring else preferred)
        if ring and size > ring.size // 2:
            raise CheckpointError(f"a file this large needs a memory_budget of at least {format_size(2 * size)}.")
        return size

    def send(self) -> None:
        """Send every part. Readers see nothing yet."""
        while True:
            try:
                return self._send_once()
            except UploadLostError as error:
                self._prepare_restart(error)

    def commit(self) -> StoredFile:
        while True:
            assert self._upload
            try:
                version = self._complete(self._upload)
                break
            except UploadLostError as error:
                self._prepare_restart(error)
                self.send()
        self._upload = None
        if version:
            self._remember(version)
        return StoredFile(self._content.size, combine_crcs(self._crcs[number] for number in sorted(self._crcs)))

    def _complete(self, upload: Upload) -> str | None:
        try:
            return upload.commit()
        except UploadLostError:
            if not self._contested:
                raise
        # A helper's late request has the same bytes as ours, but a store that encrypts gives the part another ETag.
        send, retry = partial(upload.write, pace=lambda size: self._store.retry.check()), self._store.retry.branch()
        self._each(iter(self._contested), len(self._contested), send, self._shared.settings.concurrency, retry)
        return upload.commit()

    def abort(self) -> None:
        upload, self._upload = self._upload, None
        if upload and not discard(self._store, upload):
            self.left_litter = True

    def _prepare_restart(self, error: UploadLostError) -> None:
        self.abort()
        if self._content.ring or self._attempts == _ATTEMPTS:
            raise error

    def _send_once(self) -> None:
        self._attempts += 1
        store = self._store.with_retry(self._store.retry.branch())
        parts, ring = self._content.cut(self._part_size, store.retry), self._content.ring
        sources: dict[int, StoredRange] = {}
        known = self._shared.stored_parts if self._hashing else OrderedDict()
        hashed: list[Part] = []
        self._contested = []
        if (known or self._lead) and self.parts > 1 and not ring and self._attempts <= 2:
            # Some stores must be told at the start whether parts will be copied.

            def hash_part(part: Part) -> None:
                self._digests[part.number] = digest(part)
                hashed.append(part)

            self._each(parts, self.parts, hash_part, 4, store.retry)
            hashed.sort(key=lambda part: part.number)
            parts = iter(hashed)
            sources = {number: found for number, key in self._digests.items() if (found := known.get(key))}
        self._upload = upload = store.begin(self._url, self.parts, self._features, copying=bool(sources))
        self.left_litter |= upload.may_have_twin
        if upload.unfinished:
            self._on_begin(upload.unfinished)

        def pace(size: int) -> None:
            store.retry.sleep(self._shared.throttle.delay(size))
            self._count(size)

        def send_part(part: Part) -> None:
            store.retry.check()
            self._crcs[part.number] = (part.crc, part.size)
            if self._hashing and self.parts > 1 and part.number not in self._digests:
                self._digests[part.number] = digest(part)
            if part.number in sources and upload.copy(part, sources[part.number]):
                self._on_progress(part.size)
            else:
                upload.write(part, pace)
            if ring:
                ring.part_is_sent(part.number)

        workers = self._shared.settings.concurrency if upload.parallel else 1
        if not (self._lead and hashed):
            self._each(ring.tracking(parts) if ring else parts, self.parts, send_part, workers, store.retry)
            return
        self._crcs = {part.number: (part.crc, part.size) for part in hashed}
        self._each((part for part in hashed if part.number in sources), len(sources), send_part, workers, store.retry)
        sender = Sender(send_part, self._shared.priority.start, self._count, store.retry, workers)
        self._contested = self._lead(hashed, self._digests).send(self._crcs.keys() - sources.keys(), upload, sender)

    def _count(self, size: int) -> None:
        with self._lock:
            self.sent += size
        self._on_progress(size)

    def _each(self, items: Iterator[T], count: int, work: Callable[[T], None], workers: int, retry: Retry) -> None:
        """Each item is taken and worked on by a thread of its own, at the priority of that moment."""
        slots, taking = threading.Semaphore(workers), threading.Lock()
        errors: list[Exception] = []

        def take_and_work() -> None:
            try:
                with taking:
                    retry.check()
                    item = next(items)
                work(item)
            except Exception as error:
                errors.append(error)
                retry.cancel()
            finally:
                slots.release()

        for _ in range(count):
            slots.acquire()
            try:
                retry.check()
                self._shared.priority.start(take_and_work)
            except Exception as error:
                errors.append(error)
                slots.release()
                break
        for _ in range(workers):
            slots.acquire()
        if errors:
            raise errors[0]  # the cause; the rest were cancelled because of it

    def _remember(self, version: str) -> None:
        known = self._shared.stored_parts
        for number, key in self._digests.items():
            known[key] = StoredRange(self._url, version, (number - 1) * self._part_size)
            known.move_to_end(key)
        while len(known) > _REMEMBERED_PARTS:
            known.popitem(last=False)

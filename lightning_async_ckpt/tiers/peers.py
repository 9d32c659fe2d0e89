"""The tiers of the job's other nodes: read their files, and keep copies there.

A copy is pulled by the rank that keeps it, so both are the same request for a range of a file.
"""

import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from zlib_ng.zlib_ng import crc32

from .._util.reporting import log
from .._util.threads import be_nice
from .._util.units import MIB
from ..errors import CheckpointError, CorruptCheckpointError
from ..storage.base import Reader
from ..storage.local import LocalStore
from .entry import ENTRY, SUFFIX, Spilled, held, path_in, unlock
from .link import PATIENCE_SECONDS, Link, Note, PeerLostError
from .local import LocalTier

_PIECE = 8 * MIB
_SERVERS = 4


def keepers(nodes: Sequence[int], rank: int, copies: int) -> list[int]:
    """One rank on each of the nodes that follow this rank's. `nodes` names the node of each rank."""
    members: dict[int, list[int]] = {}
    for other, node in enumerate(nodes):
        members.setdefault(node, []).append(other)
    order, place = list(members), members[nodes[rank]].index(rank)
    own = order.index(nodes[rank])
    return [members[node][place % len(members[node])] for node in (order[own + 1 :] + order[:own])[:copies]]


class _PeerReader(Reader):
    def __init__(self, link: Link, rank: int, path: str, url: str, size: int) -> None:
        self._link, self._rank, self._path, self.url, self.size = link, rank, path, url, size

    def read_into(self, offset: int, views: Sequence[memoryview]) -> None:
        whole = views[0] if len(views) == 1 else memoryview(bytearray(sum(map(len, views))))
        for start in range(0, len(whole), _PIECE):
            self._link.ask(self._rank, whole[start : start + _PIECE], read=self._path, offset=offset + start)
        for view in views if len(views) > 1 else ():
            view[:], whole = whole[: len(view)], whole[len(view) :]


@dataclass(slots=True)
class _Offer:
    answers: "queue.SimpleQueue[Note]" = field(default_factory=queue.SimpleQueue)
    read_at: float = field(default_factory=time.monotonic)


class Peers:
    """Make it on every rank. Nothing here runs on the training thread, apart from the reads of a restore."""

    def __init__(self, tier: LocalTier, keepers: list[int]) -> None:
        self._tier, self.keepers = tier, keepers
        self._reads: queue.SimpleQueue[Note | None] = queue.SimpleQueue()
        self._offers: dict[str, _Offer] = {}
        self._has_warned = False
        # Gloo's threads inherit the priority too. An idle one could keep the GIL for long while it waits for a core.
        with ThreadPoolExecutor(1, initializer=be_nice) as starter:
            starter.submit(self._start).result()

    def _start(self) -> None:
        self._link = Link(self._on_note)
        for _ in range(_SERVERS):
            _in_background(self._serve)

    def open(self, rank: int, entry: Spilled, name: str, url: str) -> Reader:
        """A file of an entry in that rank's tier. What it cannot read comes as zeros, which no checksum passes."""
        path = path_in(os.path.basename(entry.folder), name)
        return _PeerReader(self._link, rank, path, url, entry.files[name].size)

    def _on_note(self, note: Note) -> None:
        if "read" in note:
            self._reads.put(note)
        elif "keep" in note:
            _in_background(self._keep, note)
        elif "uploaded" in note:
            _in_background(self._note_upload, note["uploaded"])
        elif offer := self._offers.get(note["kept"]):
            offer.answers.put(note)

    def _serve(self) -> None:
        buffer = memoryview(bytearray())
        while note := self._reads.get():
            buffer = buffer if len(buffer) >= note["size"] else memoryview(bytearray(note["size"]))
            data, path = buffer[: note["size"]], os.path.join(self._tier.directory, note["read"])
            if offer := self._offers.get(note["read"].partition("/")[0]):
                offer.read_at = time.monotonic()
            try:
                with closing(LocalStore().open(path)) as reader:
                    reader.read_into(note["offset"], [data])
            except CheckpointError:
                data[:] = bytes(len(data))
            with suppress(PeerLostError):
                self._link.answer(note, data)

    def copy(self, folder: str) -> None:
        """Return once the keepers have this tier's entry, or have failed, which is logged."""
        name = os.path.basename(folder)
        self._offers[name] = offer = _Offer()
        try:
            with held(folder) as is_there:
                size = os.path.getsize(os.path.join(folder, ENTRY)) if is_there else 0
                for rank in self.keepers if size else ():
                    self._link.tell(rank, keep=name, entry_size=size)
                    self._await_answer(rank, offer)
        except (CheckpointError, OSError) as error:
            if not (self._has_warned or self._link.is_closed):
                self._has_warned = True
                log.warning("A snapshot has no copy on another node, and later ones may have none: %s", error)
        finally:
            del self._offers[name]

    def _await_answer(self, rank: int, offer: _Offer) -> None:
        offer.read_at = time.monotonic()
        while time.monotonic() - offer.read_at < PATIENCE_SECONDS and not self._link.is_closed:
            with suppress(queue.Empty):
                if problem := offer.answers.get(timeout=0.5)["problem"]:
                    raise CheckpointError(f"rank {rank} reports: {problem}")
                return
        raise PeerLostError(f"rank {rank} has read nothing of it for {PATIENCE_SECONDS:g} s.")

    def _keep(self, note: Note) -> None:
        problem = None
        try:
            self._pull(note["from"], note["keep"], note["entry_size"])
        except (CheckpointError, OSError) as error:
            problem = str(error)[:500]
        with suppress(PeerLostError):
            self._link.tell(note["from"], kept=note["keep"], problem=problem)

    def _pull(self, rank: int, name: str, entry_size: int) -> None:
        text = _PeerReader(self._link, rank, os.path.join(name, ENTRY), name, entry_size).read(0, entry_size)
        theirs = Spilled.decode(text, name)
        place = theirs and self._tier.reserve(name.removesuffix(SUFFIX), theirs.size)
        if not (theirs and place):
            raise CheckpointError("it does not fit in spill_limit or on the disk." if theirs else "it is gone.")
        ours = replace(theirs, folder=place[0], is_copy=True)
        try:
            for file in theirs.files:
                _download(self.open(rank, theirs, file, theirs.url), ours.path(file), theirs.files[file].crc32)
            ours.write()
        except (CheckpointError, OSError):
            ours.discard()
            raise
        finally:
            unlock(place[1])

    def announce_upload(self, folder: str) -> None:
        """Or a later job would upload the copies, perhaps after retention has removed their checkpoint."""
        for rank in self.keepers:
            with suppress(PeerLostError):
                self._link.tell(rank, uploaded=os.path.basename(folder))

    def _note_upload(self, name: str) -> None:
        if (entry := Spilled.read(os.path.join(self._tier.directory, name))) and entry.origin:
            entry.mark_uploaded()
            self._tier.trim(entry.origin)

    def close(self) -> None:
        self._link.close()
        for _ in range(_SERVERS):
            self._reads.put(None)


def _download(reader: Reader, path: str, expected_crc: int) -> None:
    buffer, crc = memoryview(bytearray(min(_PIECE, reader.size))), 0
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        for offset in range(0, reader.size, _PIECE):
            reader.read_into(offset, [piece := buffer[: reader.size - offset]])
            crc = crc32(piece, crc)
            file.write(piece)
    if crc != expected_crc:
        raise CorruptCheckpointError("it does not match its checksum.")


def _in_background(work: Callable[..., None], *arguments: Any) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()

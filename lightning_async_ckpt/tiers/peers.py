"""The tiers of the job's other nodes: read their files, and keep copies there.

A copy is pulled by the rank that keeps it, so both are the same request for a range of a file.
"""

import os
import socket
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import replace

from zlib_ng.zlib_ng import crc32

from .._util.reporting import log
from .._util.units import MIB
from ..errors import CheckpointError, CorruptCheckpointError
from ..storage.base import Reader
from .connection import Link, Note, PeerLostError, receive, receive_into
from .entry import ENTRY, SUFFIX, Spilled, held, path_in, unlock
from .local import LocalTier
from .slot_files import SLOT, SlotReader, is_in_slot

_PIECE = 8 * MIB
_WORKING, _DONE, _FAILED = b".", b"+", b"-"  # a keeper's reply: the first for each piece, then one of the others
_PROBLEM_SIZE = 500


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
        try:
            with self._link.request(self._rank, read=self._path, offset=offset, size=sum(map(len, views))) as reply:
                for view in views:
                    receive_into(reply, view)
        except PeerLostError as error:  # as good as damaged: a resume falls back to the checkpoint before it
            raise CorruptCheckpointError(f"{self.url} cannot be read from another node's tier: {error}") from None


class Peers:
    """Make it on every rank. Nothing here runs on the training thread, apart from the reads of a restore."""

    def __init__(self, tier: LocalTier, keepers: list[int]) -> None:
        self._tier, self.keepers = tier, keepers
        self._failing: set[int] = set()  # the keepers that lack the last entry
        self._link = Link(self._serve)

    def open(self, rank: int, entry: Spilled, name: str, url: str) -> Reader:
        """A file of an entry in that rank's tier."""
        path = path_in(os.path.basename(entry.folder), name)
        return _PeerReader(self._link, rank, path, url, entry.files[name].size)

    def _serve(self, note: Note, connection: socket.socket) -> None:
        if "read" in note:
            _send(os.path.join(self._tier.directory, note["read"]), note["offset"], note["size"], connection)
        elif "keep" in note:
            self._keep(note, connection)
        else:
            self._note_upload(note["uploaded"])
            connection.sendall(_DONE)

    def copy(self, folder: str) -> None:
        """Return once each keeper has this tier's entry, or has failed, which is logged. The next one is tried anew."""
        for rank in self.keepers:
            try:
                self._copy_to(rank, folder)
            except (CheckpointError, OSError) as error:
                if not (rank in self._failing or self._link.is_closed):
                    log.warning("A snapshot has no copy on another node, and later ones may have none: %s", error)
                self._failing.add(rank)
            else:
                self._failing.discard(rank)

    def _copy_to(self, rank: int, folder: str) -> None:
        with held(folder) as is_there:
            if not is_there:
                return
            size = os.path.getsize(os.path.join(folder, ENTRY))
            with self._link.request(rank, keep=os.path.basename(folder), entry_size=size) as reply:
                while (status := receive(reply, 1)) == _WORKING:
                    pass
                if status == _FAILED:
                    problem = receive(reply, _PROBLEM_SIZE).decode(errors="ignore").rstrip()
                    raise CheckpointError(f"rank {rank} reports: {problem}")

    def _keep(self, note: Note, connection: socket.socket) -> None:
        try:
            self._pull(note["from"], note["keep"], note["entry_size"], lambda: connection.sendall(_WORKING))
        except (CheckpointError, OSError) as error:
            connection.sendall(_FAILED + str(error).encode()[:_PROBLEM_SIZE].ljust(_PROBLEM_SIZE))
        else:
            connection.sendall(_DONE)

    def _pull(self, rank: int, name: str, entry_size: int, on_piece: Callable[[], None]) -> None:
        text = _PeerReader(self._link, rank, os.path.join(name, ENTRY), name, entry_size).read(0, entry_size)
        theirs = Spilled.decode(text, name)
        place = theirs and self._tier.reserve(name.removesuffix(SUFFIX), theirs.size)
        if not (theirs and place):
            raise CheckpointError("it does not fit in spill_limit or on the disk." if theirs else "it is gone.")
        ours = replace(theirs, folder=place[0], is_copy=True)
        try:
            for file in theirs.files:
                reader = self.open(rank, theirs, file, theirs.url)
                _download(reader, ours.path(file), theirs.files[file].crc32, on_piece)
            ours.write()
        except (CheckpointError, OSError):
            ours.discard()
            raise
        finally:
            unlock(place[1])

    def announce_upload(self, folder: str) -> None:
        """Or a later job would upload the copies, perhaps after retention has removed their checkpoint."""
        for rank in self.keepers:
            with suppress(PeerLostError), self._link.request(rank, uploaded=os.path.basename(folder)) as reply:
                receive(reply, 1)

    def _note_upload(self, name: str) -> None:
        if (entry := Spilled.read(os.path.join(self._tier.directory, name))) and entry.origin:
            entry.mark_uploaded()
            self._tier.trim(entry.origin)

    def close(self) -> None:
        self._link.close()


def _send(path: str, offset: int, size: int, connection: socket.socket) -> None:
    pieces: Iterable[memoryview | range] = [range(offset, offset + size)]
    if is_in_slot(path):
        with suppress(CheckpointError), closing(SlotReader(path)) as reader:
            pieces = list(reader.pieces(offset, size))
            path += SLOT
    with open(path, "rb") as file:
        for piece in filter(None, pieces):
            if isinstance(piece, range):
                connection.sendfile(file, piece.start, len(piece))
            else:
                connection.sendall(piece)


def _download(reader: Reader, path: str, expected_crc: int, on_piece: Callable[[], None]) -> None:
    buffer, crc = memoryview(bytearray(min(_PIECE, reader.size))), 0
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        for offset in range(0, reader.size, _PIECE):
            reader.read_into(offset, [piece := buffer[: reader.size - offset]])
            crc = crc32(piece, crc)
            file.write(piece)
            on_piece()
    if crc != expected_crc:
        raise CorruptCheckpointError("it does not match its checksum.")

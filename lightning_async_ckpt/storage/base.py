"""The interface of a store. Addresses are canonical URLs. Any method may raise StoreError."""

import copy
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from .._util.units import MIB
from ..errors import CorruptCheckpointError, NotFoundError, RequestRejectedError, StoreError
from .retry import Retry

SMALL_FILE = 256 * MIB
Pace = Callable[[int], None]
"""Called with a byte count before those bytes are sent. It may sleep or raise."""


@dataclass(frozen=True, slots=True)
class Entry:
    url: str
    size: int
    modified: float
    is_folder: bool = False


@dataclass(frozen=True, slots=True)
class Features:
    """What `Store.check` found out."""

    integrity: Literal["crc32", "md5", "none"] = "none"
    exclusive_create: bool = False


@dataclass(frozen=True, slots=True)
class Part:
    number: int  # from 1
    offset: int
    size: int
    crc: int
    views: Sequence[memoryview]


@dataclass(frozen=True, slots=True)
class StoredRange:
    """The start of some bytes in one version of a stored file."""

    url: str
    version: str
    offset: int


@dataclass(frozen=True, slots=True)
class Unfinished:
    """An upload that was neither committed nor aborted."""

    url: str
    token: str
    started: float = field(default=0.0, compare=False)  # 0 if unknown


class Reader(ABC):
    """One version of a file. Safe to use from many threads."""

    url: str
    size: int
    version: str | None = None  # for `StoredRange`
    is_local = False  # so a second reader on this node costs the network nothing

    @abstractmethod
    def read_into(self, offset: int, views: Sequence[memoryview]) -> None:
        """Fill `views` with consecutive bytes. Raises ObjectChangedError if the file has been replaced."""

    def read(self, offset: int, size: int) -> bytes:
        buffer = bytearray(size)
        if size:
            self.read_into(offset, [memoryview(buffer)])
        return bytes(buffer)

    def close(self) -> None:  # noqa: B027
        """Most readers hold nothing."""


class Upload(ABC):
    """A file that no reader sees until `commit`."""

    parallel = True  # whether parts may arrive together and in any order
    unfinished: Unfinished | None = None  # what to abort if this process dies
    may_have_twin = False  # a request to start it got no answer, so a second, empty upload may exist

    @abstractmethod
    def write(self, part: Part, pace: Pace) -> None:
        """Raises UploadLostError if the store has forgotten the upload."""

    def copy(self, part: Part, source: StoredRange) -> bool:
        """Fill the part on the server, and check it. False if the caller must `write` it instead.

        A part without views cannot be checked, so `is_copy_of` must vouch for all of them.
        """
        return False

    def invitation(self) -> Any:
        """If the store `can_invite`: plain values, with which another node's `write_invited` adds a part."""
        raise NotImplementedError

    def accept(self, part: Part, receipt: str) -> None:
        """In place of `write`, with what `write_invited` has returned for the same bytes."""
        raise NotImplementedError

    def is_copy_of(self, version: str) -> bool:
        """Whether the parts so far are provably that version of a stored file."""
        return False

    @abstractmethod
    def commit(self) -> str | None:
        """Replace the file in one step. Returns its version if `copy` can read from it."""


class Store(ABC):
    can_copy = False
    can_invite = False  # other nodes to send parts of an upload
    can_link = False
    retry = Retry(30)

    def with_retry(self, retry: Retry) -> "Store":
        store = copy.copy(self)
        store.retry = retry
        return store

    @abstractmethod
    def check(self, folder: str) -> Features:
        """Write, read, list and delete in `folder`, and leave nothing there."""

    def check_access(self, folder: str) -> None:
        """A cheaper `check`, for the ranks that learn the features from another."""
        self.check(folder)

    def connect(self) -> None:  # noqa: B027
        """Do ahead of time what would delay the first request, without making one."""

    @abstractmethod
    def stat(self, url: str) -> Entry | None:
        """None unless `url` is a file."""

    def exists(self, url: str) -> bool:
        """For polling: no cache answers it."""
        return self.stat(url) is not None

    @abstractmethod
    def children(self, folder: str) -> list[Entry]:
        """The files and folders directly in `folder`; none if it is missing."""

    def first_children(self, folder: str, count: int) -> list[Entry]:
        """Like `children`, but a store may stop after `count` of them."""
        return self.children(folder)

    def now(self, folder: str) -> float:
        """The time by the clock that dates the files in `folder`, if the store tells it, and else by this machine's."""
        return time.time()

    def walk(self, folder: str) -> list[Entry]:
        """Every file below `folder`. It follows no link to a folder."""
        entries = (entry for entry in self.children(folder) if not (entry.is_folder and self.is_link(entry.url)))
        return [file for entry in entries for file in (self.walk(entry.url) if entry.is_folder else [entry])]

    @abstractmethod
    def open(self, url: str) -> Reader:
        """Raises NotFoundError."""

    def put(self, url: str, data: bytes) -> None:
        """Replace a small file in one step."""
        upload = self.begin(url, 1, Features())
        try:
            upload.write(Part(1, 0, len(data), 0, [memoryview(data)]), lambda size: None)
            upload.commit()
        except StoreError:
            with suppress(StoreError):
                if upload.unfinished:
                    self.with_retry(Retry(0)).abort(upload.unfinished)
            raise

    def create(self, url: str, data: bytes) -> None:
        """Write a small file unless one exists. Needs `Features.exclusive_create`; read it to learn who won."""
        raise RequestRejectedError("This store cannot create a file exclusively.")

    @abstractmethod
    def begin(self, url: str, parts: int, features: Features, copying: bool = False) -> Upload:
        """Start a file of `parts` parts. `copying` says that `Upload.copy` will be called."""

    def copy_whole(self, source: Reader, url: str) -> bool:
        """Replace `url` in one step, on the server. False if the caller must copy it in parts."""
        return False

    def write_invited(self, invitation: Any, part: Part, pace: Pace) -> str:
        """Add a part to another node's upload. Returns the receipt for `Upload.accept`."""
        raise NotImplementedError

    @abstractmethod
    def delete(self, urls: Sequence[str]) -> None:
        """Delete exactly these files. A missing one is no error."""

    def prune(self, folder: str) -> None:  # noqa: B027
        """Delete `folder` and the folders below it where they hold no file."""

    def keeps_deleted(self, folder: str) -> str | None:
        """Try whether a file that is deleted in `folder` is still billed. If so, say why, and how to end that."""
        return None

    def home_of_probes(self, folder: str) -> str:
        """Where a test file can go without leaving an empty `folder` behind, which scripts take for an earlier run."""
        return folder

    def symlink(self, source: str, url: str) -> bool:
        """Point `url` at `source` in one step. False on a store without links."""
        return False

    def is_link(self, url: str) -> bool:
        return False

    def unfinished(self, url: str) -> list[Unfinished]:
        """The unfinished uploads of one file that `walk` does not show."""
        return []

    def abort(self, upload: Unfinished) -> None:
        """Discard an unfinished upload. A missing one is no error."""
        self.delete([upload.token])

    def get(self, url: str, limit: int = SMALL_FILE) -> bytes | None:
        """A small file, or None if it is missing. Raises CorruptCheckpointError above `limit` bytes."""
        with suppress(NotFoundError), closing(self.open(url)) as reader:
            check_small(url, reader.size, limit)
            return reader.read(0, reader.size)
        return None


class Backend(ABC):
    """A kind of store. `registry.register` makes it serve its schemes."""

    kind: str
    schemes: tuple[str, ...] = ()
    crosses_processes = True  # if not, its uploader runs in a thread
    connects_at_once = False  # its fsspec filesystem looks for credentials when it is made

    def canonical(self, scheme: str, rest: str) -> str:
        """The one spelling of `scheme://rest`. Raises SettingsError."""
        return f"{scheme}://{rest.rstrip('/')}"

    def filesystem(self, url: str, storage_options: Mapping[str, Any]) -> Any:
        """The fsspec filesystem that the user's `storage_options` stand for."""
        import fsspec

        return fsspec.core.url_to_fs(url, **storage_options)[0]

    def check_file_name(self, url: str) -> None:  # noqa: B027
        """Raises CheckpointError if no file can have this URL."""

    @abstractmethod
    def describe(self, filesystem: Callable[[], Any]) -> bytes | None:
        """What `open` needs to reach the user's fsspec or pyarrow filesystem; None if it cannot."""

    @abstractmethod
    def open(self, payload: bytes) -> Store:
        """Makes no request."""

    def store_on(self, filesystem: Any) -> Store | None:
        """For a filesystem that cannot cross processes. None leaves it to the generic store."""
        return None

    def lend_credentials(self) -> Any:
        """What only the trainer can renew, as plain values for `borrow_credentials` in the uploader."""
        return None

    def borrow_credentials(self, lent: Any) -> None:  # noqa: B027
        """Most stores renew their own."""


def check_small(url: str, size: int, limit: int) -> None:
    if size > limit:
        raise CorruptCheckpointError(f"{url} is corrupt or foreign: it has {size} bytes, and may have {limit}.")

"""The layouts of sharded checkpoints: where the files lie, and which small file names the current ones."""

import re
from collections.abc import Mapping
from typing import Any

from ..errors import CorruptCheckpointError
from ..storage import urls
from ..storage.base import Store
from . import dcp_metadata

LATEST = "latest"
LIGHTNING_TAG = "checkpoint"
DCP_METADATA = ".metadata"
DCP_EXTRAS = "meta.pt"
SET_ASIDE = ".replaced"  # ends the name of a stock checkpoint's `meta.pt` while that checkpoint is overwritten
DCP_TAG = "shards"
FOLDER_TAG = "files"
DECISION = "folder"  # the note in which a save's ranks agree on where they write
HERE = "."  # in that note or a pointer: directly in the checkpoint's own folder
PLACEHOLDER = "see_latest.txt"
SAVE_ID = re.compile(r"([0-9a-f]{12})-(\d+)")


def fresh_folder(tag: str, save_id: str) -> str:
    return f"{tag}-{save_id}"


def tag_of(folder_name: str) -> str:
    return re.sub(f"-{SAVE_ID.pattern}$", "", folder_name)


def claim_on(url: str, tag: str) -> str:
    """The note that names the one save that may write under the plain tag."""
    return urls.join(url, urls.BOOKKEEPING, f"claim-{tag}")


class Style:
    name: str
    pointer: str
    largest_pointer: int
    has_tags = False  # the user names the folder, and several may lie side by side
    in_place = False  # the files end up beside the pointer
    beside_pointer: tuple[str, ...] = ()  # files of the folder that stock readers look for one level up

    def pointer_to(self, folder_name: str, indexes: list[Any]) -> bytes:
        """The pointer's content, given each rank's `Shard.index`."""
        return (folder_name or HERE).encode()

    def moved_pointer(self, pointer: bytes, folder_name: str) -> bytes:
        """The content of `pointer` for a copy of its folder that has the fresh name of the same save."""
        return self.pointer_to(folder_name, [])

    def last_files(self, root_files: Mapping[str, bytes], indexes: list[Any]) -> dict[str, bytes]:
        """The files that the commit itself adds to the folder, in order."""
        return {}

    def _folder_in(self, pointer: bytes, url: str) -> str:
        name = pointer.decode(errors="replace").strip()
        if not urls.is_safe_name(name):
            raise CorruptCheckpointError(f"{url}/{self.pointer} does not name a folder inside {url}: {name[:80]!r}.")
        return name

    def read_pointer(self, store: Store, url: str) -> bytes | None:
        return store.get(urls.join(url, self.pointer), self.largest_pointer)

    def current_folder(self, store: Store, url: str) -> str | None:
        """The name that the pointer selects; "" if the files lie beside it; None without a pointer."""
        pointer = self.read_pointer(store, url)
        return None if pointer is None else self._folder_in(pointer, url)


class _DeepSpeedStyle(Style):
    name, pointer, largest_pointer, has_tags = "deepspeed", LATEST, 4096, True


class _FolderStyle(Style):
    """Stock files of any kind under their own names, as in Hugging Face's `checkpoint-N`."""

    name, pointer, largest_pointer, in_place = "folder", "async_ckpt_committed", 4096, True

    def last_files(self, root_files: Mapping[str, bytes], indexes: list[Any]) -> dict[str, bytes]:
        """An index has a rank's DCP plan for each subfolder."""
        plans: dict[str, list[Any]] = {}
        for subfolder, plan in (pair for index in indexes for pair in (index or {}).items()):
            plans.setdefault(f"{subfolder}/{DCP_METADATA}", []).append(plan)
        return {name: dcp_metadata.build("", own) for name, own in plans.items()} | dict(root_files)

    def _folder_in(self, pointer: bytes, url: str) -> str:
        return "" if pointer == HERE.encode() else super()._folder_in(pointer, url)


class _DcpStyle(Style):
    name, pointer, largest_pointer = "dcp", DCP_METADATA, 1 << 30
    beside_pointer = (DCP_EXTRAS,)

    def pointer_to(self, folder_name: str, indexes: list[Any]) -> bytes:
        return dcp_metadata.build(folder_name, indexes)

    def moved_pointer(self, pointer: bytes, folder_name: str) -> bytes:
        return pointer

    def _folder_in(self, pointer: bytes, url: str) -> str:
        # Searching the bytes spares unpickling them.
        match = re.search(f"({DCP_TAG}-{SAVE_ID.pattern})/".encode(), pointer)
        return match.group(1).decode() if match else ""


FOLDER, DEEPSPEED, DCP = _FolderStyle(), _DeepSpeedStyle(), _DcpStyle()
# A folder comes first, since the other styles' pointers may be among its files.
STYLES: dict[str, Style] = {style.name: style for style in (FOLDER, DEEPSPEED, DCP)}
POINTERS = frozenset(style.pointer for style in STYLES.values())


def is_stamped(file_name: str) -> bool:
    """DCP's files hold many archives, at offsets that allow no comment."""
    return not file_name.endswith(".distcp")

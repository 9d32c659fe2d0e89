"""What a rank tells rank 0 through the store once its files are there."""

import json
from dataclasses import dataclass
from typing import Any

from ..format.manifest import StoredFile, files_from_json, files_to_json
from ..storage import urls
from ..storage.base import Store

FAILED = "failed"
RECEIPT = "receipt-"


@dataclass(frozen=True, slots=True)
class Receipt:
    folder: str
    files: dict[str, StoredFile]
    patience: float  # how long its rank waits for the commit, so that `gc` keeps off
    index: Any = None
    step: int | None = None

    def encode(self) -> bytes:
        fields = {"folder": self.folder, "patience": self.patience, "index": self.index, "step": self.step}
        return json.dumps(fields | {"files": files_to_json(self.files)}).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Receipt":
        fields = json.loads(data)
        files, patience = files_from_json(fields["files"]), float(fields["patience"])
        return cls(fields["folder"], files, patience, fields["index"], fields.get("step"))


def ranks_handed_in(store: Store, url: str, save_id: str) -> list[int]:
    """The ranks whose files of an uncommitted save are stored; none if it has failed."""
    names = [urls.name(entry.url) for entry in store.children(urls.join(url, urls.BOOKKEEPING, save_id))]
    return [] if FAILED in names else ranks_among(names)


def ranks_among(names: list[str]) -> list[int]:
    return [int(name.removeprefix(RECEIPT)) for name in names if name.startswith(RECEIPT)]

"""A folder that `from_pretrained` loads, and whose weights are replaced in one step.

A small model is one file. A large one has shards with a new name for each version, and an index that is written last.
"""

import json
import re
from contextlib import closing, suppress
from typing import Any

from ..errors import NotFoundError, SettingsError
from ..storage import urls
from ..storage.base import SMALL_FILE, Store
from .files.safetensors import METADATA

SINGLE, ADAPTER, INDEX = "model.safetensors", "adapter_model.safetensors", "model.safetensors.index.json"
ENTRIES = (SINGLE, INDEX, ADAPTER)  # where a reader begins
SHARD = re.compile(r"model-(?P<version>\d+-[0-9a-f]{8})-\d{5}\.safetensors")
SOURCE = "lightning_async_ckpt"  # in an entry's metadata: the save that the weights are from, and how they were made


def metadata_of(store: Store, url: str) -> dict[str, Any]:
    """Of an entry. Empty if it is missing, or another program's."""
    with suppress(NotFoundError, AttributeError, KeyError, TypeError, ValueError):
        if urls.name(url) == INDEX:
            found = json.loads(store.get(url) or b"")["metadata"]
        else:
            with closing(store.open(url)) as reader:
                size = int.from_bytes(reader.read(0, min(8, reader.size)), "little")
                found = json.loads(reader.read(8, size) if size < min(reader.size - 7, SMALL_FILE) else b"")[METADATA]
        return dict(found) if SOURCE in found else {}
    return {}


def entries_in(store: Store, folder: str) -> dict[str, dict[str, Any]]:
    """The metadata of each. Raises SettingsError if writing a model there would destroy something."""
    names = {urls.name(entry.url) for entry in store.children(folder)}
    if not names and not urls.scheme(folder) and store.stat(folder):
        raise SettingsError(f"{folder} is a file. Name a folder for the model.")
    found = {name: metadata_of(store, urls.join(folder, name)) for name in ENTRIES if name in names}
    foreign = [name for name, metadata in found.items() if not metadata]
    if foreign := foreign or sorted(name for name in names if name.startswith(("pytorch_model", "adapter_model.bin"))):
        raise SettingsError(
            f"{folder} holds a model that another program has saved ({foreign[0]}). It is unchanged. "
            "Name another folder, or delete that model."
        )
    return found

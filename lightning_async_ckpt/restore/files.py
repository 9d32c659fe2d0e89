"""Download files for readers that need a local path."""

import os
from contextlib import closing

from ..errors import CorruptCheckpointError, StoreError
from ..format.ranges import read_span
from ..format.verify import verify_archive
from ..storage.base import Store
from ..storage.local import LocalStore


def download(store: Store, url: str, path: str, concurrency: int) -> None:
    """Make `path` a verified copy of an archive, or a link to it if it is on this machine."""
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with closing(store.open(url)) as reader:
            if reader.is_local:
                os.symlink(reader.url, path)
            else:
                with open(path, "wb") as file:
                    file.writelines(read_span(reader, 0, reader.size, concurrency))
    except StoreError:
        raise
    except OSError as error:
        raise StoreError(f"Could not download {url} to {path}: {error}. Point TMPDIR at a larger disk.") from None
    try:
        verify_archive(LocalStore(), path, concurrency)
    except CorruptCheckpointError as error:
        raise CorruptCheckpointError(str(error).replace(path, url)) from None

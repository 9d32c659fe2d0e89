"""Download files for readers that need a local path."""

import os
from contextlib import closing

from ..errors import CorruptCheckpointError, StoreError
from ..format.ranges import read_span
from ..format.verify import verify_archive
from ..storage import urls
from ..storage.base import Store
from ..storage.local import LocalStore


def download(store: Store, url: str, path: str, concurrency: int, always: bool = False) -> str:
    """The path of a verified local copy of an archive: `url` itself if that is local, unless `always`."""
    if urls.scheme(url) or always:
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with closing(store.open(url)) as reader, open(path, "wb") as file:
                file.writelines(read_span(reader, 0, reader.size, concurrency))
        except StoreError:
            raise
        except OSError as error:
            raise StoreError(f"Could not download {url} to {path}: {error}. Point TMPDIR at a larger disk.") from None
    else:
        path = url
    try:
        verify_archive(LocalStore(), path, concurrency)
    except CorruptCheckpointError as error:
        raise CorruptCheckpointError(str(error).replace(path, url)) from None
    return path

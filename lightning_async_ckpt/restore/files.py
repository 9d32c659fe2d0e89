"""Download files for readers that need a local path."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial

from ..errors import CorruptCheckpointError, NoCheckpointError, StoreError
from ..format import catalog, styles
from ..format.manifest import StoredFile
from ..format.ranges import read_span
from ..format.verify import checked_pieces, verify_archive
from ..storage import urls
from ..storage.base import Reader, Store
from ..storage.local import LocalStore
from .sources import Sources


def download(store: Store, url: str, path: str, concurrency: int, link: bool = True) -> None:
    """Make `path` a verified copy of a torch file, or with `link` a link to it if it is on this machine."""
    with closing(store.open(url)) as reader:
        _write(reader, path, None, concurrency, link)
    try:
        verify_archive(LocalStore(), path, concurrency)
    except CorruptCheckpointError as error:
        raise CorruptCheckpointError(str(error).replace(path, url)) from None


def download_folder(
    sources: Sources, url: str, path: str, wanted: Callable[[str], bool] = lambda name: True, link: bool = False
) -> list[str]:
    """Copy the `wanted` files of a folder of stock files to the directory `path`, verified. Returns their names.

    With `link`, files on this machine are linked to. Of a folder that another program wrote, only torch files can be
    verified. Raises CorruptCheckpointError or NotFoundError.
    """
    store, concurrency = sources.store, sources.concurrency
    if os.path.realpath(path) == os.path.realpath(url):
        raise StoreError(f"{url} cannot be downloaded onto itself.")
    found = catalog.examine(store, url)
    manifest = found.require_whole().manifest if found else None
    if not (found and found.folder and manifest):
        names = [name for name in _stock_files(store, url) if wanted(name)]
        for name in names:
            if name.endswith(catalog.SUFFIXES):
                download(store, urls.join(url, name), os.path.join(path, name), concurrency, link)
                continue
            with closing(store.open(urls.join(url, name))) as stored:
                _write(stored, os.path.join(path, name), None, concurrency, link)
        return names
    names = sorted(filter(wanted, manifest.files), key=lambda name: name in manifest.last)
    for name in names:
        expected, target = manifest.files[name], os.path.join(path, name)
        with closing(store.open(urls.join(found.folder, name))) as stored:
            write = partial(_write, path=target, expected=expected, concurrency=concurrency, link=link)
            sources.read(stored, manifest.stamp.save_id, write)
    return names


def _stock_files(store: Store, url: str) -> list[str]:
    names = [urls.relative(entry.url, url) for entry in store.walk(url)]
    names = [name for name in names if not (name.startswith(urls.BOOKKEEPING) or styles.SAVE_ID.search(name))]
    if not names:
        raise NoCheckpointError(f"There is no checkpoint at {url}.")
    return list(filter(urls.is_safe_name, names))


def _write(reader: Reader, path: str, expected: StoredFile | None, concurrency: int, link: bool) -> None:
    pieces = (
        checked_pieces(reader, expected, concurrency) if expected else read_span(reader, 0, reader.size, concurrency)
    )
    with _replacing(path, reader.url) as temporary:
        if link and reader.is_local and os.path.isfile(reader.url):  # a tier's small files are in memory
            for _ in pieces if expected else ():
                pass
            os.symlink(reader.url, temporary)
        else:
            with open(temporary, "wb") as file:
                file.writelines(pieces)


@contextmanager
def _replacing(path: str, url: str) -> Iterator[str]:
    """A file that is cut short or damaged never gets its name."""
    temporary = urls.temporary_name(os.path.dirname(os.path.abspath(path)))
    try:
        os.makedirs(os.path.dirname(temporary), exist_ok=True)
        yield temporary
        os.replace(temporary, path)
    except StoreError:
        raise
    except OSError as error:
        raise StoreError(f"Could not download {url} to {path}: {error}. Point TMPDIR at a larger disk.") from None
    finally:
        with suppress(OSError):
            os.unlink(temporary)

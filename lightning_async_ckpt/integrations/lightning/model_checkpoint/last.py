"""What `ckpt_path="last"` means, on any store."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt.core.saver import Saver
from lightning_async_ckpt.format import catalog
from lightning_async_ckpt.format.catalog import Checkpoint
from lightning_async_ckpt.storage import urls
from lightning_async_ckpt.storage.base import Entry

from ..classes import is_a, script_overrides

# Commits keep their order and "last" follows every save, so few of a callback's files can be newer than it.
_NEWEST = 4


def author_of(callback: Any) -> str:
    """The same for the same callback in a later job."""
    traits = (callback.state_key, callback.filename, callback.save_weights_only)
    return hashlib.sha256(repr(traits).encode()).hexdigest()[:12]


def depth_of(callback: Any) -> int:
    templates = (callback.filename or "", callback.CHECKPOINT_NAME_LAST)
    return int(max(template.removeprefix("./").count("/") for template in templates))


def _listing(saver: Saver, callback: Any) -> list[Entry]:
    folder = saver.access.locate(callback.dirpath)
    return catalog.newest_first(saver.store(folder), folder, callback.FILE_EXTENSION, depth_of(callback))


def _named_like(saver: Saver, callback: Any, template: str, entries: list[Entry], anchored: bool = True) -> list[str]:
    folder, literals = saver.access.locate(callback.dirpath), re.split(r"\{.*?\}", template.removeprefix("./"))
    ending = rf"(.v\d+)?{re.escape(callback.FILE_EXTENSION)}$" if anchored else ""
    pattern = re.compile(".*".join(map(re.escape, literals)) + ending)
    return [entry.url for entry in entries if pattern.match(urls.relative(entry.url, folder))]


def last_files(saver: Saver, callback: Any) -> set[str]:
    return set(_named_like(saver, callback, callback.CHECKPOINT_NAME_LAST, _listing(saver, callback), anchored=False))


def candidates(saver: Saver, trainer: Any, is_asked_for: bool) -> Iterator[str]:
    """What to try, in order: the newest "last" checkpoint, then, in case it is bad, all others from new to old."""

    def examine(paths: Any) -> list[Checkpoint]:
        found = (catalog.examine(saver.store(url), url) for url in dict.fromkeys(paths))
        return [checkpoint for checkpoint in found if checkpoint and checkpoint.state != "uncommitted"]

    lasts: list[Checkpoint] = []
    others: list[Entry] = []
    for callback in trainer.checkpoint_callbacks:
        if is_a(callback, "OnExceptionCheckpoint"):
            lasts += examine([saver.access.locate(callback.ckpt_path)])
        elif is_a(callback, "ModelCheckpoint") and callback.dirpath:
            listing = _listing(saver, callback)
            others += listing
            if script_overrides(callback, "_find_last_checkpoints"):
                lasts += examine(map(saver.access.locate, callback._find_last_checkpoints(trainer)))
                continue
            lasts += examine(
                _named_like(saver, callback, callback.CHECKPOINT_NAME_LAST, listing, anchored=False)[:_NEWEST]
            )
            has_last = bool(lasts)
            if callback.save_last:  # the job may have been killed between a checkpoint and its "last"
                named = _named_like(saver, callback, callback.filename or "{epoch}{step}", listing)[:_NEWEST]
                for found in examine([*named, *(entry.url for entry in listing[:_NEWEST])]):
                    # The first release named no author.
                    by_name = (None,) if found.url in named and not has_last else ()
                    author = found.stamp and found.stamp.author  # in a continuous run, that run's token follows it
                    if found.stamp and (author and author.partition(":")[0]) in (author_of(callback), *by_name):
                        lasts.append(found)
    others.sort(key=lambda entry: entry.modified, reverse=True)
    if not lasts:
        hint = f" To resume, pass ckpt_path={others[0].url!r}, and set save_last=True." if others else ""
        if is_asked_for:
            log.warning(
                'ckpt_path="last" is set, but there is no last checkpoint available. None will be loaded.%s', hint
            )
        return
    # A damaged file has no stamp, and counts by its time in the store, which S3 rounds down to a second.
    # Of equal ones, the first is named "last".
    newest = max(lasts, key=lambda found: found.taken + (found.state == "corrupt"))
    yield from dict.fromkeys([newest.url, *(entry.url for entry in others), *(found.url for found in lasts)])


def adopt_link(saver: Saver, callback: Any, resumed: str) -> str | None:
    """The callback's "last", if it shows the checkpoint `resumed`. That was saved before the link was first made."""
    url = saver.access.locate(callback.format_checkpoint_name({}, callback.CHECKPOINT_NAME_LAST))
    link, source = (catalog.examine(saver.store(path), path) for path in (url, resumed))
    return url if link and source and (link.stamp, link.size) == (source.stamp, source.size) else None

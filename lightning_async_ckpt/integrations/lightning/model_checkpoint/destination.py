"""Which folder a ModelCheckpoint writes to."""

import os
from typing import Any

from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.errors import CheckpointError
from lightning_async_ckpt.storage import urls
from lightning_async_ckpt.storage.registry import as_url

from ..checkpoint_io import PluginBase
from ..redirect import plan_redirects


def redirect_folders(io: PluginBase, trainer: Any, may_claim: bool) -> None:
    """On every rank, ahead of the callbacks' set-up."""
    if io.toggled and io.saver.settings.url and io.redirects.of_unnamed is None:
        url = io.saver.access.locate(io.saver.settings.url)
        ranks = Ranks.current(trainer.world_size)
        targets, of_unnamed = ranks.from_first(lambda: plan_redirects(io.saver, trainer, url, may_claim))
        io.redirects.update(targets)
        io.redirects.of_unnamed = of_unnamed


def destination(io: PluginBase, callback: Any, trainer: Any) -> str | None:
    """None for a local folder that stock Lightning chooses, or that the script has named."""
    url, named = io.saver.settings.url, callback.dirpath and str(callback.dirpath)
    if not named:
        return io.redirects.of_unnamed or (url and io.saver.access.locate(url))
    if typed := as_url(named):
        return typed
    return io.redirected(named) if io.toggled and url else _on_filesystem(io, named)


def _on_filesystem(io: PluginBase, named: str) -> str | None:
    """ModelCheckpoint has made a relative `dirpath` absolute, so only the filesystem can tell that it was meant."""
    access, here = io.saver.access, os.path.realpath(".")
    if not (access.has_remote_filesystem and urls.is_inside(named, here)):
        return None
    path = urls.relative(named, here)
    bucket = access.on_filesystem(path.partition("/")[0])
    try:
        is_there = access.filesystem(bucket).exists(bucket.partition("://")[2])
    except (OSError, CheckpointError):
        is_there = False
    if is_there and not (os.path.isdir(named) and os.listdir(named)):
        return access.on_filesystem(path)
    log.warning(
        "Checkpoints go to the local folder %s. For the filesystem, write %s.", named, access.on_filesystem(path)
    )
    return None

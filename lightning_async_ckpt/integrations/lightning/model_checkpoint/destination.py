"""Which folder a ModelCheckpoint writes to."""

import os
from typing import Any

from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.errors import SettingsError, redact
from lightning_async_ckpt.storage import urls
from lightning_async_ckpt.storage.registry import as_url

from ..checkpoint_io import PluginBase
from ..redirect import plan_redirects

_WAS_UNNAMED = "_dirpath_was_unnamed"  # set-up fills `dirpath` in, and runs again at the next `fit`
_IS_REDIRECTED = "_dirpath_is_redirected"


def redirect_folders(io: PluginBase, trainer: Any, may_claim: bool) -> None:
    """On every rank, ahead of the callbacks' set-up."""
    if io.toggled and io.saver.settings.url and io.redirects.default_target is None:
        url = io.saver.access.locate(io.saver.settings.url)
        ranks = Ranks.current(trainer.world_size)
        targets, default_target = ranks.from_first(lambda: plan_redirects(io.saver, trainer, url, may_claim))
        io.redirects.update(targets)
        io.redirects.default_target = default_target


def destination(io: PluginBase, callback: Any, trainer: Any) -> str | None:
    """None for a local folder that stock Lightning chooses, or that the script has named."""
    url, named = io.saver.settings.url, callback.dirpath and str(callback.dirpath)
    if not named:
        vars(callback).update({_WAS_UNNAMED: True, _IS_REDIRECTED: bool(url)})
        return io.redirects.default_target or (url and io.saver.access.locate(url))
    if typed := as_url(named):
        return typed
    if io.toggled and url:
        vars(callback).setdefault(_IS_REDIRECTED, io.redirected(named) != io.saver.access.locate(named))
        return io.redirected(named)
    if io.saver.access.has_remote_filesystem and _WAS_UNNAMED not in vars(callback):
        _check_is_meant_locally(io, named)
    return None


def is_redirected(callback: Any) -> bool:
    """Whether its files go to a folder that the script does not know."""
    return bool(vars(callback).get(_IS_REDIRECTED))


def _check_is_meant_locally(io: PluginBase, folder: str) -> None:
    """ModelCheckpoint makes `dirpath` absolute, so `bucket/run` arrives as a folder in the working directory."""
    if not urls.is_inside(folder, here := os.path.realpath(".")):
        return
    cure = f"For the filesystem, write dirpath={io.saver.access.on_filesystem(urls.relative(folder, here))!r}."
    if not os.path.isdir(folder):
        raise SettingsError(
            f"ModelCheckpoint's dirpath may mean the local folder {folder}, or a path on the plugin's filesystem. "
            f"{cure} For the local disk, have the script make that folder first."
        )
    log.warning("Checkpoints go to the local folder %s. %s", folder, redact(cure))

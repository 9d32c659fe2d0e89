"""Where a URL in the variable sends a script's own checkpoint folders.

The first folder gets the URL itself, and a marker there records which one that was. Any other goes below `folders/`,
so that folders which are separate in the script stay separate in the store.
"""

import os
from typing import Any

from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt.core.saver import Saver
from lightning_async_ckpt.errors import redact
from lightning_async_ckpt.storage import urls
from lightning_async_ckpt.storage.registry import canonical

from .classes import is_a
from .logs.kinds import name_of

_MARKER = f"{urls.BOOKKEEPING}.folder"


class Redirects(dict[str, str]):
    default_target: str | None = None  # for callbacks without a `dirpath`

    def apply(self, url: str) -> str:
        if not any(urls.is_within(url, target) for target in self.values()):
            for folder in sorted(self, key=len, reverse=True):
                if urls.is_within(url, folder):
                    return canonical(urls.join(self[folder], urls.relative(url, folder)))
        return url


def plan_redirects(saver: Saver, trainer: Any, url: str, may_claim: bool) -> tuple[dict[str, str], str]:
    """On rank 0. Returns the target of each folder that the script names, and that of callbacks which name none."""
    named = [canonical(cb.dirpath) for cb in trainer.callbacks if is_a(cb, "ModelCheckpoint") and cb.dirpath]
    local = [folder for folder in named if not urls.scheme(folder) and not urls.is_within(folder, url)]
    # The script's folders keep their places relative to each other.
    common = os.path.commonpath(local) if local else _default_folder(trainer)
    store, marker = saver.store(url), urls.join(url, _MARKER)
    owner = store.get(marker)
    has_unnamed = any(getattr(callback, "dirpath", "") is None for callback in trainer.callbacks)
    if owner is None and may_claim and (local or has_unnamed):
        (store.create if saver.features[url].exclusive_create else store.put)(marker, stable_name(common).encode())
        owner = store.get(marker)
    first = owner.decode(errors="replace") if owner else stable_name(common)

    def target(folder: str) -> str:
        name = stable_name(folder)
        if urls.is_within(name, first):
            return canonical(urls.join(url, urls.relative(name, first)))
        return canonical(urls.join(url, "folders", name.removeprefix("./")))

    if target(common) != url:
        log.info("%s", redact(f"{url} holds the folder {first}, so {stable_name(common)} goes to {target(common)}."))
    return {folder: target(folder) for folder in ([common, *local] if local else ())}, target(common)


def stable_name(folder: str) -> str:
    """The same for a job that starts again in another working directory."""
    if urls.is_within(folder, here := os.path.realpath(".")):
        return urls.join(".", urls.relative(folder, here)).removesuffix("/")
    return urls.join("absolute", redact(folder).rpartition("://")[2].strip("/"))


def _default_folder(trainer: Any) -> str:
    """Stock Lightning's, without a version that changes with every start."""
    names = [trainer.default_root_dir]
    for logger in trainer.loggers[:1]:
        names = [logger.save_dir or names[0], str(name_of(logger))]
        if (is_a(logger, "CSVLogger") or is_a(logger, "TensorBoardLogger")) and isinstance(logger.version, str):
            names.append(logger.version)
    folder = canonical(os.path.join(*names, "checkpoints"))
    return folder if urls.scheme(folder) else os.path.realpath(folder)

"""Under the variable, a script that opens a local checkpoint by a name of its own finds it, as in stock Lightning."""

import os
import sys
import threading
import weakref
from typing import Any

from lightning_async_ckpt.core.saver import Saver
from lightning_async_ckpt.storage import urls

from ..classes import is_a, is_library, script_overrides

_FILE_EVENTS = frozenset(("open", "os.listdir", "os.scandir", "os.rename", "os.remove", "os.link"))
_watched: "weakref.WeakKeyDictionary[Saver, int]" = weakref.WeakKeyDictionary()  # and its training thread
_is_listening = False


def runs_code_between_steps(trainer: Any) -> bool:
    """Such code may look for a local file in ways that no hook can see."""
    if any(not is_library(type(cb).__module__) or is_a(cb, "LambdaCallback") for cb in trainer.callbacks):
        return True
    module = trainer.lightning_module
    hooks = (
        name for name in dir(type(module)) if name.startswith(("on_train", "on_validation", "on_before", "on_after"))
    )
    return any(script_overrides(module, name) for name in hooks)


def make_opens_wait(saver: Saver, path: str) -> None:
    """On this thread, opening a local file or listing its folder waits for a pending save of it."""
    global _is_listening
    os.makedirs(os.path.dirname(path), exist_ok=True)  # or a listing would not even be tried
    _watched[saver] = threading.get_ident()
    if not _is_listening:
        _is_listening = True
        sys.addaudithook(_on_audit_event)


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _FILE_EVENTS or not isinstance(arguments[0], str | bytes | os.PathLike):
        return
    for saver, thread in list(_watched.items()):
        if thread == threading.get_ident() and (pending := saver.pending()):
            path = os.path.realpath(os.fsdecode(arguments[0]))
            for url in {ticket.url for ticket in pending}:
                if urls.is_within(path, url) or path == urls.parent(url):
                    saver.operations.await_path(url)
